"""The CPU and CUDA kernels. Each loads on first use, so that the solver runs on numpy without torch."""

from importlib import import_module
from typing import Any

# Each public name, and the module of this package that holds it.
_HOMES: dict[str, str] = {
    "SharedValue": "attention",
    "deformable_attention": "attention",
    "deformable_attention_gradients": "attention",
    "deformable_attention_twin": "attention_twin",
    "linear_assignment": "assignment",
    "Voxels": "voxel_grid",
    "grid_shape": "voxel_grid",
    "to_bev": "voxel_scatter",
    "to_bev_twin": "voxel_twin",
    "voxel_max": "voxel_scatter",
    "voxel_max_twin": "voxel_twin",
    "voxelize": "voxel",
    "voxelize_padded": "voxel",
    "voxelize_twin": "voxel_twin",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'scatr.ops' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"scatr.ops.{_HOMES[name]}"), name)
    return globals()[name]

"""The LiDAR and camera simulator. Only the settings load at once, since every config holds them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from scatr.sim.settings import SimSettings

if TYPE_CHECKING:
    from scatr.sim.dataset import cached_dataset, write_dataset

__all__ = ["SimSettings", "cached_dataset", "write_dataset"]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(import_module("scatr.sim.dataset"), name)
    raise AttributeError(f"module 'scatr.sim' has no attribute {name!r}")

"""SCATR: LiDAR 3D multi-object tracking by attention.

Importing the package is free: torch and the kernels load when first used.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from scatr import ops
    from scatr.errors import ScatrError
    from scatr.tracking.tracker import Tracker
    from scatr.tracks import Tracks

__version__ = "0.1.0"
__all__ = ["ScatrError", "Tracker", "Tracks", "ops"]

_HOMES = {"ScatrError": "scatr.errors", "Tracker": "scatr.tracking.tracker", "Tracks": "scatr.tracks"}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return import_module("scatr.ops")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'scatr' has no attribute {name!r}")

"""Pictures, videos and 3D recordings of a scene and its tracks. None needs a display, or torch."""

from scatr.viz.render import render_scene

__all__ = ["render_scene"]

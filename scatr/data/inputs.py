"""What a model is given of a frame, whichever sensor it uses."""

from collections.abc import Sequence

import numpy as np

from scatr.data.images import PLAIN, Framing, Views, check_images, frame_views
from scatr.data.scene import Scene
from scatr.data.settings import ImageFormat, InputFormat
from scatr.data.sweeps import check_files, frame_points

__all__ = ["InputFormat", "check_inputs", "frame_input"]


def check_inputs(scenes: Sequence[Scene], input_format: InputFormat) -> None:
    """Raise one error that names what the format needs and the scenes lack."""
    if isinstance(input_format, ImageFormat):
        check_images(scenes)
    else:
        check_files(scenes, input_format)


def frame_input(
    scene: Scene,
    frame: int,
    input_format: InputFormat,
    out_from_lidar: np.ndarray | None = None,
    framing: Framing = PLAIN,
) -> np.ndarray | Views:
    """`frame_points` or `frame_views`."""
    if isinstance(input_format, ImageFormat):
        return frame_views(scene, frame, input_format, out_from_lidar, framing)
    return frame_points(scene, frame, input_format, out_from_lidar)

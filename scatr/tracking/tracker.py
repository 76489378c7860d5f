"""The streaming tracker."""

import dataclasses
import logging
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace

from scatr.data.detections import DetectorStatistics, checked_detections
from scatr.data.images import make_views
from scatr.data.inputs import BoxInput, ImageInput, Input, PointInput
from scatr.data.sensor import MODEL_HEADING_DEG, MODEL_HEIGHT_M, Sensor, with_settings
from scatr.data.sweeps import Sweep
from scatr.errors import ScatrError
from scatr.geometry import boxes_to_world
from scatr.model.backbones.base import Backbone
from scatr.model.boxes.network import BoxScatr
from scatr.model.centerpoint.checkpoint import load_centerpoint
from scatr.model.centerpoint.network import CenterPoint
from scatr.model.file import BOX_MODEL, LIDAR_MODEL, ModelCard, load_model
from scatr.model.network import Scatr
from scatr.model.torch_file import is_torch_file
from scatr.runtime.device import choose_device
from scatr.tracking.arguments import checked_pose, checked_time, on_host
from scatr.tracking.baselines import baseline_named
from scatr.tracking.box_tracker import BoxQueryTracker
from scatr.tracking.detector import Detector, detector_card
from scatr.tracking.live_sweeps import live_sweeps
from scatr.tracking.query_tracker import QueryTracker
from scatr.tracks import Tracks

log = logging.getLogger(__name__)

PRECISIONS = ("auto", "float32", "bf16")
_STEP_METHODS: dict[type[Input], str] = {
    PointInput: "step",
    ImageInput: "step_images",
    BoxInput: "step_boxes",
}


class Tracker:
    """Follows the objects in a sensor's sweeps, a rig's images or a detector's boxes, given in order of time.

    `points` is [N, 3 or more] (x, y, z, intensity) in the sensor frame, as an array on the host or a GPU.
    `world_from_lidar` is the sensor's pose [4, 4], and `timestamp` is in seconds. Both arrays are copied.
    A call that raises `ScatrError` changes nothing, so the stream can go on with the next sweep.
    """

    def __init__(
        self,
        card: ModelCard,
        model: Scatr | CenterPoint,
        sensor: Sensor | None = None,
        precision: str = "auto",
    ) -> None:
        if precision not in PRECISIONS:
            raise ScatrError(f"the precision is one of {', '.join(PRECISIONS)}, not {precision!r}")
        self.card, self._sensor = card, sensor or Sensor()
        self.input = model.backbone.input_type(card) if isinstance(model, Scatr) else PointInput(card)
        self._queries: BoxQueryTracker | QueryTracker | Detector
        if isinstance(model, BoxScatr):
            self._queries = BoxQueryTracker(card, model)
        elif isinstance(model, Scatr):
            self._queries = QueryTracker(card, model, precision)
        else:
            self._queries = Detector(card, model, precision)
        self.device = self._queries.device
        learned = str(card.tracking.linker) == "scatr"  # the shipped box model links a detector's boxes
        self._box_model = Tracker.load(BOX_MODEL, "cpu") if learned else None
        self._warned: set[str] = set()
        self.reset()

    @classmethod
    def load(
        cls,
        run_or_file: str | os.PathLike[str] = LIDAR_MODEL,
        device: str | torch.device | None = None,
        *,
        linker: str | None = None,
        backbone: type[Backbone] | str | None = None,
        recipe: str | os.PathLike[str] | None = None,
        precision: str = "auto",
        height: float = MODEL_HEIGHT_M,
        heading: float = MODEL_HEADING_DEG,
        intensity_max: float | None = None,
        roll: float = 0.0,
        pitch: float = 0.0,
        body: Sequence[float] | None = None,
        check_mounting: bool = True,
    ) -> "Tracker":
        """From a run folder, a model file or a CenterPoint checkpoint. The device is CUDA where available.

        With none it is the shipped LiDAR model, "general". The name "boxes" opens the shipped box model.
        `recipe` gives the settings of a checkpoint that does not record them.
        `backbone` is the class, or its FILE.py:CLASS, if the model has one that is not built in.
        `precision` is float32, bf16 or auto: bf16 where the hardware has it, but for a small model on a CPU.
        `linker` replaces the model's `tracking.linker`. The sensor is `height` metres above the ground,
        "forward" is `heading` degrees counter-clockwise from its x axis, and its strongest return has the
        intensity `intensity_max` (None: 255, or 1 for a stream of fractions). It leans by `roll` and `pitch`
        degrees. Points in `body`, the vehicle's least x and y and greatest x and y, are dropped.
        `check_mounting=False` takes the mounting as stated, however the ground and the motion look.
        """
        given: dict[str, Any] = {
            "height": height,
            "heading": heading,
            "intensity_max": intensity_max,
            "roll": roll,
            "pitch": pitch,
            "body": body,
            "check_mounting": check_mounting,
        }
        sensor = with_settings(
            Sensor(), {key: np.asarray(v).tolist() for key, v in given.items()}, "Tracker.load"
        )
        model: Scatr | CenterPoint
        if is_torch_file(path := Path(run_or_file).expanduser()):
            model = load_centerpoint(path, recipe)
            card = detector_card(model)
        else:
            card, model = load_model(run_or_file, backbone)
            if recipe:
                raise ScatrError(f"{path} is a SCATR model; only a CenterPoint checkpoint takes a recipe")
        if linker == "scatr" and isinstance(model, Scatr):
            linker = "queries"
        if linker:
            card = replace(card, tracking=replace(card.tracking, linker=linker))
        return cls(card, model.fold().to(choose_device(device)), sensor, precision)

    @property
    def threshold(self) -> float:
        """What a query must reach to be reported: at first, the model's `tracking.threshold`."""
        return (self._box_model or self).card.tracking.threshold

    @threshold.setter
    def threshold(self, value: float) -> None:
        last = self._box_model or self
        last.card = last._queries.card = replace(
            last.card, tracking=replace(last.card.tracking, threshold=float(value))
        )

    def reset(self) -> None:
        """Forget all sweeps and tracks, as before a new recording. IDs start again from 0."""
        self.frame: Any = None  # the last step's `Frame`, or a detector's `DetectedFrame`
        self._sweeps: list[Sweep] = []
        self._stream = live_sweeps(self._queries.model, self._sensor, self.card.points)
        self._frame_sensor = self._sensor
        self._detector = DetectorStatistics()
        if self._box_model:
            self._box_model.reset()
        self._next_linked_id = 0
        self._restart_linker()

    def add_sweep(self, points: Any, world_from_lidar: Any, timestamp: float) -> None:
        """Store a sweep that lies between steps. Tracks do not advance."""
        self._sweeps = self._history(self._checked(points, world_from_lidar, timestamp))

    def step(self, points: Any, world_from_lidar: Any, timestamp: float) -> Tracks:
        """Store a sweep, advance the tracks to it, and return the objects in view, in the world frame."""
        sweep = self._checked(points, world_from_lidar, timestamp)
        history = self._history(sweep)
        tracks = self.advance(self._stream.merge(history), sweep.world_from_lidar, sweep.time)
        self._sweeps = history
        return tracks

    def step_images(
        self, images: Any, intrinsics: Any, camera_from_lidar: Any, world_from_lidar: Any, timestamp: float
    ) -> Tracks:
        """`step` for a camera model: C uint8 images [height, width, 3], matrices [C, 3, 3] and [C, 4, 4].

        No LiDAR need exist. Its frame is any that is level and fixed to the rig, at the stated height.
        """
        self._require_input(ImageInput)
        time, pose = self._checked_time(timestamp), checked_pose(world_from_lidar)
        if not isinstance(images, Iterable):
            raise ScatrError(f"images must hold an image for each camera, not be {type(images).__name__}")
        pose = self._sensor.world_from_lidar(pose)
        views = make_views(
            [on_host(image, "an image") for image in images],
            on_host(intrinsics, "intrinsics"),
            on_host(camera_from_lidar, "camera_from_lidar"),
            self.card.images,
            up=pose[2, :3],
        )
        projections = views.image_from_lidar @ self._sensor.world_from_lidar(np.eye(4))
        return self.advance(views._replace(image_from_lidar=projections.astype(np.float32)), pose, time)

    def step_boxes(
        self,
        boxes: Any,
        classes: Any,
        scores: Any,
        world_from_lidar: Any,
        timestamp: float,
        velocities: Any = None,
    ) -> Tracks:
        """`step` for a box model: boxes [N, 7] in the sensor frame, class names [N] and scores [N].

        Scores may be on any scale. `velocities` [N, 2] are over the ground, along the sensor's axes.
        """
        self._require_input(BoxInput)
        time, pose = self._checked_time(timestamp), checked_pose(world_from_lidar)
        found = checked_detections(
            on_host(boxes, "boxes"),
            on_host(classes, "classes"),
            on_host(scores, "scores"),
            None if velocities is None else on_host(velocities, "velocities"),
        )
        found = Tracks(
            found.ids, found.classes, found.scores, *boxes_to_world(pose, found.boxes, found.velocities)
        )
        pose = self._sensor.world_from_lidar(pose)
        self._detector, frame = self._detector.observe(found, pose)
        return self.advance(frame, pose, time)

    def advance(
        self, inputs: Any, world_from_lidar: np.ndarray, time: float, sensor: Sensor | None = None
    ) -> Tracks:
        """Advance the tracks to a frame as `self.input` reads it, which needs no checking.

        `sensor` is the one that recorded it, if not the tracker's own.
        """
        if isinstance(self.input, PointInput):
            inputs = self._with_intensity(inputs)
        frame: Any = self._queries.advance(inputs, world_from_lidar, time, self.frame)
        if self.frame and not frame.continues:
            gap = time - self.frame.time
            self._warn_once("Tracks start afresh after long gaps, like this of %g s (times are seconds)", gap)
            self._restart_linker()
        self.frame, self._frame_sensor = frame, sensor or self._sensor
        return self._linked(self._others(self._queries.tracks(frame), frame), time)

    def detections(self) -> Tracks:
        """The last step's best boxes of every class, with no threshold and no IDs."""
        if self.frame is None:
            raise ScatrError("there are no detections before the first step")
        return self._others(self._queries.detections(self.frame), self.frame)

    def _others(self, objects: Tracks, frame: Any) -> Tracks:
        """The objects but the vehicle itself, whose bonnet or roof a model may take for a car."""
        if isinstance(self.input, BoxInput):  # what a detector reports is taken as given
            return objects
        own = self._frame_sensor.is_own_vehicle(objects.boxes, frame.world_from_lidar)
        return objects[~own] if own.any() else objects

    def _with_intensity(self, points: Any) -> Any:
        """A model that always had intensity finds next to nothing at 0, and much at its usual value."""
        usual = self.card.usual_intensity
        if not (usual and self.card.points.intensity and len(points)) or self._stream.has_intensity(points):
            return points
        self._warn_once(
            "The points have no intensity, so all get the model's usual %g. Fine-tune it for better tracks",
            usual,
        )
        points = points.clone() if isinstance(points, torch.Tensor) else points.copy()
        points[:, 3] = usual
        return points

    def _history(self, newest: Sweep) -> list[Sweep]:
        return [*self._sweeps, newest][-self.card.points.sweeps :]

    def _restart_linker(self) -> None:
        linker = self.card.tracking.linker
        self._linker = None if linker == "queries" or self._box_model else baseline_named(linker)()
        self._first_linked_id = self._next_linked_id  # a linker counts from 0, and no ID may come back

    def _linked(self, tracks: Tracks, time: float) -> Tracks:
        if self._box_model:
            self._detector, boxes = self._detector.observe(tracks, self.frame.world_from_lidar)
            return self._box_model.advance(boxes, self.frame.world_from_lidar, time, self._frame_sensor)
        if self._linker is None:
            return tracks
        tracks = self._linker.step(tracks, time)
        ids = tracks.ids + self._first_linked_id
        self._next_linked_id = max(self._next_linked_id, int(ids.max(initial=-1)) + 1)
        # Indexing copies, so that a caller who edits the result does not edit the linker's own arrays.
        return dataclasses.replace(tracks, ids=ids)[np.arange(len(ids))]

    def _require_input(self, given: type[Input]) -> None:
        if not isinstance(self.input, given):
            raise ScatrError(f"this is a {self.input.sensor} model: call {_STEP_METHODS[type(self.input)]}")

    def _checked(self, points: Any, world_from_lidar: Any, timestamp: float) -> Sweep:
        self._require_input(PointInput)
        time, pose = self._checked_time(timestamp), checked_pose(world_from_lidar)
        pose = self._sensor.world_from_lidar(pose)
        return Sweep(self._stream.take(points, pose, time), pose, time)

    def _checked_time(self, timestamp: Any) -> float:
        latest = self._sweeps[-1] if self._sweeps else self.frame
        return checked_time(timestamp, latest.time if latest else None)

    def _warn_once(self, message: str, *values: object) -> None:
        """A stream would repeat the same warning many times a second."""
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message, *values)

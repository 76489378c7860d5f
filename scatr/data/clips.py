"""Training frames: each batch slot follows its own augmented clip, one frame a step."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from scatr.data.images import Framing
from scatr.data.inputs import frame_input
from scatr.data.paste import PastedTracks, Paster
from scatr.data.sample import Sample
from scatr.data.scene import Labels, Scene
from scatr.data.settings import ClipSettings, ImageFormat, InputFormat
from scatr.errors import ScatrError, some_of, suggestion
from scatr.geometry import boxes_to_sensor, relative_pose

__all__ = ["Clip", "ClipSettings", "ClipStream"]

_EPOCH, _CLIP, _SHUFFLE, _FRAMING = range(4)  # independent random streams


@dataclass(frozen=True)
class Clip:
    """Consecutive frames of one scene, and all that is drawn at random for them."""

    scene: Scene
    steps: range
    frames: range  # the frame of each step; descending in a reversed clip
    augmented_from_lidar: np.ndarray  # float64 [4, 4]
    classes: np.ndarray  # int64 [M]: the model's class for each of the scene's boxes, or -1 to leave it out
    pasted: PastedTracks | None
    framing: Framing

    def world_from_augmented(self, frame: int) -> np.ndarray:
        return self.scene.world_from_lidar(frame) @ np.linalg.inv(self.augmented_from_lidar)


class ClipStream:
    """The samples of a whole run, each a pure function of (seed, step, slot).

    An epoch lays the scenes end to end in random order, cuts them into windows of `clips.length` frames
    and deals these out to the slots, so it holds every frame once. A window that spans two scenes is two
    shorter clips. `slots` counts those of all ranks and micro-batches.
    """

    def __init__(
        self,
        scenes: Sequence[Scene],
        class_names: Sequence[str],
        input_format: InputFormat,
        clips: ClipSettings,
        point_range: Sequence[float],
        seed: int,
        slots: int,
        steps: int,
    ) -> None:
        if not scenes:
            raise ScatrError("There is no scene to train on")
        if unlabelled := [scene.name for scene in scenes if scene.labels is None]:
            raise ScatrError(f"Scenes without labels cannot be trained on: {some_of(unlabelled)}")
        for name in (name for name in clips.paste if name not in class_names):
            raise ScatrError(f"paste: {name!r} is not a class of the model.{suggestion(name, class_names)}")
        self.scenes = list(scenes)
        self.class_names = tuple(class_names)
        self.input_format = input_format
        self.clips = clips
        self.point_range = tuple(point_range)
        self.seed = seed
        self.slots = slots
        self.steps = steps
        self._lengths = np.array([len(scene) for scene in scenes])
        self._latest: dict[int, Clip] = {}  # by slot; it saves work and changes no result
        self._paster = None
        if any(clips.paste.values()) and clips.paste_until > 0:
            if isinstance(input_format, ImageFormat):
                raise ScatrError("tracks can be pasted into points, not into images: add 'clips.paste={}'")
            self._paster = Paster(self.scenes, self.class_names, input_format, clips.paste)

    def sample(self, step: int, slot: int) -> Sample:
        clip = self.clip(step, slot)
        scene, frame = clip.scene, clip.frames[step - clip.steps.start]
        world_from_sensor = clip.world_from_augmented(frame)
        seen = frame_input(scene, frame, self.input_format, clip.augmented_from_lidar, clip.framing)
        labels = scene.require_labels()
        rows = labels.rows(frame)
        boxes, velocities = boxes_to_sensor(world_from_sensor, labels.boxes[rows], labels.velocities[rows])
        objects = [boxes, velocities, clip.classes[rows], labels.ids[rows].astype(np.int64)]
        if isinstance(seen, np.ndarray):
            if clip.pasted is not None:
                seen, added = clip.pasted.paste(seen, frame, world_from_sensor)
                objects = [np.concatenate(pair) for pair in zip(objects, added, strict=True)]
            if self.clips.shuffle_points:
                seen = seen.take(self._random(_SHUFFLE, step, slot).permutation(len(seen)), axis=0)

        boxes, velocities, classes, ids = objects
        in_range = (boxes[:, :2] >= self.point_range[:2]) & (boxes[:, :2] < self.point_range[3:5])
        kept = (classes >= 0) & in_range.all(axis=1)
        current_from_previous, elapsed = np.eye(4), 0.0
        if step > clip.steps.start:
            previous = frame - clip.frames.step
            current_from_previous = relative_pose(world_from_sensor, clip.world_from_augmented(previous))
            elapsed = int(scene.times_us[frame] - scene.times_us[previous]) / 1e6
        return Sample(
            seen=seen,
            boxes=boxes[kept].astype(np.float32),
            velocities=velocities[kept].astype(np.float32),
            classes=classes[kept],
            ids=ids[kept],
            starts_clip=step == clip.steps.start,
            current_from_previous=current_from_previous.astype(np.float32),
            elapsed=elapsed,
        )

    def clip(self, step: int, slot: int) -> Clip:
        """The clip that a slot is in at a step."""
        if step < 0 or not 0 <= slot < self.slots:
            raise IndexError(f"no step {step}, slot {slot} in a stream of {self.slots} slots")
        clip = self._latest.get(slot)
        if clip is None or step not in clip.steps:
            clip = self._latest[slot] = self._draw_clip(step, slot)
        return clip

    def _draw_clip(self, step: int, slot: int) -> Clip:
        position, frames, steps = self._locate(step, slot)
        scene, random = self.scenes[position], self._random(_CLIP, steps.start, slot)
        backwards = random.random() < self.clips.reversed
        augmented_from_lidar = _draw_augmentation(self.clips, random)
        pasted = None
        # A clip that would outlast the pasting gets none, lest its pasted objects vanish midway.
        if self._paster is not None and steps.stop <= self.clips.paste_until * self.steps:
            pasted = self._paster.draw(position, frames, random)
        labels = scene.require_labels()
        classes = np.where(_in_lifetime(labels), scene.classes_among(self.class_names), -1)
        framing = _draw_framing(self.clips, self._random(_FRAMING, steps.start, slot), augmented_from_lidar)
        played = frames[::-1] if backwards else frames
        return Clip(scene, steps, played, augmented_from_lidar, classes, pasted, framing)

    def _locate(self, step: int, slot: int) -> tuple[int, range, range]:
        """The scene, frames and steps of a slot's clip."""
        length, total = self.clips.length, int(self._lengths.sum())
        windows = -(-total // length)
        turn, phase = divmod(step + slot * length // self.slots, length)  # the offset staggers the slots
        epoch, dealt = divmod(turn * self.slots + slot, windows)
        random = self._random(_EPOCH, epoch, 0)
        order = random.permutation(len(self.scenes))
        # The scenes form a ring whose first cut is random, so that no two frames are always kept apart.
        along = (random.integers(total) + random.permutation(windows)[dealt] * length + phase) % total
        ends = np.cumsum(self._lengths[order])
        place = np.searchsorted(ends, along, side="right")
        left = int(ends[place] - along)  # frames of the scene from this one on
        frame = int(self._lengths[order[place]]) - left
        before, ahead = min(phase, frame, step), min(length - phase, left)
        return int(order[place]), range(frame - before, frame + ahead), range(step - before, step + ahead)

    def _random(self, stream: int, counter: int, slot: int) -> np.random.Generator:
        return np.random.default_rng(
            np.random.SeedSequence(self.seed % 2**64, spawn_key=(stream, slot, counter))
        )


def _draw_augmentation(clips: ClipSettings, random: np.random.Generator) -> np.ndarray:
    """`augmented_from_lidar`: mirror, turn, scale, then shift."""
    mirror = np.where(random.random(2) < clips.flip, -1, 1)
    angle = random.uniform(-clips.rotation, clips.rotation)
    matrix = np.eye(4)
    matrix[:2, :2] = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]) * mirror
    matrix[:3, :3] *= random.uniform(*clips.scale)
    matrix[:3, 3] = random.normal(0, clips.shift, 3)
    return matrix


def _draw_framing(
    clips: ClipSettings, random: np.random.Generator, augmented_from_lidar: np.ndarray
) -> Framing:
    """Images are mirrored with the world, or a car facing left would look like one facing right."""
    mirrored = bool(np.linalg.det(augmented_from_lidar) < 0)
    return Framing(random.uniform(*clips.image_zoom), random.random(), mirrored)


def _in_lifetime(labels: Labels) -> np.ndarray:
    """bool [M]: the boxes from a track's first frame with points to its last, which are those scored.

    Dropping every empty box would end the ID at each occlusion; keeping all would teach false positives.
    """
    frames, seen = labels.frames, labels.lidar_points + labels.radar_points != 0
    first = np.full(labels.ids.max(initial=-1) + 1, len(labels.offsets))
    last = np.full_like(first, -1)
    np.minimum.at(first, labels.ids[seen], frames[seen])
    np.maximum.at(last, labels.ids[seen], frames[seen])
    return (first[labels.ids] <= frames) & (frames <= last[labels.ids])

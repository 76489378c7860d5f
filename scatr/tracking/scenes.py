"""Running a tracker over recorded scenes."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from scatr.data.images import frame_views
from scatr.data.inputs import check_inputs
from scatr.data.scene import Scene
from scatr.data.sweeps import Sweep, sweeps_of_frame
from scatr.metrics import Submission
from scatr.ranks import Ranks
from scatr.tracking.track_lists import frames_by_token
from scatr.tracking.tracker import Tracker
from scatr.tracks import Tracks


class Results(NamedTuple):
    tracks: Submission
    detections: Submission | None


def track_scenes(
    tracker: Tracker,
    scenes: Sequence[Scene],
    ranks: Ranks,
    with_detections: bool = False,
    after_frame: Callable[[Scene, int], None] = lambda scene, frame: None,
) -> Results | None:
    """Every rank tracks its share of the scenes, and the first one gets all the results."""
    check_inputs(scenes, tracker.card.input_format)
    tracks: dict[str, list[Tracks]] = {}
    detections: dict[str, Tracks] = {}
    for scene in ranks.share(scenes):
        tracks[scene.name] = []
        for frame, found in enumerate(track_scene(tracker, scene)):
            tracks[scene.name].append(found)
            if with_detections:
                detections[scene.tokens[frame]] = tracker.detections()
            after_frame(scene, frame)
    tracks, detections = ranks.merge(tracks), ranks.merge(detections)
    if not ranks.is_first:
        return None
    by_token = frames_by_token(scenes, (tracks[scene.name] for scene in scenes))
    return Results(
        Submission.from_frames(by_token, "tracking"),
        Submission.from_frames({token: detections[token] for token in by_token}, "detection")
        if with_detections
        else None,
    )


def track_scene(tracker: Tracker, scene: Scene) -> Iterator[Tracks]:
    """Each frame's tracks."""
    tracker.reset()
    return (_track_images if tracker.card.model.sensor == "camera" else _track_sweeps)(tracker, scene)


def _track_images(tracker: Tracker, scene: Scene) -> Iterator[Tracks]:
    for frame in range(len(scene)):
        views = frame_views(scene, frame, tracker.card.images)
        yield tracker.follow(views, scene.world_from_lidar(frame), int(scene.times_us[frame]) / 1e6)


def _track_sweeps(tracker: Tracker, scene: Scene) -> Iterator[Tracks]:
    """Only the sweeps that the model merges are read, and each of them once."""
    source, unread = scene.sweeps, 0
    for frame in range(len(scene)):
        needed = sweeps_of_frame(scene, frame, tracker.card.points)
        yield tracker.advance(
            [
                Sweep(source.read(sweep), source.world_from_lidar[sweep], int(source.times_us[sweep]) / 1e6)
                for sweep in range(max(needed.start, unread), needed.stop)
            ]
        )
        unread = needed.stop

"""`scatr track`: write tracks, as a nuScenes submission or a CSV."""

import logging
import re
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from scatr.classes import tracked_among
from scatr.cli import run
from scatr.errors import ScatrError, some_of

if TYPE_CHECKING:
    from scatr.data import Dataset, Scene
    from scatr.data.settings import SensorKind
    from scatr.metrics import Submission
    from scatr.ranks import Ranks
    from scatr.tracking.scenes import Results
    from scatr.tracking.tracker import Tracker

log = logging.getLogger("scatr.track")  # __name__ is "__main__" under python -m


def main(
    data: Annotated[Path, Option(help="A nuScenes folder, or a folder of scans.")],
    out: Annotated[Path, Option(help="The tracks to write: a nuScenes submission, or a .csv.")],
    model: Annotated[Path | None, Option(help="A run folder or a model file.")] = None,
    detections: Annotated[
        Path | None, Option(help="Instead of a model: a detector's boxes, as a submission or a CSV.")
    ] = None,
    tracker: Annotated[
        str | None, Option(help="What links detections, or the model's boxes: greedy or simpletrack.")
    ] = None,
    split: Annotated[
        str | None,
        Option(help="A split, or scene names joined by commas. Default: every scene that can be tracked."),
    ] = None,
    detections_out: Annotated[
        Path | None, Option(help="Also write the model's boxes as a detection submission.")
    ] = None,
    device: Annotated[str | None, Option(help="cpu or cuda. Default: CUDA where available.")] = None,
) -> None:
    """Track objects with a trained model, or link a detector's boxes into tracks."""
    from scatr.data import open_dataset

    _check_output("--out", out, "tracking", detections)
    if detections and not model:
        if not tracker or detections_out:
            raise ScatrError("--detections takes --tracker greedy or simpletrack, and no --detections-out")
        _write(out, _link(detections, tracker, open_dataset(data), split))
        return
    if not model or detections:
        raise ScatrError("give either --model RUN or --detections FILE")
    if detections_out:
        _check_output("--detections-out", detections_out, "detection", out)
    dataset = open_dataset(data)
    from scatr.device import choose_device
    from scatr.ranks import join_ranks
    from scatr.tracking.tracker import Tracker

    chosen = choose_device(device)
    with join_ranks(chosen) as ranks:
        loaded = Tracker.load(model, chosen, linker=tracker)
        sensor = loaded.card.model.sensor
        scenes = dataset.select(split, need_points=sensor == "lidar", need_images=sensor == "camera")
        results = _track(loaded, scenes, ranks, bool(detections_out))
    if results:
        _write(out, results.tracks, sensor)
        if detections_out and results.detections:
            _write(detections_out, results.detections, sensor)


def _track(tracker: "Tracker", scenes: "list[Scene]", ranks: "Ranks", detect: bool) -> "Results | None":
    """On a terminal, the first rank shows how far it is with its share."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from scatr.tracking.scenes import track_scenes

    console = Console(stderr=True)
    hidden = not (console.is_terminal and ranks.is_first)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=hidden) as bar:
        task = bar.add_task("Tracking", total=sum(map(len, ranks.share(scenes))))
        return track_scenes(tracker, scenes, ranks, detect, lambda scene, frame: bar.advance(task))


def _write(path: Path, submission: "Submission", sensor: "SensorKind | None" = None) -> None:
    from scatr.metrics import write_submission

    write_submission(path, submission, sensor)
    log.info("Wrote %d boxes in %d frames to %s", len(submission.boxes), len(submission.tokens), path)


def _check_output(option: str, path: Path, kind: str, other: Path | None) -> None:
    """Found before the work starts: the file can be written, and replaces at most results of this kind."""
    what, other_is = ("tracks", "input") if kind == "tracking" else ("detections", "tracks")
    if path.is_dir():
        raise ScatrError(f"{option} {path} is a folder; give a file name")
    if path.suffix.lower() in (".png", ".gif", ".mp4", ".rrd"):
        raise ScatrError(f"{option} {path}: write a .json or a .csv, which `scatr view` then draws")
    if other and path.resolve() == other.resolve():
        raise ScatrError(f"{option} {path} would overwrite the {other_is}")
    if path.exists() and not _holds_results(path, kind):
        raise ScatrError(f"{option} {path} holds something other than earlier {what}; give another name")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    try:
        tempfile.NamedTemporaryFile(dir=folder).close()
    except OSError as error:
        raise ScatrError(f"{option} {path} cannot be written in {folder}: {error.strerror}") from None


def _holds_results(path: Path, kind: str) -> bool:
    from scatr.data.box_table import is_as_written
    from scatr.data.scans import LABELS_FILE

    with path.open("rb") as file:
        start = file.read(1 << 20)
    if is_as_written(start):  # corrected tracks may well have become the labels
        has_detections = re.search(rb"\n[^,\n]*,,[^,]", start)
        has_tracks = re.search(rb"\n[^,\n]*,\d", start)
        return path.name.lower() != LABELS_FILE and not (has_detections if kind == "tracking" else has_tracks)
    foreign_key = b'"detection_name"' if kind == "tracking" else b'"tracking_name"'
    return not start.strip() or (b'"results"' in start and foreign_key not in start)


def _link(path: Path, tracker: str, dataset: "Dataset", split: str | None) -> "Submission":
    from scatr.data.scans import Scans
    from scatr.metrics import read_submission
    from scatr.tracking.baselines import baseline_named, link_detections

    baseline_named(tracker)  # a wrong name should not wait for a large file to load
    detections = read_submission(path)
    if detections.kind != "detection" and len(detections.boxes):
        raise ScatrError(f"{path} holds tracks, but --detections takes a detection submission")
    classes = dataset.tracked_classes
    if isinstance(dataset, Scans):  # its classes are only those that happen to be labelled, if any
        classes += tracked_among(detections.class_names)
    elif unknown := [name for name in detections.class_names if name not in dataset.class_names]:
        log.warning("Ignoring the classes that %s does not have: %s", dataset.root, some_of(unknown))
    scenes = _covered_scenes(detections, dataset) if split is None else dataset.select(split)
    return link_detections(tracker, detections, scenes, classes)


def _covered_scenes(detections: "Submission", dataset: "Dataset") -> "list[Scene]":
    given = set(detections.tokens)
    scenes = [scene for scene in map(dataset.scene, dataset.scene_names) if given.intersection(scene.tokens)]
    if not scenes:
        raise ScatrError(f"{detections.source} has no sample of any scene in {dataset.root}")
    names = some_of(scene.name for scene in scenes)
    log.info("No split given: linking the %d scene(s) that the detections cover: %s", len(scenes), names)
    if strays := sorted(given.difference(*(scene.tokens for scene in scenes))):
        log.warning(
            "Ignoring %d sample(s) that are not in %s: %s", len(strays), dataset.root, some_of(strays)
        )
    return scenes


if __name__ == "__main__":
    run(main)

"""`scatr track`: write a nuScenes tracking submission."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from scatr.cli import run
from scatr.errors import ScatrError, some_of

if TYPE_CHECKING:
    from scatr.data import Dataset, Scene
    from scatr.metrics import Submission

log = logging.getLogger("scatr.track")  # __name__ is "__main__" under python -m


def main(
    detections: Annotated[Path, Option(help="A detector's nuScenes submission (JSON).")],
    tracker: Annotated[str, Option(help="What links the detections: greedy or simpletrack.")],
    data: Annotated[Path, Option(help="The dataset folder.")],
    out: Annotated[Path, Option(help="The tracking submission to write.")],
    split: Annotated[
        str | None,
        Option(help="A split, or scene names joined by commas. Default: the scenes that the input covers."),
    ] = None,
) -> None:
    """Link a detector's boxes into tracks."""
    from scatr.data import open_dataset
    from scatr.metrics import write_submission

    _check_output(out, detections)
    tracks = _link(detections, tracker, open_dataset(data), split)
    write_submission(out, tracks)
    log.info("Wrote %d boxes in %d frames to %s", len(tracks.boxes), len(tracks.tokens), out)


def _check_output(out: Path, source: Path) -> None:
    """Only earlier tracks may be replaced."""
    if out.is_dir():
        raise ScatrError(f"--out {out} is a folder; give a file name")
    if not out.exists():
        return
    if out.samefile(source):
        raise ScatrError(f"--out {out} would overwrite the input")
    with out.open("rb") as file:
        start = file.read(1 << 20)
    if start.strip() and (b'"results"' not in start or b'"detection_name"' in start):
        raise ScatrError(f"--out {out} holds something other than earlier tracks; give another name")


def _link(path: Path, tracker: str, dataset: "Dataset", split: str | None) -> "Submission":
    from scatr.metrics import read_submission
    from scatr.tracking.baselines import baseline_named, link_detections

    baseline_named(tracker)  # a wrong name should not wait for a large file to load
    detections = read_submission(path)
    if detections.kind != "detection" and len(detections.boxes):
        raise ScatrError(f"{path} holds tracks, but --detections takes a detection submission")
    if unknown := [name for name in detections.class_names if name not in dataset.class_names]:
        log.warning("Ignoring the classes that %s does not have: %s", dataset.root, some_of(unknown))
    scenes = _covered_scenes(detections, dataset) if split is None else dataset.select(split)
    return link_detections(tracker, detections, scenes, dataset.tracked_classes)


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

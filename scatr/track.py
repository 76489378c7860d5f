"""`scatr track`: write tracks, as a nuScenes submission or a CSV."""

import logging
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from scatr.cli import BoxesFrame, Device, Reader, run
from scatr.errors import ScatrError, suggestion

if TYPE_CHECKING:
    from scatr.tracking.tracker import Tracker

log = logging.getLogger("scatr.track")  # __name__ is "__main__" under python -m

TRACKERS = ("scatr", "greedy", "simpletrack")


def main(
    data: Annotated[Path, Option(help="A nuScenes or KITTI tracking folder, a folder of scans, or a bag.")],
    out: Annotated[Path, Option(help="The tracks to write: a .json, a .csv, or KITTI's folder.")],
    model: Annotated[
        Path | None,
        Option(help="A run folder, a model file or a CenterPoint .pth. Default: the shipped model."),
    ] = None,
    detections: Annotated[
        Path | None, Option(help="A detector's boxes to track, in any format of --out.")
    ] = None,
    tracker: Annotated[
        str | None,
        Option(help="What links boxes: scatr, greedy, or simpletrack, the default with --detections."),
    ] = None,
    split: Annotated[
        str | None,
        Option(help="A split, or scene names separated by commas. Default: all that can be tracked."),
    ] = None,
    detections_out: Annotated[
        Path | None, Option(help="Also write the model's boxes as a detection submission.")
    ] = None,
    device: Device = None,
    precision: Annotated[
        Literal["auto", "float32", "bf16"],
        Option(help="auto is bf16 where supported, but for a small model on a CPU."),
    ] = "auto",
    backbone: Annotated[str | None, Option(help="The backbone, if it is your own: FILE.py:CLASS.")] = None,
    recipe: Annotated[str | None, Option(help="The settings of a .pth that records none.")] = None,
    reader: Reader = None,
    min_score: Annotated[
        float | None,
        Option(
            help="Leave out weaker boxes or, with --offline, weaker tracks. A box model has its own default."
        ),
    ] = None,
    offline: Annotated[
        bool, Option("--offline", help="Refine whole tracks afterwards, as for auto-labelling.")
    ] = False,
    boxes_frame: BoxesFrame = None,
    out_frame: Annotated[Literal["world", "sensor"], Option(help="The frame to write boxes in.")] = "world",
) -> None:
    """Track objects with the shipped model or your own, or link a detector's boxes into tracks."""
    from scatr.data import open_dataset
    from scatr.data.inputs import BoxInput
    from scatr.results.files import check_results_path, write_submission
    from scatr.results.kitti_files import takes_kitti_files
    from scatr.tracking.baselines import link_file
    from scatr.tracking.offline import find_min_score, finish_tracks

    _check_options(model, detections, detections_out, tracker, min_score)
    dataset = open_dataset(data, reader)
    check_results_path("--out", out, "tracking", detections, dataset)
    if detections_out:
        check_results_path("--detections-out", detections_out, "detection", out, dataset)
    if takes_kitti_files(dataset, out):
        _check_kitti_options(split, out_frame)
    # The benchmark tries every threshold itself, unless the user has chosen one.
    is_ranked = (
        bool(dataset.benchmark_splits) and out.suffix.lower() == ".json" and not offline and min_score is None
    )
    finds_min_score = drops_faded = False
    if detections and not model and tracker != "scatr":
        if not tracker:  # the shipped box model is behind on one benchmark
            log.info("No --tracker given: using simpletrack. --tracker scatr is the learned one")
        found, sensor = [link_file(detections, tracker or "simpletrack", dataset, split, boxes_frame)], None
        finds_min_score = not tracker and min_score is None and not is_ranked
    else:
        # torch is imported only here, so the baselines start quickly.
        from scatr.model.file import BOX_MODEL, LIDAR_MODEL, model_path
        from scatr.runtime.device import choose_device
        from scatr.runtime.distributed import init_distributed
        from scatr.tracking import ranked
        from scatr.tracking.scenes import track_file, track_with_progress
        from scatr.tracking.tracker import Tracker

        with init_distributed(chosen := choose_device(device)) as distributed:
            loaded = Tracker.load(
                model or (BOX_MODEL if detections else LIDAR_MODEL),
                chosen,
                linker=tracker,
                backbone=backbone,
                recipe=recipe,
                precision=precision,
            )
            if isinstance(loaded.input, BoxInput) != bool(detections):
                advice = "drop" if detections else "add"
                raise ScatrError(f"{model} is a {loaded.input.sensor} model: {advice} --detections")
            is_box_model = bool(detections) or str(loaded.card.tracking.linker) == "scatr"
            is_shipped = model_path(model or LIDAR_MODEL).resolve() == LIDAR_MODEL.resolve()
            if drops_faded := is_ranked and (is_box_model or is_shipped):
                _keep_weak_tracks(loaded, is_box_model)
            elif is_box_model:
                min_score = _filter_by_score(loaded, min_score, offline)
            if detections:
                results = track_file(loaded, detections, dataset, split, boxes_frame, distributed)
            else:
                scenes = dataset.select(split, type(loaded.input))
                results = track_with_progress(loaded, scenes, distributed, bool(detections_out))
        found, sensor = list(filter(None, results or ())), loaded.input.sensor
    if found:  # of several processes, only the first has results
        scenes = dataset.scenes_with(found[0].tokens)
        if finds_min_score:
            min_score = find_min_score(found[0], scenes)
        tracks = ranked.without_faded(found[0], scenes) if drops_faded else found[0]
        found[0] = finish_tracks(tracks, scenes, min_score, offline)
    for path, submission in zip(filter(None, (out, detections_out)), found, strict=False):
        written = write_submission(path, submission, sensor, dataset, out_frame)
        log.info("Wrote %d boxes in %d frames to %s", written, len(submission.tokens), path)


def _keep_weak_tracks(tracker: "Tracker", is_box_model: bool) -> None:
    from scatr.tracking.ranked import BOX_THRESHOLD, LIDAR_THRESHOLD

    log.info("Keeping weak tracks too, since the benchmark ranks them; --min-score changes that")
    tracker.threshold = BOX_THRESHOLD if is_box_model else LIDAR_THRESHOLD


def _filter_by_score(tracker: "Tracker", min_score: float | None, offline: bool) -> float:
    """Sets a box model's threshold, and returns the least score to keep: the user's, or else its own."""
    if min_score is None:
        min_score = tracker.threshold
        log.info("Keeping scores from %g up; --min-score changes that", min_score)
    tracker.threshold = 0 if offline else min_score  # refining takes the weak boxes too
    return min_score


def _check_options(
    model: Path | None,
    detections: Path | None,
    detections_out: Path | None,
    tracker: str | None,
    min_score: float | None,
) -> None:
    if detections and detections_out:
        raise ScatrError("--detections takes no --detections-out")
    if tracker not in (None, *TRACKERS):
        raise ScatrError(
            f"there is no tracker {tracker!r}, only {', '.join(TRACKERS)}.{suggestion(tracker, TRACKERS)}"
        )
    if detections and model and tracker not in (None, "scatr"):
        raise ScatrError(f"--detections takes either --model or --tracker {tracker}")
    if min_score is not None and math.isnan(min_score):
        raise ScatrError("--min-score must be a number")


def _check_kitti_options(split: str | None, out_frame: str) -> None:
    if out_frame == "sensor":
        raise ScatrError("KITTI's files are in its camera's frame: --out-frame sensor needs a .json or .csv")
    if "@" in (split or ""):  # the frames left out would be scored as misses
        raise ScatrError("KITTI's files hold whole sequences: a time span needs a .json or .csv")


if __name__ == "__main__":
    run(main)

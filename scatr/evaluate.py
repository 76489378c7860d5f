"""`scatr evaluate`: the official nuScenes scores of a tracking or detection submission."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from scatr.cli import run
from scatr.errors import ScatrError
from scatr.files import write_atomically


def main(
    results: Annotated[Path, Argument(help="A tracking or detection submission (JSON or CSV).")],
    data: Annotated[Path, Option(help="A nuScenes folder, or a folder of scans with labels.")],
    split: Annotated[
        str | None,
        Option(help="A split, or scene names joined by commas. Default: the scenes that RESULTS covers."),
    ] = None,
    out: Annotated[Path | None, Option(help="Write the scores, laid out as metrics_summary.json.")] = None,
    plot: Annotated[Path | None, Option(help="Draw the recall curves (.png, .svg or .pdf).")] = None,
    failures: Annotated[Path | None, Option(help="Write the analysis of missed objects, as JSON.")] = None,
    official: Annotated[bool, Option("--official", help="Run nuscenes-devkit instead (slow).")] = False,
) -> None:
    """Score tracks (AMOTA and the rest) or detections (mAP, NDS) as nuscenes-devkit does."""
    from scatr import metrics
    from scatr.data import open_dataset
    from scatr.metrics.coverage import find_coverage
    from scatr.metrics.report import format_summary
    from scatr.metrics.selection import all_tokens
    from scatr.metrics.table import is_table

    if official and (plot or failures):
        raise ScatrError("--official gives only the scores: drop --plot and --failures")
    if official and is_table(results):
        raise ScatrError(f"--official takes a JSON submission, not {results}")
    _check_outputs(results, out, plot, failures)
    dataset = open_dataset(data)
    submission = metrics.read_submission(results)
    if failures and submission.kind != "tracking":
        raise ScatrError(f"--failures is about tracks, but {results} holds detections")
    coverage = find_coverage(submission, dataset, split)

    if official:
        from scatr.metrics.official import official_summary

        names = [scene.name for scene in coverage.scenes]
        summary = official_summary(results, submission.kind, data, names, coverage.builtin_split)
        _write_json(out, summary)
        print(format_summary(summary))
        return

    scores: metrics.TrackingScores | metrics.DetectionScores
    if submission.kind == "tracking":
        scores = metrics.score_tracking(submission, coverage.scenes)
        _write_json(failures, scores.failure_summary())
    else:
        if coverage.builtin_split is None:
            # The devkit breaks tied scores by the file's order on its own splits, else by the dataset's.
            submission = submission.select(all_tokens(coverage.scenes))
        scores = metrics.score_detection(submission, coverage.scenes)
    _write_json(out, scores.summary())
    metrics.print_scores(scores)
    if plot:
        from scatr.metrics.plots import plot_curves

        plot_curves(plot, scores)


def _check_outputs(results: Path, out: Path | None, plot: Path | None, failures: Path | None) -> None:
    taken = {results.resolve(): "the submission itself"}
    for option, path in (("--out", out), ("--plot", plot), ("--failures", failures)):
        if path is None:
            continue
        if path.resolve() in taken:
            raise ScatrError(f"{option} {path} would overwrite {taken[path.resolve()]}")
        if path.is_dir():
            raise ScatrError(f"{option} {path} is a folder; give a file name")
        taken[path.resolve()] = f"the file of {option}"
    for path, own_keys in ((out, ("eval_time",)), (failures, ("all", "classes"))):
        if path and path.is_file() and not _is_report(path, own_keys):
            raise ScatrError(f"{path} holds something other than earlier scores; give another name")
    if plot:
        from scatr.metrics.plots import check_plot_path

        check_plot_path(plot)


def _is_report(path: Path, keys: tuple[str, ...]) -> bool:
    """Whether the file is empty or an earlier output, and not, say, another submission or a table."""
    with path.open("rb") as file:
        start = file.read(1 << 20)
    return not start.strip(b"{} \r\n") or all(b'"%b"' % key.encode() in start for key in keys)


def _write_json(path: Path | None, content: dict[str, Any]) -> None:
    if path:
        write_atomically(path, (json.dumps(content, indent=2) + "\n").encode())


if __name__ == "__main__":
    run(main)

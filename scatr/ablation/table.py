"""Results as Markdown, for people, and as CSV, for programs. Users' names stay text in both."""

import csv
import io
import re
from math import isnan

from scatr.ablation.measures import MEASURES
from scatr.ablation.results import Results, RowResult


def markdown_table(results: Results) -> str:
    """Padded, so that it also reads well in a terminal."""
    lines = [["Row", "Seeds", *(measure.heading for measure in MEASURES.values())]]
    for result in results.rows:
        lines.append(
            [_markdown(result.row.name), str(len(result.runs)), *(_cell(result, m) for m in MEASURES)]
        )
        if result.row.paper:
            lines.append(["↳ *paper*", "", *(_number(result.paper(m), m) for m in MEASURES)])
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    lines.insert(1, ["-" * first, *(":".rjust(width, "-") for width in widths)])
    table = [
        f"| {' | '.join([name.ljust(first), *map(str.rjust, cells, widths)])} |" for name, *cells in lines
    ]

    notes = ["Mean ± standard deviation over seeds."]
    if results.overrides:
        notes.append(f"Every row: {_markdown(' '.join(results.overrides))}.")
    if results.simulated and any(result.row.paper for result in results.rows):
        notes.append("The paper's figures are for real data: compare the trends, not the values.")
    return "\n".join([f"### {_markdown(results.heading)}", "", *table, "", *notes, ""])


def csv_table(results: Results) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    columns = [f"{measure}{suffix}" for measure in MEASURES for suffix in ("", "_std", "_paper")]
    writer.writerow(["row", "simulated", "seeds", *columns, "runs"])
    for result in results.rows:
        values = [value(m) for m in MEASURES for value in (result.mean, result.spread, result.paper)]
        writer.writerow(
            [
                *(_no_formula(result.row.name), str(results.simulated).lower(), len(result.runs)),
                *("" if isnan(value) else f"{value:.8g}" for value in values),
                _no_formula(" ".join(run.folder.name for run in result.runs)),
            ]
        )
    return text.getvalue()


def _cell(result: RowResult, measure: str) -> str:
    mean, spread = _number(result.mean(measure), measure), result.spread(measure)
    return mean if isnan(spread) else f"{mean} ± {_number(spread, measure)}"


def _number(value: float, measure: str) -> str:
    return "-" if isnan(value) else f"{value:,.{MEASURES[measure].digits}f}"


def _markdown(text: str) -> str:
    """An underscore inside a word means nothing to Markdown, so config keys are left readable."""
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def _no_formula(text: str) -> str:
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text

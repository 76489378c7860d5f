"""Results as a picture: a panel for each measure, a bar for each row, a dot for each seed."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from scatr.ablation.measures import MEASURES
from scatr.ablation.results import Results
from scatr.files import atomic_path

PANEL_ROWS = 2


def plot_results(path: Path, results: Results) -> None:
    names = [result.row.name for result in results.rows]
    size = 11 + 0.08 * max(map(len, names)), 1 + PANEL_ROWS * (0.8 + 0.3 * len(names))
    figure = Figure(figsize=size, layout="constrained")
    figure.suptitle(results.heading, parse_math=False)
    panels = figure.subplots(PANEL_ROWS, len(MEASURES) // PANEL_ROWS, sharey=True)
    for axes, measure in zip(panels.ravel(), MEASURES, strict=True):
        _draw(axes, results, measure)
    for axes in panels[:, 0]:
        axes.set_yticks(range(len(names)), names, parse_math=False)
        axes.set_ylim(len(names) - 0.5, -0.5)
    legend = {}
    for axes in panels.ravel():
        legend.update(
            {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
        )
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=len(legend), frameon=False)
    with atomic_path(path) as partial:
        figure.savefig(partial, dpi=110)


def _draw(axes: Axes, results: Results, measure: str) -> None:
    rows, places = results.rows, np.arange(len(results.rows))
    axes.barh(places, [row.mean(measure) for row in rows], 0.65, color="#9ecae1", label="mean")
    seeds = np.concatenate([row.values[measure] for row in rows])
    axes.plot(seeds, places.repeat([len(row.runs) for row in rows]), ".", color="#08306b", label="one seed")
    paper = np.array([row.paper(measure) for row in rows])
    # A count grows with the dataset, so the paper's would dwarf those of a simulated one.
    if np.isfinite(paper).any() and not (results.simulated and MEASURES[measure].digits == 0):
        label = "paper, on real data" if results.simulated else "paper"
        axes.plot(paper, places, "D", color="#e6550d", fillstyle="none", label=label)
    axes.set_title(MEASURES[measure].heading)
    axes.set_xlim(left=0)
    axes.locator_params(axis="x", nbins=4)
    axes.grid(axis="x", alpha=0.3)

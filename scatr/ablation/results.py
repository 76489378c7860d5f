"""The scores of a study's finished runs."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from scatr.ablation.grid import Row
from scatr.ablation.measures import MEASURES
from scatr.ablation.study import Run, Study
from scatr.config import Config
from scatr.errors import ScatrError
from scatr.sim.dataset import TABLES_FOLDER
from scatr.training.run_folder import METRICS_FILE


@dataclass(frozen=True)
class RowResult:
    row: Row
    runs: list[Run]  # the finished ones
    values: dict[str, np.ndarray]  # by measure: a value for each of `runs`

    def mean(self, measure: str) -> float:
        return float(self.values[measure].mean()) if self.runs else np.nan

    def spread(self, measure: str) -> float:
        """The sample standard deviation over seeds; NaN for fewer than two."""
        return float(self.values[measure].std(ddof=1)) if len(self.runs) > 1 else np.nan

    def paper(self, measure: str) -> float:
        return self.row.paper.get(measure, np.nan)


@dataclass(frozen=True)
class Results:
    title: str
    simulated: bool
    overrides: tuple[str, ...]
    rows: list[RowResult]

    @property
    def heading(self) -> str:
        return f"{self.title} (simulated data)" if self.simulated else self.title


def read_results(study: Study) -> Results:
    rows = []
    for row, runs in zip(study.grid.rows, study.by_row, strict=True):
        finished = [run for run in runs if run.finished]
        scores = np.reshape(
            [_read_scores(run.folder / METRICS_FILE) for run in finished], (-1, len(MEASURES))
        )
        rows.append(RowResult(row, finished, dict(zip(MEASURES, scores.T, strict=True))))
    simulated = any(_is_simulated(runs[0].config) for runs in study.by_row)
    return Results(
        " ".join(study.grid.title.split()) or study.grid.name, simulated, study.grid.overrides, rows
    )


def _read_scores(path: Path) -> list[float]:
    try:
        summary = json.loads(path.read_bytes())
        return [float(summary[measure]) for measure in MEASURES]
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise ScatrError(f"{path} is missing or damaged; remove its folder to train the run again") from error


def _is_simulated(config: Config) -> bool:
    root = Path(config.data.root)
    return not config.data.root or root.name == TABLES_FOLDER or (root / TABLES_FOLDER).is_dir()

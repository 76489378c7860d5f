"""The progress bar and the TensorBoard log."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import TracebackType

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from torch.utils.tensorboard import SummaryWriter

from scatr.training.learner import StepReport

PLAIN_LINES = 20  # progress lines in a log file or pipe, where no bar can be drawn
PLAIN_SECONDS = 300


def average_reports(reports: Sequence[StepReport]) -> dict[str, float]:
    losses = {
        f"loss/{name}": torch.stack([report.losses[name] for report in reports]).mean().item()
        for name in reports[0].losses
    }
    sums, counts = torch.stack([report.confidence for report in reports]).sum(0).unbind(-1)
    newborn, tracked = (sums / counts.clamp(min=1)).tolist()
    return {
        "train/loss": sum(losses.values()),
        "train/gradient_norm": torch.stack([report.gradient_norm for report in reports]).mean().item(),
        "train/newborn_confidence": newborn,
        "train/track_confidence": tracked,
        **losses,
    }


class Monitor:
    def __init__(self, folder: Path, step: int, steps: int, frames_per_step: int) -> None:
        self.steps, self.frames_per_step = steps, frames_per_step
        self.board = SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1)
        self.console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
        self.bar = Progress(
            BarColumn(bar_width=None),
            MofNCompleteColumn(),
            TimeRemainingColumn(compact=True, elapsed_when_finished=True),
            TextColumn("{task.description}"),
            console=self.console,
            refresh_per_second=2,
            disable=not self.console.is_terminal,
        )
        self.task = self.bar.add_task("", total=steps, completed=step)
        self.started = self.logged = self.printed = (step, time.monotonic())

    def __enter__(self) -> "Monitor":
        self.bar.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if self.console.is_terminal:
            self.bar.stop()
        self.board.close()

    def training(self, step: int, values: Mapping[str, float]) -> None:
        now = time.monotonic()
        rate = (step - self.logged[0]) * self.frames_per_step / (now - self.logged[1])
        self.logged = step, now
        self._record(step, {**values, "train/frames_per_second": rate})
        status = (
            f"loss {values['train/loss']:.2f}  newborn {values['train/newborn_confidence']:.2f}  "
            f"track {values['train/track_confidence']:.2f}  {rate:.3g} frames/s"
        )
        self.bar.update(self.task, completed=step, description=status)
        due = step - self.printed[0] >= self.steps / PLAIN_LINES or now - self.printed[1] > PLAIN_SECONDS
        if not self.console.is_terminal and (due or step == self.steps):
            self.printed = step, now
            left = round((self.steps - step) * (now - self.started[1]) / (step - self.started[0]))
            self.console.print(f"step {step}/{self.steps}  {left // 60}:{left % 60:02} left  {status}")

    def validation(self, step: int, values: Mapping[str, float]) -> None:
        self.logged = step, time.monotonic()
        self._record(step, {f"val/{name}": value for name, value in values.items()})
        figures = "  ".join(f"{name.replace('_', ' ')} {value:.3f}" for name, value in values.items())
        self.console.print(f"step {step} validation: {figures}")

    def _record(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self.board.add_scalar(name, value, step)

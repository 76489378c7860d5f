"""A training run from start, or from its last checkpoint, to finish."""

import json
import logging
import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from scatr.config import Config
from scatr.errors import ScatrError
from scatr.files import write_atomically
from scatr.metrics import write_submission
from scatr.model.file import MODEL_FILE, save_model
from scatr.ranks import Ranks
from scatr.tracking.tracker import Tracker
from scatr.training.batch import Batch
from scatr.training.initial import check_start, initial_model
from scatr.training.learner import Learner, StepReport
from scatr.training.monitor import Monitor, average_reports
from scatr.training.plan import Plan, make_plan
from scatr.training.run_folder import METRICS_FILE, RESUME_FILE, TRACKS_FILE, check_folder, claim_folder
from scatr.training.validation import Validation, validate

log = logging.getLogger(__name__)

REPORTS_PER_RUN = 100  # or more: one at least every MAX_REPORT_STEPS
MAX_REPORT_STEPS = 20


def train(config: Config, folder: Path, device: torch.device, ranks: Ranks) -> Plan:
    """Called on every rank; the first one alone writes to `folder`."""
    check_start(config)
    check_folder(folder, config)
    plan = make_plan(config, ranks.count)
    model = plan.card.build() if _has_checkpoint(folder, ranks) else initial_model(config, plan)
    learner = Learner(config, plan, model, device, ranks)
    with ExitStack() as stack:
        if ranks.is_first:
            stack.enter_context(claim_folder(folder, config))
        if _has_checkpoint(folder, ranks):  # again, now that no other process can be writing one
            learner.restore(folder / RESUME_FILE)
        if learner.step == plan.steps and not learner.validation_due:
            log.info("%s is already trained.", folder)
            return plan
        _announce(learner, folder)
        monitor = None
        if ranks.is_first:
            monitor = stack.enter_context(Monitor(folder, learner.step, plan.steps, plan.frames_per_step))
        _Session(learner, folder, monitor, stack.enter_context(_deferred_signals())).run()
    return plan


def _has_checkpoint(folder: Path, ranks: Ranks) -> bool:
    seen = ranks.gather((folder / RESUME_FILE).exists())
    if any(seen) != all(seen):
        raise ScatrError(f"only some processes see {folder / RESUME_FILE}: put the run on a shared disk")
    return seen[0]


def _announce(learner: Learner, folder: Path) -> None:
    plan, weights = learner.plan, sum(weight.numel() for weight in learner.model.parameters())
    log.info(
        "%s %s at step %d of %d, on %s: %d scenes, %d frames a step, %.2f million weights",
        *("Resuming" if learner.step else "Starting", folder, learner.step, plan.steps, learner.device),
        *(len(plan.train_scenes), plan.frames_per_step, weights / 1e6),
    )


@dataclass(frozen=True)
class _Session:
    """What one process does between taking up a run and leaving it."""

    learner: Learner
    folder: Path
    monitor: Monitor | None  # on the first rank alone
    signalled: threading.Event

    def run(self) -> None:
        learner = self.learner
        settings, steps = learner.config.train, learner.plan.steps
        report_steps = min(steps // REPORTS_PER_RUN + 1, MAX_REPORT_STEPS)
        reports: list[StepReport] = []
        if learner.validation_due:
            self.validate()
        saved_at = time.monotonic()
        with closing(learner.batches()) as loader:
            for batches in loader:
                reports += self.learn(batches)
                overdue = time.monotonic() - saved_at >= settings.checkpoint_seconds
                stop, save = learner.ranks.any(self.signalled.is_set(), overdue or learner.validation_due)
                if stop or save or learner.step % report_steps == 0:
                    self.report(reports)
                    reports.clear()
                if stop or save:  # before validating too, which can outlast the grace that follows a SIGTERM
                    learner.save(self.folder / RESUME_FILE)
                    if stop:
                        raise self.stopped()
                    if learner.validation_due:
                        self.validate()
                    saved_at = time.monotonic()

    def learn(self, batches: list[Batch]) -> list[StepReport]:
        try:
            return self.learner.learn(batches)
        except torch.OutOfMemoryError as error:
            raise ScatrError(
                f"{self.learner.device} ran out of memory at train.batch_size="
                f"{self.learner.config.train.batch_size}. Lower it, and raise train.accumulate to match."
            ) from error

    def report(self, reports: list[StepReport]) -> None:
        """Every save follows a report, so that a diverged model never replaces a good one."""
        learner, values = self.learner, average_reports(reports)
        finite = math.isfinite(values["train/loss"] + values["train/gradient_norm"]) and learner.is_finite()
        if learner.ranks.any(not finite)[0]:
            advice = "Try a lower train.learning_rate."
            if (self.folder / RESUME_FILE).exists():
                advice = "Its last good checkpoint is intact. Try a lower train.learning_rate in a new --out."
            raise ScatrError(
                f"the loss is not finite by step {learner.step}, so {self.folder} stops. {advice}"
            )
        if self.monitor:
            rate = learner.optimizer.rate(learner.step - 1)
            self.monitor.training(learner.step, {**values, "train/learning_rate": rate})

    def validate(self) -> None:
        """Score the model, if there are scenes to score it on, and note in the checkpoint that it is done."""
        learner, plan, result = self.learner, self.learner.plan, None
        learner.share_statistics()
        if plan.val_scenes:
            tracker = Tracker(plan.card, learner.model.eval())
            result = validate(tracker, plan.val_scenes, learner.config.loss, learner.ranks, self.heed_signal)
            learner.model.train()
        if result and self.monitor:
            self.monitor.validation(learner.step, result.figures())
        if learner.ranks.is_first:
            self.keep_if_best(result)
        learner.validation_due = False
        learner.save(self.folder / RESUME_FILE)

    def keep_if_best(self, result: Validation | None) -> None:
        """Write the model file and its scores, unless an earlier validation scored higher."""
        learner = self.learner
        if result and result.figures()["AMOTA"] < learner.best_score:
            return
        save_model(self.folder / MODEL_FILE, learner.plan.card, learner.model)
        if result:
            learner.best_score = result.figures()["AMOTA"]
            write_submission(self.folder / TRACKS_FILE, result.tracks, learner.config.model.sensor)
            summary = {**result.summary(), "step": learner.step}
            write_atomically(self.folder / METRICS_FILE, json.dumps(summary, indent=2).encode())

    def heed_signal(self) -> None:
        if self.signalled.is_set():
            raise self.stopped()

    def stopped(self) -> ScatrError:
        step, steps = self.learner.step, self.learner.plan.steps
        return ScatrError(f"stopped at step {step} of {steps}. Run the same command to resume.")


@contextmanager
def _deferred_signals() -> Iterator[threading.Event]:
    """Ctrl-C and SIGTERM set the event, so that the step can finish and be saved."""
    signalled = threading.Event()
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.signal(number, lambda *_: signalled.set()) for number in numbers}
    try:
        yield signalled
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)

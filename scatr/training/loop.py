"""A training run from start, or from its last checkpoint, to finish."""

import json
import logging
import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from scatr.config import Config
from scatr.errors import ScatrError
from scatr.files import write_atomically
from scatr.metrics import write_submission
from scatr.model.file import MODEL_FILE, save_model
from scatr.ranks import Ranks
from scatr.tracking.tracker import Tracker
from scatr.training.initial import check_start, initial_model
from scatr.training.learner import Learner, StepReport
from scatr.training.monitor import Monitor, average_reports
from scatr.training.plan import Plan, make_plan
from scatr.training.run_folder import METRICS_FILE, RESUME_FILE, TRACKS_FILE, check_folder, claim_folder
from scatr.training.validation import validate

log = logging.getLogger(__name__)

REPORTS_PER_RUN = 100  # or more: one at least every MAX_REPORT_STEPS
MAX_REPORT_STEPS = 20


def train(config: Config, folder: Path, device: torch.device, ranks: Ranks) -> Plan:
    check_start(config)
    check_folder(folder, config)
    plan = make_plan(config, ranks.count)
    resuming = ranks.any((folder / RESUME_FILE).exists())[0]
    learner = Learner(
        config, plan, plan.card.build() if resuming else initial_model(config, plan), device, ranks
    )
    with ExitStack() as stack:
        if ranks.is_first:
            stack.enter_context(claim_folder(folder, config))
        if (folder / RESUME_FILE).exists():
            learner.restore(folder / RESUME_FILE)
        if learner.step == plan.steps:
            log.info("%s is already trained.", folder)
            return plan
        log.info(
            "%s %s at step %d of %d, on %s: %d scenes, %d frames a step, %.2f million weights",
            *("Resuming" if learner.step else "Starting", folder, learner.step, plan.steps, device),
            *(
                len(plan.train_scenes),
                plan.frames_per_step,
                sum(map(torch.numel, learner.model.parameters())) / 1e6,
            ),
        )
        monitor = None
        if ranks.is_first:
            monitor = stack.enter_context(Monitor(folder, learner.step, plan.steps, plan.frames_per_step))
        _run(learner, folder, monitor, stack.enter_context(_deferred_signals()))
    return plan


def _run(learner: Learner, folder: Path, monitor: Monitor | None, signalled: threading.Event) -> None:
    settings, steps = learner.config.train, learner.plan.steps
    report_steps = min(steps // REPORTS_PER_RUN + 1, MAX_REPORT_STEPS)
    reports: list[StepReport] = []
    saved_at = time.monotonic()
    for batches in learner.batches():
        reports += learner.learn(batches)
        step = learner.step
        milestone = step * settings.validations // steps > (step - 1) * settings.validations // steps
        overdue = time.monotonic() - saved_at >= settings.checkpoint_seconds
        stop, save = learner.ranks.any(signalled.is_set(), overdue or milestone)
        if stop or save or step % report_steps == 0:
            _report(learner, reports, monitor, folder)
            reports.clear()
        if milestone:
            _keep_if_best(learner, folder, monitor)
        if stop or save:
            learner.save(folder / RESUME_FILE)
            saved_at = time.monotonic()
        if stop and step < steps:
            raise ScatrError(f"stopped at step {step} of {steps}. Run the same command to resume.")


def _report(learner: Learner, reports: list[StepReport], monitor: Monitor | None, folder: Path) -> None:
    """Every save follows a report, so that a diverged model never replaces a good one."""
    values = average_reports(reports)
    weights = torch.nn.utils.get_total_norm(learner.optimizer.weights).item()
    if learner.ranks.any(not math.isfinite(values["train/loss"] + values["train/gradient_norm"] + weights))[
        0
    ]:
        kept = "Its last good checkpoint is intact. " if (folder / RESUME_FILE).exists() else ""
        raise ScatrError(
            f"the loss is not finite by step {learner.step}, so {folder} stops. "
            f"{kept}Try a lower train.learning_rate."
        )
    if monitor:
        monitor.training(
            learner.step, {**values, "train/learning_rate": learner.optimizer.rate(learner.step)}
        )


def _keep_if_best(learner: Learner, folder: Path, monitor: Monitor | None) -> None:
    """Write the model file, unless an earlier validation scored higher."""
    plan, result = learner.plan, None
    learner.share_statistics()
    if plan.val_scenes:
        tracker = Tracker(plan.card, learner.model.eval())
        result = validate(tracker, plan.val_scenes, learner.config.loss, learner.ranks)
        learner.model.train()
    if monitor is None:
        return
    if result:
        figures = result.figures()
        monitor.validation(learner.step, figures)
        if figures["AMOTA"] < learner.best_score:
            return
        learner.best_score = figures["AMOTA"]
        write_submission(folder / TRACKS_FILE, result.tracks)
        summary = {**result.summary(), "step": learner.step}
        write_atomically(folder / METRICS_FILE, json.dumps(summary, indent=2).encode())
    save_model(folder / MODEL_FILE, plan.card, learner.model)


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

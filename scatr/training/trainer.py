"""A training run from its start, or from its last checkpoint, to its end."""

import json
import logging
import math
import signal
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch

from scatr.data.sampling.clips import ClipStream
from scatr.errors import ScatrError
from scatr.model.boxes.network import BoxScatr
from scatr.model.file import MODEL_FILE, read_model_file, save_model
from scatr.model.network import FrameOutput
from scatr.model.queries import DenoisingQueries, Motion, TrackState
from scatr.ops.threads import share_cores
from scatr.results.files import write_submission
from scatr.runtime.device import autocast
from scatr.runtime.distributed import Distributed, replicate
from scatr.runtime.files import write_atomically
from scatr.runtime.graphs import uses_graphs
from scatr.tracking.tracker import Tracker
from scatr.training.batch import Batch, load_steps
from scatr.training.box_criterion import BoxCriterion
from scatr.training.checkpoint import TrainState
from scatr.training.compiled import compile_step, graph_step, tape_step
from scatr.training.config import Config
from scatr.training.criterion import Criterion
from scatr.training.initial import initial_model
from scatr.training.monitor import Monitor, StepReport, average_reports
from scatr.training.optimizer import ScheduledOptimizer
from scatr.training.plan import Plan
from scatr.training.run_folder import METRICS_FILE, RESUME_FILE, TRACKS_FILE, claim_folder
from scatr.training.validation import validate

log = logging.getLogger(__name__)

REPORTS_PER_RUN = 100  # or more: one at least every MAX_REPORT_STEPS
MAX_REPORT_STEPS = 20


class Trainer:
    """Trains, validates and saves one model. Every rank has one, and the first alone writes to `folder`."""

    def __init__(
        self, config: Config, plan: Plan, folder: Path, device: torch.device, distributed: Distributed
    ) -> None:
        self.config, self.plan, self.folder, self.device, self.distributed = (
            config,
            plan,
            folder,
            device,
            distributed,
        )
        model = plan.card.build(plan.backbone) if self._has_checkpoint() else initial_model(config, plan)
        self.model = model.to(device).train()
        criterion = BoxCriterion if isinstance(model, BoxScatr) else Criterion
        self.criterion = criterion(config.train, config.loss, plan.card.class_names, plan.dataset.conventions)
        self.criterion.to(device)
        if config.train.compile:
            compile_step(model, self.criterion)
        elif uses_graphs(device):
            graph_step(model)
        elif model.suits_tape():
            tape_step(model)
        self.parallel = replicate(model, device) if distributed.world_size > 1 else None
        optimizer = ScheduledOptimizer(model, config.train, plan.steps, plan.frames_per_step)
        micro_batches = config.train.interleave * config.train.accumulate
        tracks = [self.criterion.no_tracks(model) for _ in range(micro_batches)]
        self.state = TrainState(model, optimizer, tracks)
        self.monitor: Monitor | None = None  # on the first rank alone
        self.signalled = threading.Event()

    def run(self) -> None:
        """Take up the run folder, and train until the last step or a signal."""
        state, plan = self.state, self.plan
        with ExitStack() as stack:
            if self.distributed.is_main:
                stack.enter_context(claim_folder(self.folder, self.config))
            if self._has_checkpoint():  # asked again, now that no other process can be writing one
                state.restore(self.folder / RESUME_FILE, plan, self.distributed)
            if state.step == plan.steps and not (self.folder / MODEL_FILE).exists():
                state.validation_due, state.best_score = True, -1.0  # the last weights take its place
            if state.step == plan.steps and not state.validation_due:
                read_model_file(self.folder)  # which names any damage
                log.info("%s is already trained.", self.folder)
                return
            log.info(
                "%s %s at step %d of %d, on %s: %d scenes, %d frames a step, %.2f million weights",
                *("Resuming" if state.step else "Starting", self.folder, state.step, plan.steps, self.device),
                *(
                    len(plan.train_scenes),
                    plan.frames_per_step,
                    sum(map(torch.numel, self.model.parameters())) / 1e6,
                ),
            )
            if self.distributed.is_main:
                self.monitor = Monitor(self.folder, state.step, plan.steps, plan.frames_per_step)
                stack.enter_context(self.monitor.bar if self.monitor.console.is_terminal else nullcontext())
            stack.enter_context(_deferred_signals(self.signalled))
            try:
                self._loop()
            except torch.OutOfMemoryError as error:
                raise ScatrError(
                    f"{self.device} ran out of memory at train.batch_size={self.config.train.batch_size}. "
                    "Lower it, and raise train.accumulate to match."
                ) from error

    def _loop(self) -> None:
        state, reports = self.state, []
        report_steps = min(self.plan.steps // REPORTS_PER_RUN + 1, MAX_REPORT_STEPS)
        if state.validation_due:
            self.validate()
        saved_at = time.monotonic()
        with closing(self.batches()) as loader:
            for batches in loader:
                reports += self.train_step(batches)
                overdue = time.monotonic() - saved_at >= self.config.train.checkpoint_seconds
                stop, save = self.distributed.any(self.signalled.is_set(), overdue or state.validation_due)
                if stop or save or state.step % report_steps == 0:
                    self.report(reports)
                    reports.clear()
                if stop or save:  # before validating too, which can outlast the grace that follows a SIGTERM
                    state.save(self.folder / RESUME_FILE, self.plan, self.distributed)
                    self._stop_if(stop)
                    if state.validation_due:
                        self.validate()
                    saved_at = time.monotonic()

    def batches(self) -> Generator[list[Batch], None, None]:
        """This rank's micro-batches for each of the remaining steps."""
        config, plan, train = self.config, self.plan, self.config.train
        sets = train.interleave
        slots = np.arange(sets * plan.frames_per_step).reshape(sets, -1, train.accumulate, train.batch_size)
        source = plan.train_scenes, plan.card.class_names, plan.backbone.input_type(plan.card), plan.clips
        size = slots.size, math.ceil(plan.steps / sets)
        stream = ClipStream(*source, config.model.point_range, train.seed, *size, plan.generated, sets)
        steps, own = range(self.state.step, plan.steps), slots[:, self.distributed.rank]
        return load_steps(
            stream, own, plan.backbone, steps, config.data.workers, self.device, self.model.prepare
        )

    def train_step(self, batches: list[Batch]) -> list[StepReport]:
        """Take one optimiser step, and report on each micro-batch."""
        state, results = self.state, []
        share_cores()
        self._seed_step()
        if state.step >= (1 - self.config.train.fixed_norms) * self.plan.steps:
            for module in self.model.modules():
                if isinstance(module, torch.nn.BatchNorm1d | torch.nn.BatchNorm2d):
                    module.eval()
        first = state.step % self.config.train.interleave * len(batches)
        for index, batch in enumerate(batches, first):
            last = index == first + len(batches) - 1
            with self.parallel.no_sync() if self.parallel and not last else nullcontext():
                result = self.criterion.forward(self.forward, batch, state.tracks[index])
                (torch.stack([*result.losses.values()]).sum() / len(batches)).backward()
            state.tracks[index] = result.tracks
            results.append(result)
        norm = state.optimizer.step(state.step)
        state.step += 1
        validations = self.config.train.validations
        state.validation_due = state.step * validations % self.plan.steps < validations
        return [
            StepReport({name: loss.detach() for name, loss in result.losses.items()}, norm, result.confidence)
            for result in results
        ]

    def forward(
        self, inputs: Any, motion: Motion, tracks: TrackState, noisy: DenoisingQueries | None
    ) -> FrameOutput:
        """`Scatr.forward` in the run's precision, with gradients averaged over the ranks."""
        with autocast(self.device, self.config.train.precision):
            return (self.parallel or self.model)(inputs, motion, tracks, noisy)

    def report(self, reports: list[StepReport]) -> None:
        """Log the figures. Every save follows this, so that a diverged model never replaces a good one."""
        step, values = self.state.step, average_reports(reports)
        weights = [value for value in self.model.state_dict().values() if value.is_floating_point()]
        total = (
            values["train/loss"]
            + values["train/gradient_norm"]
            + float(torch.nn.utils.get_total_norm(weights))
        )
        if self.distributed.any(not math.isfinite(total))[0]:
            advice = "Try a lower train.learning_rate."
            if (self.folder / RESUME_FILE).exists():
                advice = "Its last good checkpoint is intact. Try a lower train.learning_rate in a new --out."
            raise ScatrError(f"the loss is not finite by step {step}, so {self.folder} stops. {advice}")
        if self.monitor:
            learning_rate = self.state.optimizer.learning_rate(step - 1)
            self.monitor.training(step, {**values, "train/learning_rate": learning_rate})

    def validate(self) -> None:
        """Score the model, if there are scenes for that, and keep it unless an earlier one was better."""
        state, plan, result = self.state, self.plan, None
        for buffer in self.model.buffers() if self.parallel else ():
            torch.distributed.broadcast(buffer, 0)  # so that all ranks have the same batch-norm statistics
        if plan.val_scenes:
            model = plan.card.build(plan.backbone)
            model.load_state_dict(self.model.state_dict())
            tracker = Tracker(plan.card, model.fold().to(self.device))
            result = validate(
                tracker,
                plan.val_scenes,
                self.config,
                self.distributed,
                lambda: self._stop_if(self.signalled.is_set()),
            )
        if result and self.monitor:
            self.monitor.validation(state.step, result.figures())
        if self.distributed.is_main and not (result and result.figures()["AMOTA"] < state.best_score):
            save_model(self.folder / MODEL_FILE, plan.card, self.model)
            if result:
                state.best_score = result.figures()["AMOTA"]
                sensor = plan.backbone.input_type.sensor
                write_submission(self.folder / TRACKS_FILE, result.tracks, sensor, plan.dataset)
                summary = {**result.summary(), "step": state.step}
                write_atomically(self.folder / METRICS_FILE, json.dumps(summary, indent=2).encode())
        state.validation_due = False
        state.save(self.folder / RESUME_FILE, plan, self.distributed)

    def _stop_if(self, signalled: bool) -> None:
        if signalled:
            raise ScatrError(
                f"stopped at step {self.state.step} of {self.plan.steps}. Run the same command to resume."
            )

    def _has_checkpoint(self) -> bool:
        found = self.distributed.gather((self.folder / RESUME_FILE).exists())
        if any(found) != all(found):
            raise ScatrError(
                f"only some processes see {self.folder / RESUME_FILE}: put the run on a shared disk"
            )
        return found[0]

    def _seed_step(self) -> None:
        sequence = np.random.SeedSequence([self.config.train.seed, self.state.step, self.distributed.rank])
        seed = int(sequence.generate_state(1)[0])
        if self.device.type == "cuda":
            with torch.cuda.device(self.device):
                torch.cuda.manual_seed(seed)
        else:
            torch.default_generator.manual_seed(seed)


@contextmanager
def _deferred_signals(signalled: threading.Event) -> Iterator[None]:
    """Ctrl-C and SIGTERM set the event, so that the step can finish and be saved."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.signal(number, lambda *_: signalled.set()) for number in numbers}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)

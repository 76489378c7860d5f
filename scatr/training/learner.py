"""The state of a training run, the step that advances it, and its checkpoint."""

from collections.abc import Generator
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from scatr.config import Config
from scatr.data.cache import digest
from scatr.data.clips import ClipStream
from scatr.device import autocast, to_device
from scatr.errors import ScatrError
from scatr.model.file import read_model_file, save_model
from scatr.model.network import Scatr
from scatr.ranks import Ranks, replicate
from scatr.training.batch import Batch, load_steps
from scatr.training.compiled import compile_step
from scatr.training.objective import Objective
from scatr.training.optimizer import ScheduledOptimizer
from scatr.training.plan import Plan


class StepReport(NamedTuple):
    """Still on the device: reading it makes the host wait."""

    losses: dict[str, Tensor]
    gradient_norm: Tensor
    confidence: Tensor  # as in `FrameResult`


class Learner:
    """Samples and random numbers are functions of the seed and the step, so neither needs saving."""

    def __init__(self, config: Config, plan: Plan, model: Scatr, device: torch.device, ranks: Ranks) -> None:
        self.config, self.plan, self.device, self.ranks = config, plan, device, ranks
        self.model = model.to(device).train()
        self.objective = Objective(config.train, config.loss, plan.card.class_names, config.model.point_range)
        self.objective.to(device)
        if config.train.compile:
            compile_step(model, self.objective)
        self.optimizer = ScheduledOptimizer(model, config.train, plan.steps, plan.frames_per_step)
        self.parallel = replicate(model, device) if ranks.count > 1 else None
        self.tracks = [self.objective.no_tracks(model) for _ in range(config.train.accumulate)]
        self.step = 0
        self.validation_due = False  # at this step, and not done yet
        self.best_score = -1.0  # of the validations so far

    def batches(self) -> Generator[list[Batch], None, None]:
        """This rank's batches for each of the remaining steps."""
        config, plan = self.config, self.plan
        stream = ClipStream(
            plan.train_scenes,
            plan.card.class_names,
            plan.card.input_format,
            plan.clips,
            config.model.point_range,
            seed=config.train.seed,
            slots=plan.frames_per_step,
            steps=plan.steps,
        )
        slots = np.arange(plan.frames_per_step).reshape(self.ranks.count, config.train.accumulate, -1)
        steps = range(self.step, plan.steps)
        return load_steps(stream, slots[self.ranks.index], steps, config.data.workers, self.device)

    def learn(self, batches: list[Batch]) -> list[StepReport]:
        """One optimiser step -> a report for each micro-batch."""
        self._seed_step()
        results = []
        for index, batch in enumerate(batches):
            last = index == len(batches) - 1
            with self.parallel.no_sync() if self.parallel and not last else nullcontext():
                result = self.objective(self._forward, batch, self.tracks[index])
                (torch.stack([*result.losses.values()]).sum() / len(batches)).backward()
            self.tracks[index] = result.tracks
            results.append(result)
        norm = self.optimizer.step(self.step)
        self.step += 1
        validations = self.config.train.validations
        self.validation_due = self.step * validations % self.plan.steps < validations
        return [
            StepReport({name: loss.detach() for name, loss in result.losses.items()}, norm, result.confidence)
            for result in results
        ]

    def is_finite(self) -> bool:
        values = [value for value in self.model.state_dict().values() if value.is_floating_point()]
        return bool(torch.nn.utils.get_total_norm(values).isfinite())

    def share_statistics(self) -> None:
        """Give every rank the first one's batch-norm statistics, so that all hold the very same model."""
        if self.parallel:
            for buffer in self.model.buffers():
                torch.distributed.broadcast(buffer, 0)

    def save(self, path: Path) -> None:
        """Called on every rank; the first one writes."""
        own = tree_leaves(self.tracks)
        live = self.ranks.merge({f"tracks/{self.ranks.index}.{i}": leaf.cpu() for i, leaf in enumerate(own)})
        if self.ranks.is_first:
            extra = {
                "step": torch.tensor(self.step),
                "validation_due": torch.tensor(self.validation_due),
                "best_score": torch.tensor(self.best_score, dtype=torch.float64),
                "processes": torch.tensor(self.ranks.count),
                "data": torch.tensor(self._data_digest()),
                **{f"optimizer/{name}": value for name, value in self.optimizer.tensors().items()},
                **live,
            }
            save_model(path, self.plan.card, self.model, extra)

    def restore(self, path: Path) -> None:
        _, weights, extra = read_model_file(path)
        try:
            self._check_origin(path.parent, int(extra["processes"]), int(extra["data"]))
            self._load(weights, extra)
        except (KeyError, IndexError, RuntimeError) as error:
            raise ScatrError(f"{path} is damaged, or is not a checkpoint of this run") from error

    def _check_origin(self, folder: Path, processes: int, data: int) -> None:
        if processes != self.ranks.count:
            raise ScatrError(f"{folder} began with {processes} process(es), and must resume with as many")
        if data != self._data_digest():
            raise ScatrError(
                f"{folder} began on other scenes or labels than data.root, {self.plan.dataset.root}, "
                "holds now. Choose a new --out."
            )

    def _load(self, weights: dict[str, Tensor], extra: dict[str, Tensor]) -> None:
        self.step, self.best_score = int(extra["step"]), float(extra["best_score"])
        self.validation_due = bool(extra["validation_due"])
        self.model.load_state_dict(weights)
        prefix = "optimizer/"
        # Copies, or the file would stay mapped, and hold its disk space, after it is replaced.
        self.optimizer.restore(
            {name.removeprefix(prefix): extra[name].clone() for name in extra if name.startswith(prefix)}
        )
        leaves, structure = tree_flatten(self.tracks)
        stored = [extra[f"tracks/{self.ranks.index}.{i}"].clone() for i in range(len(leaves))]
        self.tracks = to_device(tree_unflatten(stored, structure), self.device)

    def _data_digest(self) -> int:
        """Of whole numbers and names alone: a pose's last bit may differ between machines."""
        parts: list[object] = [self.plan.card.class_names]
        for scene in self.plan.train_scenes + self.plan.val_scenes:
            labels = scene.require_labels()
            parts += [scene.name, scene.times_us, labels.offsets, labels.ids, labels.classes]
        return int(digest(*parts)[:15], 16)

    def _forward(self, *inputs: object) -> object:
        with autocast(self.device, self.config.train.precision):
            return (self.parallel or self.model)(*inputs)

    def _seed_step(self) -> None:
        seed = int(
            np.random.SeedSequence([self.config.train.seed, self.step, self.ranks.index]).generate_state(1)[0]
        )
        if self.device.type == "cuda":
            with torch.cuda.device(self.device):
                torch.cuda.manual_seed(seed)
        else:
            torch.default_generator.manual_seed(seed)

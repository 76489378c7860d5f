"""The model's step. On a GPU it is one small upload, one graph for all of fixed shape, and one copy back.

On a CPU, that part of a pillar model is replayed from a tape.
"""

import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scatr.model.backbones.lidar import VoxelBatch
from scatr.model.network import Encoded, Scatr
from scatr.model.queries import STATE_SIZE, Motion, Predictions, TrackState
from scatr.ops.fused import hooks_of
from scatr.ops.tape import TapeRecorder
from scatr.runtime.graphs import Graphed, KeptCasts, uses_graphs

# A graph has room for this many more voxels than the frame that it was recorded on.
HEADROOM, LEAST_SPARE = 1.5, 1024
FRAMES_BEFORE_TAPE = 3  # a live stream should stall for the recording early, but a few frames need none


class ModelStep:
    """Runs a model on one frame. Call it in inference mode, and always under the same autocast."""

    def __init__(self, model: Scatr, device: torch.device) -> None:
        self.model, self.device = model, device
        self._step = partial(_step, model)  # no bound method, whose cycle would keep the graph's memory
        fixed = KeptCasts(weight for weight in model.parameters() if not weight.requires_grad)
        recorded = partial(_with, fixed, self._step)
        self.graph = Graphed(recorded, "Tracking") if uses_graphs(device) else None
        taped = Graphed(self._step, "Tracking", recorder_type=TapeRecorder, plain_calls=FRAMES_BEFORE_TAPE)
        self.tape = taped if model.suits_tape() else None
        self._hooks = [table for module in model.modules() for table in hooks_of(module)]
        self._spare: list[Tensor] = []  # for each sparse stage, as many spare voxels as the graph has rows

    def __call__(
        self,
        inputs: Any,
        current_from_previous: np.ndarray,
        elapsed: float,
        continues: bool,
        state: TrackState,
    ) -> tuple[Predictions, np.ndarray, TrackState]:
        """The last layer's predictions and the carried queries [T], both on the host, and the next state."""
        numbers = np.append(current_from_previous, (elapsed, continues)).astype(np.float32)
        motion = torch.from_numpy(numbers).to(self.device, non_blocking=True)
        graph = self.graph if self.graph and not self.graph.failed else None
        if graph and isinstance(inputs := self.model.prepare(inputs), VoxelBatch):
            encoded: Encoded | VoxelBatch = self._padded(inputs, graph)
        else:
            encoded = self.model.dynamic_part(inputs)
        tape = None if any(self._hooks) else self.tape  # which would call none
        results, state = (graph or tape or self._step)(encoded, motion, state)
        results = results.cpu()
        logits, boxes, quality, order = results.split(
            [results.shape[1] - STATE_SIZE - 3, STATE_SIZE, 2, 1], 1
        )
        carried = order[: self.model.settings.track_queries, 0].long().numpy()
        return Predictions(logits.contiguous(), boxes.contiguous(), quality.contiguous()), carried, state

    def _padded(self, voxels: VoxelBatch, graph: Graphed) -> VoxelBatch:
        """The voxels in fixed shapes, so that the sparse convolutions join the graph."""
        counts = [coords.shape[0] for coords in voxels.stages]
        rows = [spare.shape[0] for spare in self._spare] or [-1] * len(counts)
        if any(map(operator.gt, counts, rows)):
            rows = [
                max(had, int(HEADROOM * count) + LEAST_SPARE) for count, had in zip(counts, rows, strict=True)
            ]
            self._spare = [_spare_voxels(size, stage, self.device) for stage, size in enumerate(rows)]
            graph.recordings = 0  # shapes that only grow, and by a factor, soon settle
        stages = [
            torch.cat([coords, spare[count:]])
            for coords, spare, count in zip(voxels.stages, self._spare, counts, strict=True)
        ]
        return VoxelBatch(torch.nn.functional.pad(voxels.features, (0, 0, 0, rows[0] - counts[0])), stages, 1)


def _with(context: AbstractContextManager[Any], function: Callable[..., Any], *arguments: Any) -> Any:
    with context:
        return function(*arguments)


def _step(
    model: Scatr, encoded: Encoded | VoxelBatch, numbers: Tensor, state: TrackState
) -> tuple[Tensor, TrackState]:
    """The results [N, K + 13] end with a column that begins with the carried queries."""
    if isinstance(encoded, VoxelBatch):
        encoded = model.dynamic_part(encoded)
    motion = Motion(numbers[:16].view(1, 4, 4), numbers[16:17], numbers[17:] > 0)
    output = model.static_part(encoded, motion, state, None)
    carried = output.scores.topk(model.settings.track_queries).indices
    order = torch.nn.functional.pad(carried[0, 0].float(), (0, model.settings.proposal_queries))
    results = torch.cat([*(values[-1, 0, 0] for values in output.layers), order[:, None]], dim=1)
    return results, output.carry(carried)


def _spare_voxels(count: int, stage: int, device: torch.device) -> Tensor:
    """Sorted coordinates [count, 4] in a sample that does not exist, too far apart to be neighbours."""
    y, x = np.divmod(2 * np.arange(count), 2**14)
    coords = np.column_stack([np.full(count, 1 + stage), np.zeros(count), 2 * y, x]).astype(np.int32)
    return torch.from_numpy(coords).to(device, non_blocking=True)

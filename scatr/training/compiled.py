"""Ways to spare a step its launches. By default a GPU replays the model's static half as CUDA graphs,
and a CPU that of a pillar model from tapes.

With `train.compile`, the decoder is one compiled graph, and the assignment with the losses another. Only the
second sees the number of labels, so a crowded frame never compiles the decoder again. The backbone's shapes
follow the points, and it stays as it is.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from scatr.model.network import FrameOutput, Scatr
from scatr.ops.tape import TapeRecorder
from scatr.runtime.graphs import Graphed, uses_graphs
from scatr.training.criterion import Criterion, FrameResult

STEPS_BEFORE_TAPE = 30  # micro-batches; about as many as it takes to repay the recording


class _StaticPart(nn.Module):
    """Gives `functional_call` a `forward` to call."""

    def __init__(self, model: Scatr) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Any) -> FrameOutput:
        return type(self.model).static_part(self.model, *inputs)


def graph_step(model: Scatr, **options: Any) -> None:
    """From now on `model.static_part` is two graphs, forward and backward. Weights keep their names."""
    part, modules = _StaticPart(model), list(model.modules())
    weights = {name: weight for name, weight in part.named_parameters() if weight.requires_grad}

    def run(*arguments: Any) -> FrameOutput:
        given = dict(zip(weights, arguments, strict=False))
        return torch.func.functional_call(part, given, arguments[len(weights) :])

    def mode() -> tuple[bool, ...]:
        return torch.is_grad_enabled(), *(module.training for module in modules)

    graphed = Graphed(run, "Training", list(weights.values()), list(model.buffers()), mode, **options)
    model.static_part = graphed  # type: ignore[method-assign, assignment]


def tape_step(model: Scatr) -> None:
    graph_step(model, recorder_type=TapeRecorder, plain_calls=STEPS_BEFORE_TAPE)


def compile_step(model: Scatr, criterion: Criterion, backend: Any = "inductor") -> None:
    """Change both in place. Weights keep their names."""
    replay = uses_graphs(model.anchors.features.device)
    options: dict[str, Any] = {"backend": backend, "mode": "reduce-overhead" if replay else None}
    compiled_decode = torch.compile(model.decode, fullgraph=True, dynamic=False, **options)
    if torch.distributed.is_initialized():
        # The losses average their counts over the ranks. In a CUDA graph, that hangs the exit (PyTorch
        # issue 115388).
        options["mode"] = None
    compiled_score = torch.compile(criterion.score, fullgraph=True, **options)
    weights = list(model.parameters())

    # A replay overwrites what the one before it returned, so whatever outlives a frame is copied.
    def decode(*inputs: Any) -> FrameOutput:
        if replay:
            for weight in weights:
                if weight.grad is not None:  # of an earlier micro-batch
                    weight.grad = weight.grad.clone()
            torch.compiler.cudagraph_mark_step_begin()
        return compiled_decode(*inputs)

    def score(*inputs: Any) -> FrameResult:
        # Contiguous, as the first frame's tracks are: other strides would compile everything again.
        result = compiled_score(*inputs)
        return tree_map_only(Tensor, lambda x: x.clone(memory_format=torch.contiguous_format), result)

    model.decode, criterion.score = decode, score  # type: ignore[method-assign, assignment]

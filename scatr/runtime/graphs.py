"""CUDA graphs: a function whose shapes are fixed is recorded once, and then replayed in one launch."""

import gc
import logging
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, ClassVar
from weakref import WeakSet

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_unflatten

from scatr.runtime.device import is_gpu

log = logging.getLogger(__name__)

MAX_RECORDINGS = 4  # one costs many calls, so shapes that keep changing are better off without
WARM_UPS = 2  # cuDNN, cuBLAS and caches set themselves up in these
_AUTOCAST_LAYERS = torch.nn.functional.linear, torch.conv2d, torch.conv_transpose2d


def may_replay() -> bool:
    return os.environ.get("SCATR_GRAPHS") != "0"


def uses_graphs(device: torch.device) -> bool:
    return is_gpu(device) and may_replay()


class Recorder:
    """Records graphs that share a stream and a memory pool. Keep it for as long as they are replayed."""

    _alive: ClassVar[WeakSet["Recorder"]] = WeakSet()

    def __init__(self, device: torch.device) -> None:
        # PyTorch deals out the same few streams again, and a graph that is freed takes its stream's cuBLAS
        # workspace with it. So no two recorders may have one stream.
        taken = {other.stream for other in self._alive}
        streams = (torch.cuda.Stream(device) for _ in range(len(taken) + 1))
        self.stream: torch.cuda.Stream = next(stream for stream in streams if stream not in taken)
        self.device, self.pool = device, torch.cuda.graph_pool_handle()
        self._alive.add(self)

    def warm_up(self, work: Callable[[], object]) -> None:
        """Run `work`, and leave the random state as it was."""
        gc.collect()  # an old graph that was collected during the capture would break it
        torch.cuda.synchronize(self.device)
        try:
            with torch.random.fork_rng([self.device]), torch.cuda.stream(self.stream):
                for _ in range(WARM_UPS):
                    work()
        finally:
            torch.cuda.synchronize(self.device)

    def record[T](self, work: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """A call that replays `work`, and the tensors that it writes."""
        try:
            return _capture(work, self.stream, self.pool)
        except Exception:
            # A broken capture leaves the allocator and the random generator capturing (PyTorch issue
            # 171263). One that succeeds resets the generator.
            with suppress(Exception):
                torch._C._cuda_endAllocateToPool(self.device.index, self.pool)
            with suppress(Exception):
                _capture(lambda: torch.zeros(1, device=self.device), torch.cuda.Stream(self.device), None)
            raise

    def feed(self, fixed: Tensor, given: Tensor) -> None:
        """Give the next replay an input."""
        fixed.copy_(given)


def _capture[T](work: Callable[[], T], stream: torch.cuda.Stream, pool: Any) -> tuple[Callable[[], None], T]:
    graph, inference, learning = (
        torch.cuda.CUDAGraph(),
        torch.is_inference_mode_enabled(),
        torch.is_grad_enabled(),
    )
    with (
        torch.cuda.stream(stream),  # which `torch.cuda.graph` does not leave if the capture fails
        torch.inference_mode(False),  # a capture makes tensors for the generator, which training writes to
        torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"),  # other threads go on
        torch.inference_mode(inference),
        torch.set_grad_enabled(learning),
    ):
        return graph.replay, work()


class Graphed:
    """`function`, replayed as a CUDA graph or a CPU's tape, with a second for its gradients if it has any.

    Arguments and results are nested tuples of tensors, numbers and None. Results are copies, which later
    calls leave alone. If recording fails, this says so once and calls the function itself from then on.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        weights: Sequence[Tensor] = (),  # given to `function` first, and read in place
        buffers: Sequence[Tensor] = (),  # what it changes in place, such as a batch norm's statistics
        mode: Callable[[], Hashable] = lambda: None,  # whatever else decides which kernels it launches
        recorder_type: Any = None,  # on a CPU, `scatr.ops.tape.TapeRecorder`
        plain_calls: int = 0,  # before the first recording
    ) -> None:
        self.recorder_type, self.plain_calls = recorder_type, plain_calls
        self.function, self.name, self.mode = function, name, mode
        self.weights, self.buffers = list(weights), list(buffers)
        self.recording: _Recording | None = None
        self.recordings, self.failed = 0, False
        self._signature: object = None

    def __getstate__(self) -> dict[str, Any]:
        """A recording holds addresses, so a copy makes its own."""
        return self.__dict__ | {"recording": None, "recordings": 0, "_signature": None}

    def __call__(self, *arguments: Any) -> Any:
        if self.plain_calls:
            self.plain_calls -= 1
            with _casts_uncached():  # as in a recording, or a resumed run would round otherwise
                return self.function(*self.weights, *arguments)
        if not self.failed:
            leaves, layout = tree_flatten(arguments)
            try:
                signature = layout, [*map(_describe, leaves)], self.mode()
                if signature != self._signature:
                    self._record(arguments)
                    self._signature = signature
            except Exception as error:  # a fault of the function's own is raised again below
                self.failed = True
                cause = str(error).strip().partition("\n")[0] or type(error).__name__
                replay = "a tape" if self.recorder_type else "a CUDA graph"
                log.warning("%s runs without %s, which is slower: %s", self.name, replay, cause)
        if self.failed or not self.recording:
            self.recording = None
            return self.function(*self.weights, *arguments)
        return self.recording(*_tensors(leaves), *self.weights)

    def _record(self, arguments: tuple[Any, ...]) -> None:
        self.recording, self.recordings = None, self.recordings + 1
        if self.recordings > MAX_RECORDINGS:
            raise ValueError("the shapes of its inputs keep changing")
        before = [buffer.clone() for buffer in self.buffers]
        try:
            with _casts_uncached():  # cached ones would be freed while the graph still read them
                self.recording = _Recording(
                    self.function, self.weights, arguments, self.recorder_type or Recorder
                )
        finally:
            for buffer, value in zip(self.buffers, before, strict=True):
                buffer.data.copy_(value)  # not a change that autograd should see


@contextmanager
def _casts_uncached() -> Iterator[None]:
    """Autocast casts a weight anew for each use."""
    caching = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(caching)


class KeptCasts(TorchFunctionMode):
    """Within it, autocast casts each of these weights once. A graph recorded later reads the kept casts."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__()
        self.casts: dict[Tensor, Tensor | None] = dict.fromkeys(weights)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _AUTOCAST_LAYERS and torch.is_autocast_enabled(device := args[0].device.type):
            args = [self._cast(value, torch.get_autocast_dtype(device)) for value in args]
        return function(*args, **kwargs or {})

    def _cast(self, value: Any, dtype: torch.dtype) -> Any:
        if not isinstance(value, Tensor) or value not in self.casts:
            return value
        if self.casts[value] is None:
            self.casts[value] = value.to(dtype)
        return self.casts[value]


class _Recording:
    """The graphs of one signature, and the tensors that they read and write."""

    def __init__(
        self,
        function: Callable[..., Any],
        weights: Sequence[Tensor],
        arguments: tuple[Any, ...],
        recorder_type: Any,
    ) -> None:
        leaves, layout = tree_flatten(arguments)
        self.inputs = [x.detach().clone().requires_grad_(x.requires_grad) for x in _tensors(leaves)]
        # New leaves on the same memory: the weights' own are tied to another stream, and to DDP's hooks.
        aliases = [weight.detach().requires_grad_(weight.requires_grad) for weight in weights]
        self.sources = [*self.inputs, *aliases]
        fixed = tree_unflatten(_with_tensors(leaves, self.inputs), layout)
        device = self.inputs[0].device

        def forward() -> list[Tensor]:
            self.results, self.layout = tree_flatten(function(*aliases, *fixed))
            outputs = _tensors(self.results)
            self.results = _with_tensors(self.results, [torch.empty(0)] * len(outputs))
            return outputs

        def backward(outputs: list[Tensor]) -> tuple[list[Tensor], Sequence[Tensor | None]]:
            learned = [x for x in outputs if x.requires_grad]
            if not learned:
                return [], []
            upstream = self.upstream or [torch.zeros_like(x) for x in learned]
            with torch.autocast(device.type, enabled=False):
                wanted = [x for x in self.sources if x.requires_grad]
                return upstream, torch.autograd.grad(learned, wanted, upstream, allow_unused=True)

        self.upstream: list[Tensor] = []
        self.recorder = recorder = recorder_type(device)
        recorder.warm_up(lambda: backward(forward()))
        self.forward, outputs = recorder.record(forward)
        self.learned = [x.requires_grad for x in outputs]
        if any(self.learned):
            self.upstream = [torch.zeros_like(x) for x in outputs if x.requires_grad]
            self.backward, (_, self.gradients) = recorder.record(lambda: backward(outputs))
        self.outputs = [x.detach() for x in outputs]

    def __call__(self, *tensors: Tensor) -> Any:
        outputs = _Replay.apply(self, *tensors) if any(self.learned) else self.replay(tensors)
        return tree_unflatten(_with_tensors(self.results, outputs), self.layout)

    def replay(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        for fixed, given in zip(self.inputs, tensors, strict=False):
            self.recorder.feed(fixed, given)
        self.forward()
        return tuple(output.clone() for output in self.outputs)


class _Replay(torch.autograd.Function):
    """Each backward pass must come before the next forward pass, which overwrites the activations."""

    @staticmethod
    def forward(ctx: Any, recording: _Recording, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.recording, outputs = recording, recording.replay(tensors)
        ctx.mark_non_differentiable(
            *(x for x, has in zip(outputs, recording.learned, strict=True) if not has)
        )
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        recording = ctx.recording
        given = (x for x, has in zip(upstream, recording.learned, strict=True) if has)
        for fixed, gradient in zip(recording.upstream, given, strict=True):
            fixed.copy_(gradient)
        recording.backward()
        # Copied in a few launches, since a weight keeps its gradient while the next micro-batch replays.
        # PyTorch does that only for tensors of one type, which the inputs' gradients need not be.
        count = sum(x.requires_grad for x in recording.inputs)
        of_inputs, of_weights = _tensors(recording.gradients[:count]), _tensors(recording.gradients[count:])
        copies = [*(x.clone() for x in of_inputs), *(torch._foreach_mul(of_weights, 1) if of_weights else ())]
        gradients = iter(_with_tensors(recording.gradients, copies))
        return None, *(next(gradients) if x.requires_grad else None for x in recording.sources)


def _describe(leaf: object) -> object:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype, leaf.device, leaf.requires_grad
    if leaf is None or isinstance(leaf, int | float | str):
        return leaf
    raise TypeError(f"its inputs hold a {type(leaf).__name__}, which is no tensor, number or tuple of them")


def _tensors(leaves: Sequence[Any]) -> list[Tensor]:
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _with_tensors(leaves: Sequence[Any], tensors: Sequence[Tensor]) -> list[Any]:
    others = iter(tensors)
    return [next(others) if isinstance(leaf, Tensor) else leaf for leaf in leaves]

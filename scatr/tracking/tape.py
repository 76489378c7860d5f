"""The CPU's stand-in for a CUDA graph: a function's ops and kernels, replayed with no Python between them.

A small model spends a third of a frame on calling modules, checking arguments, allocating and taking views.
A tape keeps only the calls that compute, each bound to its memory, so it gives the same bits.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from scatr.ops import _native

log = logging.getLogger(__name__)

PLAIN_CALLS = 3  # caches fill in the first, and a few frames would not repay the recording
aten = torch.ops.aten
_ALLOCATIONS = aten.empty, aten.new_empty, aten.empty_like
_READS = Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__repr__  # which reach no op


class _Step(NamedTuple):
    function: Callable[..., object]
    args: Sequence[Any]
    kwargs: dict[str, Any]


class Taped:
    """`function`, replayed from a tape after its first few calls. Call it in inference mode, in float32.

    Arguments and results are nested tuples of tensors, whose shapes stay, and of None. If the function cannot
    be recorded, this says so once and goes on calling it.
    """

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.function, self.name = function, name
        self.tape: Tape | None = None
        self._calls = 0

    def __call__(self, *arguments: Any) -> Any:
        if self._calls == PLAIN_CALLS:
            try:
                self.tape = Tape(self.function, arguments)
            except Exception as error:  # a fault of the function's own is raised again below
                log.warning("%s runs without a tape, which is slower: %s", self.name, error)
        self._calls += 1
        return self.tape(*_tensors(arguments)) if self.tape else self.function(*arguments)


class Tape:
    """Records `function(*arguments)`. It is then called on the tensors among such arguments.

    Its results are copies. Other tensors that the function reads, such as weights, are read in place.
    """

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        with torch.inference_mode(False), torch.no_grad():  # so that composite ops come in their parts
            arguments = tree_map_only(Tensor, torch.clone, arguments)
            with _NoReads(), _Recorder() as recorder, _native.listening(recorder.add_kernel):
                results = function(*arguments)
        memory = _plan_memory(recorder.steps, recorder.made, results)
        inputs = _tensors(arguments)
        self._strides = [tensor.stride() for tensor in inputs]
        self._views: dict[int, list[tuple[Tensor, int]]] = {_storage(tensor): [] for tensor in inputs}

        def placed(tensor: Tensor) -> Tensor:
            key, offset = _storage(tensor), int(tensor.storage_offset())
            if key not in memory and key not in self._views:
                return tensor
            storage = memory.get(key, tensor).untyped_storage()
            view = tensor.new_empty(0).set_(storage, offset, tensor.shape, tensor.stride())
            self._views.get(key, []).append((view, offset))
            return view

        self._calls = []
        for step in recorder.steps:
            args, kwargs = tree_map_only(Tensor, placed, (step.args, step.kwargs))
            if step.function is _native.call and not self._views.keys() & map(_storage, _tensors(args)):
                self._calls.append(_native.bound(*args))
            else:
                self._calls.append(partial(step.function, *args, **kwargs))
        self._memory = memory  # which bound kernels know only by its addresses
        self._results = tree_map_only(Tensor, placed, results)

    def __call__(self, *tensors: Tensor) -> Any:
        # Inputs may be large, so what reads them is pointed at them.
        for given, strides, views in zip(tensors, self._strides, self._views.values(), strict=True):
            if given.stride() != strides:
                given = given.new_empty_strided(given.shape, strides).copy_(given)
            for view, offset in views:
                view.set_(given.untyped_storage(), given.storage_offset() + offset, view.shape, view.stride())
        for call in self._calls:
            call()
        return tree_map_only(Tensor, torch.clone, self._results)


class _NoReads(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _READS:
            raise ValueError(f"it reads a tensor with {function.__name__}")
        return function(*args, **kwargs or {})


class _Recorder(TorchDispatchMode):
    """Lists the calls that compute, and keeps each tensor that they make, so that no two share an address."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[_Step] = []
        self.made: dict[int, Tensor] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first op would import it, for seconds

    def add_kernel(self, *arguments: Any) -> None:
        self._add(_Step(_native.call, arguments, {}))

    def _add(self, step: _Step) -> None:
        self.steps.append(tree_map_only(Tensor, torch.detach, step))  # a later op may reshape them in place

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, count = kwargs or {}, len(self.steps)
        op = aten.clone.default if op is aten.lift_fresh.default else op  # a literal may be written to
        result = op(*args, **kwargs)
        del self.steps[count:]  # the kernels within one of our own ops
        outputs = tree_leaves(result)
        if not all(isinstance(output, Tensor) for output in outputs) or _follows_values(op, args):
            raise ValueError(f"what {op} gives depends on the values in a tensor")
        given = set(map(_storage, _tensors((args, kwargs))))
        new = {_storage(output): output for output in outputs if _storage(output) not in given}
        self.made |= new
        if op._schema.is_mutable and torch.Tag.inplace_view not in op.tags:
            self._add(_Step(op._op, args, kwargs))
        elif new and op.overloadpacket not in _ALLOCATIONS:
            self._add(_writing(op, args, kwargs, outputs))
        return result


def _follows_values(op: Any, args: Sequence[Any]) -> bool:
    """Whether the shape of an op's result does. That of indexing does so only with a mask."""
    if op.overloadpacket is aten.index:
        return any(index.dtype is torch.bool for index in _tensors(args[1]))
    return torch.Tag.dynamic_output_shape in op.tags


def _writing(op: Any, args: Sequence[Any], kwargs: dict[str, Any], outputs: list[Tensor]) -> _Step:
    """A step that leaves the results of `op` in `outputs`."""
    if variant := _out_variant(op):
        names = [argument.name for argument in variant._schema.arguments if argument.is_out]
        if len(names) == len(outputs):
            return _Step(variant._op, args, kwargs | dict(zip(names, outputs, strict=True)))
    return _Step(_copy_results, (op._op, outputs, *args), kwargs)


@cache
def _out_variant(op: Any) -> Any:
    def inputs(overload: Any) -> list[tuple[str, str]]:
        return [(each.name, str(each.type)) for each in overload._schema.arguments if not each.is_out]

    overloads = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    return next((each for each in overloads if each._schema.is_mutable and inputs(each) == inputs(op)), None)


def _copy_results(op: Callable[..., Any], outputs: list[Tensor], /, *args: Any, **kwargs: Any) -> None:
    results = op(*args, **kwargs)
    for output, result in zip(outputs, [results] if isinstance(results, Tensor) else results, strict=True):
        output.copy_(result)


def _plan_memory(steps: list[_Step], made: dict[int, Tensor], results: Any) -> dict[int, Tensor]:
    """A buffer for each storage in `made`. One that has been read for the last time is used again."""
    uses = [dict.fromkeys(key for key in map(_storage, _tensors(step)) if key in made) for step in steps]
    uses.append(dict.fromkeys(key for key in map(_storage, _tensors(results)) if key in made))
    last_use = {key: index for index, keys in enumerate(uses) for key in keys}
    memory: dict[int, Tensor] = {}
    free: dict[int, list[Tensor]] = defaultdict(list)
    for index, keys in enumerate(uses):
        for key in keys:
            if key not in memory:
                size = made[key].untyped_storage().nbytes()
                memory[key] = free[size].pop() if free[size] else torch.empty(size, dtype=torch.uint8)
        for key in keys:
            if last_use[key] == index:
                free[len(memory[key])].append(memory[key])
    return memory


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]

"""The CPU's stand-in for a CUDA graph: a function's ops and kernels, replayed with no Python between them.

A small model spends a fifth of its time on calling modules, checking arguments, allocating, taking views and
building autograd's graph. A tape keeps only the calls that compute, each bound to its memory, so it gives the
same bits. `scatr.runtime.graphs.Graphed` decides when to record.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from scatr.ops import _native

aten = torch.ops.aten
_ALLOCATIONS = aten.empty, aten.new_empty, aten.empty_like, aten.empty_strided, aten.new_empty_strided
_READS = Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__repr__  # which reach no op


@dataclass(frozen=True, slots=True)
class _Place:
    """Where a tensor lies in its storage. It keeps no memory alive."""

    storage: int
    dtype: torch.dtype
    offset: int
    shape: Sequence[int]
    strides: Sequence[int]

    def within(self, storage: UntypedStorage) -> Tensor:
        return torch.empty(0, dtype=self.dtype).set_(storage, self.offset, self.shape, self.strides)


class _Step(NamedTuple):
    function: Callable[..., object]
    args: Sequence[Any]
    kwargs: dict[str, Any]


class TapeRecorder:
    """Records tapes that share their memory, as `graphs.Recorder` records graphs.

    Record all of them before the first replay, and replay them in that order.
    """

    def __init__(self, device: torch.device) -> None:
        self._tapes: list[list[_Step]] = []
        self._kept: dict[int, UntypedStorage] = {}  # what outlives a replay: weights, inputs and results
        self._made: dict[int, tuple[int, StorageWeakRef]] = {}  # bytes, and a hold on the storage's address
        self._results: set[int] = set()
        self._fed: dict[int, Tensor] = {}
        self._readers: list[tuple[Tensor, _Place]] = []  # of what is fed
        self._calls: list[list[Callable[[], object]]] = []

    def warm_up(self, work: Callable[[], object]) -> None:
        """A tape needs none."""

    def record[T](self, work: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """A call that replays `work`, and the tensors that it writes."""
        self._tapes.append([])
        learning = torch.is_grad_enabled()
        with (
            torch.random.fork_rng([], enabled=learning),  # tracking draws nothing, and other threads may
            torch.inference_mode(False),  # so that composite ops come in their parts
            torch.set_grad_enabled(learning),
            _NoReads(),
            _Ops(self._add_op),
            _native.listening(lambda *arguments: self._add(_Step(_native.call, arguments, {}))),
        ):
            results = work()
        self._kept |= {_storage(tensor): tensor.untyped_storage() for tensor in _tensors(results)}
        self._results.update(map(_storage, _tensors(results)))
        return partial(self._replay, len(self._tapes) - 1), results

    def feed(self, fixed: Tensor, given: Tensor) -> None:
        """Replays will read `given` in place of `fixed`. Inputs may be large, so most are not copied."""
        can_stand_in = given.stride() == fixed.stride() and _storage(fixed) not in self._results
        self._fed[_storage(fixed)] = given.detach() if can_stand_in else fixed.copy_(given)

    def _add_op(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        op = aten.clone.default if op is aten.lift_fresh.default else op  # a literal may be written to
        if op.namespace == "scatr":  # its kernels are recorded instead
            with _NoReads(), _Ops(self._add_op):
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
        result = op(*args, **kwargs)
        outputs = tree_leaves(result)
        if _follows_values(op, args) or not all(each is None or isinstance(each, Tensor) for each in outputs):
            raise ValueError(f"what {op} gives depends on the values in a tensor")
        given = set(map(_storage, _tensors((args, kwargs))))
        new = [tensor.untyped_storage() for tensor in _tensors(outputs) if _storage(tensor) not in given]
        self._made |= {storage._cdata: (storage.nbytes(), StorageWeakRef(storage)) for storage in new}
        if new and op.overloadpacket not in _ALLOCATIONS:
            self._add(_writing(op, args, kwargs, outputs))
        elif op._schema.is_mutable and torch.Tag.inplace_view not in op.tags:
            self._add(_Step(op._op, args, kwargs))
        return result

    def _add(self, step: _Step) -> None:
        def place(tensor: Tensor) -> _Place:
            if (key := _storage(tensor)) not in self._made:
                self._kept[key] = tensor.untyped_storage()
            return _Place(key, tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride())

        self._tapes[-1].append(tree_map_only(Tensor, place, step))

    def _replay(self, tape: int) -> None:
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            if not self._calls:
                self._kept |= self._plan_memory()
                self._calls = [[*map(self._bound, steps)] for steps in self._tapes]
            for view, place in self._readers:
                given = self._fed[place.storage]
                view.set_(
                    given.untyped_storage(), given.storage_offset() + place.offset, place.shape, place.strides
                )
            for call in self._calls[tape]:
                call()

    def _plan_memory(self) -> dict[int, UntypedStorage]:
        """A buffer for each storage that is not kept. Buffers are used again after their last step."""
        uses = [
            dict.fromkeys(place.storage for place in _places(step) if place.storage not in self._kept)
            for steps in self._tapes
            for step in steps
        ]
        last_use = {key: index for index, keys in enumerate(uses) for key in keys}
        memory: dict[int, UntypedStorage] = {}
        free: dict[int, list[UntypedStorage]] = defaultdict(list)
        for index, keys in enumerate(uses):
            for key in keys:
                if key not in memory:
                    size, _ = self._made[key]
                    memory[key] = free[size].pop() if free[size] else UntypedStorage(size)
            for key in keys:
                if last_use[key] == index:
                    free[memory[key].nbytes()].append(memory[key])
        return memory

    def _bound(self, step: _Step) -> Callable[[], object]:
        def view(place: _Place) -> Tensor:
            tensor = place.within(self._kept[place.storage])
            if place.storage in self._fed:
                self._readers.append((tensor, place))
            return tensor

        readers = len(self._readers)
        function, args, kwargs = tree_map_only(_Place, view, step)
        if function is _native.call and len(self._readers) == readers:
            return _native.bound(*args)
        return partial(function, *args, **kwargs)


class _NoReads(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _READS:
            raise ValueError(f"it reads a tensor with {function.__name__}")
        return function(*args, **kwargs or {})


class _Ops(TorchDispatchMode):
    """Hands every op to `run`."""

    def __init__(self, run: Callable[[Any, Sequence[Any], dict[str, Any]], Any]) -> None:
        super().__init__()
        self.run = run

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first op would import it, for seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.run(op, args, kwargs or {})


def _follows_values(op: Any, args: Sequence[Any]) -> bool:
    """Whether the shape of an op's result does. That of indexing does so only with a mask."""
    if op.overloadpacket is aten.index:
        return any(index.dtype is torch.bool for index in _tensors(args[1]))
    return torch.Tag.dynamic_output_shape in op.tags


def _writing(op: Any, args: Sequence[Any], kwargs: dict[str, Any], outputs: list[Tensor | None]) -> _Step:
    """A step that leaves the results of `op` in `outputs`."""
    if variant := _out_variant(op):
        names = [argument.name for argument in variant._schema.arguments if argument.is_out]
        if len(names) == len(outputs) == len(_tensors(outputs)):
            return _Step(variant._op, args, kwargs | dict(zip(names, outputs, strict=True)))
    return _Step(_copy_results, (op._op, outputs, *args), kwargs)


@cache
def _out_variant(op: Any) -> Any:
    def inputs(overload: Any) -> list[tuple[str, str]]:
        return [(each.name, str(each.type)) for each in overload._schema.arguments if not each.is_out]

    overloads = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    return next(
        (
            each
            for each in overloads
            if each is not op and each._schema.is_mutable and inputs(each) == inputs(op)
        ),
        None,
    )


def _copy_results(op: Callable[..., Any], outputs: list[Tensor | None], /, *args: Any, **kwargs: Any) -> None:
    results = op(*args, **kwargs)
    for output, result in zip(outputs, [results] if isinstance(results, Tensor) else results, strict=True):
        if output is not None:
            output.copy_(result)


def _places(step: _Step) -> list[_Place]:
    return [leaf for leaf in tree_leaves(step) if isinstance(leaf, _Place)]


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]

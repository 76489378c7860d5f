"""Counts what a GPU would be asked to do. Fake tensors stand for its memory, and real ones for the host's."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from scatr.ops import _native
from scatr.tracking.query_tracker import QueryTracker

# The most kernels and memsets that each function in csrc starts. A test holds this against the emulator.
NATIVE_LAUNCHES = {
    "voxel_workspace_words": 0,
    "sparse_outputs_workspace": 0,
    "voxelize": 11,
    "sparse_outputs": 4,
    "sparse_neighbours": 1,
    "sparse_group": 2,
    "sparse_conv": 1,
    "to_bev": 3,
    "move_sweeps": 1,
    "deformable_attention": 1,
    "deformable_attention_backward": 2,
    "linear_assignment": 2,
    "layer_norm": 1,
    "layer_norm_backward": 1,
}
NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "lift_fresh", "sym_", "is_same_size", "_record_function")
FOREACH_TENSORS, FOREACH_NUMBERS = 36, 320 * 65536  # in one launch of PyTorch's multi_tensor_apply


class FakeGpu(TorchDispatchMode):
    """`counts` has "launches", "in graphs", "waits", and bytes "uploaded", "downloaded" and "touched"."""

    def __init__(self, voxel_counts: Sequence[int]) -> None:
        """`voxel_counts` are those of each sparse stage, which fake tensors cannot work out."""
        super().__init__()
        self.fakes, self.voxel_counts = FakeTensorMode(allow_non_fake_inputs=True), voxel_counts
        self.counts: Counter[str] = Counter()

    def fake(self, tensor: Tensor) -> Tensor:
        with _disable_current_modes():
            return self.fakes.from_tensor(tensor)

    def move(self, model: nn.Module) -> None:
        for module in model.modules():
            for tensors in (module._parameters, module._buffers):
                tensors.update({name: self.fake(x) for name, x in tensors.items() if x is not None})

    def measure(self, call: Callable[[], object]) -> Counter[str]:
        self.counts = Counter()
        call()
        return self.counts.copy()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        inputs = _tensors((args, kwargs))
        if op.namespace == "prim" or (inputs and not any(isinstance(x, FakeTensor) for x in inputs)):
            return op(*args, **kwargs)
        if op.namespace == "scatr":  # its Python, with every pad and cast, down to `_native.call`
            with self:
                return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        with self.fakes:  # any wait but those in `running` raises here
            out = op(*args, **kwargs)
        if op.is_view or torch.Tag.inplace_view in op.tags or name.startswith(NO_KERNEL):
            return out
        launches = 1
        if name.startswith(("_foreach", "_fused_adam")):
            numbers = sum(x.numel() for x in args[0])
            launches = math.ceil(max(len(args[0]) / FOREACH_TENSORS, numbers / FOREACH_NUMBERS))
        self._launch(launches, [*inputs, *_tensors(out)])
        return out

    def _launch(self, launches: int, tensors: Sequence[Tensor]) -> None:
        sizes = {id(x): min(x.nbytes, x.untyped_storage().nbytes()) for x in tensors}
        self.counts.update(launches=launches, touched=sum(sizes.values()) if launches else 0)

    def _call(self, name: str, *arguments: Any) -> int:
        if isinstance(arguments[0], np.ndarray):  # the host's own work
            return _native.call_on_host(name, arguments)
        self._launch(NATIVE_LAUNCHES[name], _tensors(arguments))
        return 0

    def _download(self, tensor: Tensor) -> Tensor:
        self.counts.update(launches=1, waits=1, downloaded=tensor.nbytes)
        with _disable_current_modes():
            return torch.zeros(tensor.shape, dtype=tensor.dtype)

    def _totals(self, tensor: Tensor) -> list[int]:
        self._download(tensor)
        return [0, *self.voxel_counts]

    # As `scatr.runtime.graphs.Recorder`.
    def warm_up(self, work: Callable[[], object]) -> None:
        work()

    def feed(self, fixed: Tensor, given: Tensor) -> None:
        fixed.copy_(given)

    def record(self, work: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        outputs: list[Any] = []
        inside = self.measure(lambda: outputs.append(work()))
        assert not inside["waits"]
        replay = {"launches": 1, "in graphs": inside["launches"], "touched": inside["touched"]}
        return lambda: self.counts.update(replay), outputs[0]

    @contextmanager
    def running(self) -> Iterator[None]:
        """SCATR takes its GPU paths, and PyTorch makes the choices that it makes on CUDA."""
        to, layer_norm = Tensor.to, F.layer_norm

        def upload(tensor: Tensor, *args: Any, **options: Any) -> Tensor:
            if isinstance(tensor, FakeTensor) or not options.get("non_blocking"):
                return to(tensor, *args, **options)
            self.counts.update(launches=1, uploaded=tensor.nbytes)
            return self.fake(tensor)

        def fused_attention(query: Tensor, key: Tensor, value: Tensor, allowed: Any, _: float) -> Tensor:
            return F.scaled_dot_product_attention(query, key, value, allowed)  # on a CPU, dropout unfuses it

        with ExitStack() as stack:
            for change in (
                patch("scatr.runtime.device.GPU_TYPES", ("cpu",)),
                patch("scatr.runtime.graphs.Recorder", lambda _: self),
                patch("scatr.model.decoder.self_attention.attend", fused_attention),
                patch("scatr.ops._solver.call", self._call),
                patch.multiple(_native, call=self._call, emulated_kernels={}),
                patch.object(QueryTracker, "advance", torch.no_grad()(QueryTracker.advance.__wrapped__)),
                patch.object(Tensor, "to", upload),
                patch.object(FakeTensor, "cpu", lambda x: self._download(x)),
                patch.object(FakeTensor, "tolist", lambda x: self._totals(x)),
                patch.object(FakeTensor, "data_ptr", lambda _: 0),
                patch.object(F, "layer_norm", lambda x, *rest: layer_norm(x.float(), *rest)),
                patch.object(
                    F, "dropout", lambda x, p, on, _: torch.native_dropout(x, p, on)[0] if on else x
                ),
                self,
            ):
                stack.enter_context(change)
            yield


def _tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]

"""A CUDA graph's behaviour on the CPU: a tape of ops, replayed on the same memory with no Python between."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

WAITS = ("_local_scalar_dense", "item", "is_nonzero", "nonzero", "bincount", "voxelize", "sparse_outputs")


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket.__name__ in WAITS:
            raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing\n{op}")
        out = op(*args, **kwargs or {})
        if torch.Tag.inplace_view not in op.tags:
            self.steps.append((op, *tree_map_only(torch.Tensor, torch.detach, (args, kwargs or {}, out))))
        return out

    def replay(self):
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            for op, args, kwargs, out in self.steps:
                for old, new in zip(tree_leaves(out), tree_leaves(op(*args, **kwargs)), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.data.copy_(new)


class TapeRecorder:
    """Stands in for `scatr.runtime.graphs.Recorder`."""

    def __init__(self, device):
        pass

    def warm_up(self, work):
        with torch.random.fork_rng([]):
            work()

    def feed(self, fixed, given):
        fixed.copy_(given)

    def record(self, work):
        # In inference mode the tape would get composite ops whole, and autocast would miss their parts.
        learning = torch.is_grad_enabled()
        with (
            torch.random.fork_rng([]),
            torch.inference_mode(False),
            torch.set_grad_enabled(learning),
            Tape() as tape,
        ):
            return tape.replay, work()

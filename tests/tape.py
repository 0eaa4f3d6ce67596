"""A stand-in for CUDA graphs on a CPU, with the same traps.

It records operations together with their tensors and replays them into the same memory. So Python values
and branches freeze, replaced tensors go unseen, outputs are overwritten, and host reads are refused.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class _Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default):
            raise RuntimeError("called a synchronizing operation")
        result = operation(*args, **kwargs or {})
        if not operation.is_view:
            self.operations.append((operation, args, kwargs or {}, result))
        return result


def record_tape(function):
    with _Tape() as tape:
        outputs = function()

    @torch.no_grad()
    def replay():
        for operation, args, kwargs, recorded in tape.operations:
            for old, new in zip(tree_leaves(recorded), tree_leaves(operation(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)
        return outputs

    return replay

"""Ending n-step returns where the policy would have acted otherwise (Watkins 1989)."""

import torch
from torch import Tensor
from torch.nn import functional

from stampede.envs.spec import is_policy_input
from stampede.tensors import Tensors

LATER = slice(1, -1)
"""The times of a slice's observations at which its later actions were taken."""


def cut_before(batch: Tensors, off_policy: Tensor) -> Tensors:
    """Ends each slice before the first later action that is `off_policy` [B, L - 1], whose cost would otherwise be
    charged to the slice's first action. Only the first and the last observation of each slice are kept.
    """
    kept = functional.pad(off_policy, (1, 0)).cumsum(1) == 0
    slices, ends = torch.arange(len(kept), device=kept.device), functional.pad(kept.sum(1, keepdim=True), (1, 0))
    observed = {key: value[slices[:, None], ends] for key, value in batch.items() if is_policy_input(key)}
    return batch | observed | {"mask": batch["mask"] & kept}

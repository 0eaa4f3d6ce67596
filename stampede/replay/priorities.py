"""Drawing slots in proportion to their priorities (Schaul et al. 2016)."""

import math

import torch
from torch import Tensor, nn

_FAN = 32
_WIDEST_TOP = 2048
_MOST_COMPARED = 4096  # ids; up to here, comparing all pairs in one kernel needs little time and memory


class SumTree(nn.Module):
    """A wide, shallow sum tree, so that a batch descends it in a few tensor operations.

    Every sum is recomputed from its children, in float64, and never adjusted by a difference. So sums
    cannot drift, and a slot of priority 0 is never drawn.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        depth = max(0, math.ceil(math.log(size / _WIDEST_TOP, _FAN)))
        top = -(-size // _FAN**depth)
        self.widths = [top * _FAN**level for level in range(depth + 1)]
        self.nodes = nn.Buffer(torch.zeros(sum(self.widths), dtype=torch.float64))

    @property
    def levels(self) -> list[Tensor]:
        """Views of `nodes`, from the top to the leaves."""
        return list(self.nodes.split_with_sizes(self.widths))

    @property
    def leaves(self) -> Tensor:
        return self.nodes[-self.widths[-1] :]

    def set(self, slots: Tensor, values: Tensor) -> None:
        level, *above = reversed(self.levels)
        level[slots] = values
        for parents in above:
            families = level.view(-1, _FAN)
            if len(slots) < len(parents):
                slots = slots // _FAN
                parents[slots] = families.index_select(0, slots).sum(-1)
            else:
                parents.copy_(families.sum(-1))
            level = parents

    def draw(self, count: int) -> Tensor:
        top, *below = self.levels
        chance = torch.rand(len(self.widths), count, dtype=torch.float64, device=top.device)
        running = top.cumsum(0)
        # Searching all but the last sum keeps the result in range even when the tree is empty.
        slots = torch.searchsorted(running[:-1], chance[0] * running[-1], right=True)
        for level, fraction in zip(below, chance[1:], strict=True):
            running = level.view(-1, _FAN).index_select(0, slots).cumsum(-1)
            slots = slots * _FAN + (running[:, :-1] <= fraction[:, None] * running[:, -1:]).sum(-1)
        return slots


def importance_weights(priority: Tensor, beta: Tensor) -> Tensor:
    """(N * P(i)) ** -beta, scaled so that the largest weight in the batch is 1. [B] -> [B].

    An infinite priority marks a slice that was drawn uniformly, and so has the weight 1.
    """
    return torch.where(priority.isinf(), 1, (priority.min() / priority) ** beta)


def slice_error(errors: Tensor, mask: Tensor, eta: float) -> Tensor:
    """One error for a slice from the errors of its steps (Kapturowski et al. 2019). [B, L] -> [B].

    `eta` times the largest magnitude plus the rest times the mean, so that one surprising step counts.
    """
    errors = torch.where(mask, errors.abs(), 0)
    return eta * errors.amax(-1) + (1 - eta) * errors.sum(-1) / mask.sum(-1).clamp(min=1)


def last_equal(ids: Tensor) -> Tensor:
    """For each id, the place of the last one that equals it. [B] -> [B]."""
    if len(ids) > _MOST_COMPARED:
        ordered, order = ids.sort(stable=True)
        return order[torch.searchsorted(ordered, ids, right=True) - 1]
    places = torch.arange(len(ids), dtype=torch.int32, device=ids.device)
    return torch.where(ids[:, None] == ids, places, 0).amax(1)

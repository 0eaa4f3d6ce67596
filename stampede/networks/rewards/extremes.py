"""The lowest and the highest rewards so far."""

import torch
from torch import Tensor, nn

RECURRING = 3  # steps that must have reached a reward before it counts in full
_NO_STEP = torch.iinfo(torch.int64).min


class Extremes(nn.Module):
    """For each kind of step, the `RECURRING` most extreme rewards. A step counts once, however often it is added.

    `values` is [kind, side, column, rank]. Side 0 has the lowest rewards, negated, and side 1 the highest.
    """

    def __init__(self, kinds: int, columns: int) -> None:
        super().__init__()
        self.values = nn.Buffer(torch.full((kinds, 2, columns, RECURRING), -torch.inf))
        self.ids = nn.Buffer(torch.full_like(self.values, _NO_STEP, dtype=torch.int64))

    def add(self, reward: Tensor, ids: Tensor, kinds: Tensor) -> None:
        """`reward` and `ids` are [N, column], and `kinds` [kind, N, column] says which kind each step is of."""
        signed = torch.where(kinds[:, None], torch.stack([-reward, reward]), -torch.inf).mT  # [kind, side, column, N]
        values, ids = torch.cat([self.values, signed], -1), torch.cat([self.ids, ids.T.expand_as(signed)], -1)
        kept_values: list[Tensor] = []
        kept_ids: list[Tensor] = []
        for rank in range(RECURRING):
            values = torch.where(ids == kept_ids[-1], -torch.inf, values) if rank else values
            # On a GPU, these two are much quicker than an argmax, which the compiler cannot split.
            kept_values.append(values.amax(-1, keepdim=True))
            kept_ids.append(torch.where(values == kept_values[-1], ids, _NO_STEP).amax(-1, keepdim=True))
        self.values.copy_(torch.cat(kept_values, -1))
        self.ids.copy_(torch.cat(kept_ids, -1))


def ranges_of(extremes: Tensor) -> Tensor:
    """The ends of each range, [kind, side, column]: the last of its known extremes, or minus infinity without any."""
    return torch.where(extremes > -torch.inf, extremes, torch.inf).amin(-1).nan_to_num(posinf=-torch.inf)

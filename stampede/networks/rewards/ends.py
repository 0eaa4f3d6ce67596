"""Finding out where a task ends, from the lengths of its episodes and from what their last steps pay."""

import torch
from torch import Tensor, nn

from stampede.networks.rewards.extremes import Extremes, ranges_of
from stampede.networks.rewards.steps import Steps

# `_AT_LIMIT` is a step that reaches the longest episode's length. `_CUT` is a truncation before that length.
_KINDS = _GOES_ON, _TERMINATES, _AT_LIMIT, _CUT = range(4)
_LAST = slice(_TERMINATES, _CUT)


class Ends(nn.Module):
    """If the step at the time limit pays as no other does, that limit is the task's own end, and the step terminates.

    A bootstrap would count its payoff again and again. An earlier truncation terminates only if such steps bring a
    gain. Those that only cost may be failures, which must not become a way out. Where all episodes end at one length, a
    constant in the payoff changes no policy, and is subtracted as the `offset`.

    Steps are [N, column], and each column is judged on its own.
    """

    def __init__(self, columns: int) -> None:
        super().__init__()
        self.extremes = Extremes(len(_KINDS), columns)
        self.earliest = nn.Buffer(torch.full((columns,), torch.inf))  # the length of the shortest terminated episode
        self.longest = nn.Buffer(torch.zeros(columns))  # the length of the longest episode
        self.at_limit, self.when_cut = (nn.Buffer(torch.zeros(columns, dtype=torch.bool)) for _ in range(2))
        self.offset = nn.Buffer(torch.zeros(columns))

    @property
    def early(self) -> Tensor:
        """Whether one episode may end sooner than another."""
        return (self.earliest < self.longest) | self.when_cut

    @property
    def when_truncated(self) -> Tensor:
        return self.at_limit | self.when_cut

    def forward(self, steps: Steps) -> tuple[Tensor, Tensor]:
        """The steps' rewards less the `offset`, and whether each ends the task."""
        ends = steps.terminated | (self.at_limit & (steps.length == self.longest)) | (self.when_cut & steps.timed_out)
        return steps.reward - self.offset * ends, ends

    def extreme_rewards(self) -> Tensor:
        """The `Extremes` of the rewards less the `offset`."""
        extremes = self.extremes.values.clone()
        extremes[_LAST].sub_(torch.stack([-self.offset, self.offset])[..., None])
        return extremes

    def add(self, steps: Steps) -> None:
        reward, counted, ids, length, terminated, timed_out, _ = steps
        longest = self.longest.maximum(torch.where(counted, length, 0).amax(0))
        self.extremes.values[_AT_LIMIT].masked_fill_((longest > self.longest)[:, None], -torch.inf)
        self.longest.copy_(longest)
        self.earliest.copy_(self.earliest.minimum(torch.where(counted & terminated, length, torch.inf).amin(0)))
        early = ~terminated & (length < longest)
        kinds = torch.stack([early & ~timed_out, terminated, ~terminated & ~early, early & timed_out])
        self.extremes.add(reward, ids, counted & kinds)
        self._judge()

    def _judge(self) -> None:
        """A kind of truncation ends the task if its rewards lie beyond those of other steps by more than their width.

        The `offset` closes any gap between the rewards of all last steps and those of the others.
        """
        ranges = ranges_of(self.extremes.values)
        going, ending = ranges[_GOES_ON], ranges[_LAST].amax(0)
        beyond = self.extremes.values[..., -1] > going + going.sum(0).clamp(min=0)  # [kind, side, column]
        self.at_limit.copy_(beyond[_AT_LIMIT].any(0))
        self.when_cut.copy_(beyond[_CUT, 1])
        all_end_alike = ~self.early & (self.at_limit | ranges[_AT_LIMIT, 0].isinf())
        above, below = (-ending - going.flip(0)).nan_to_num(posinf=0).clamp(min=0)
        self.offset.copy_(torch.where(all_end_alike, above - below, 0))

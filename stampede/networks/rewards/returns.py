"""Scaling rewards by the size of discounted returns."""

import torch
from torch import Tensor, nn

from stampede import losses
from stampede.networks.moments import Moments
from stampede.networks.rewards.scaler import RewardScaler
from stampede.networks.rewards.steps import Steps
from stampede.tensors import Tensors

LARGEST_RETURN = 4.0  # once a `ReturnScaler` has scaled it
_LARGEST_REWARD = 4.0  # once a `RolloutScaler` has scaled it, since a critic is slow to reach large values


class ReturnScaler(RewardScaler):
    """Scales by the largest discounted return so far, for a critic whose values have a fixed range.

    It needs slices with a `lookahead`. Values go on past a truncation, and so those returns do too: at their mean
    reward, if that is the mean of at least half of the episode.
    """

    def __init__(self, gamma: float) -> None:
        super().__init__()
        self.gamma = gamma
        self.largest_return = nn.Buffer(torch.zeros(1))

    def add_slices(self, batch: Tensors) -> None:
        was_final = self.ends.when_truncated
        super().add_slices(batch)
        is_final = self.ends.when_truncated
        later = (batch["later_reward"] - self.offset).clamp(-self.largest, self.largest)
        goes_on = batch["later_truncated"] & ~is_final
        goes_on &= later.isfinite().sum(1) >= batch["step"][:, 0]
        later = torch.where(later.isnan() & goes_on[:, None], later.nanmean(1, keepdim=True), later).nan_to_num(0)
        discounts = self.gamma ** torch.arange(later.shape[1], device=later.device)
        self.largest_return.masked_fill_(self.was_glitch | (is_final & ~was_final), 0)
        self.largest_return.copy_(self.largest_return.maximum((later * discounts).sum(1).abs().amax()))
        self.scale.copy_(self.largest_return.maximum(self.largest) / LARGEST_RETURN)


class RolloutScaler(RewardScaler):
    """Scales by the spread of discounted returns. It must be given each iteration's steps once, as [time, lane]."""

    def __init__(self, gamma: float, lanes: int, columns: int = 1) -> None:
        super().__init__(columns)
        self.running, self.returns = RunningReturns(gamma, lanes), Moments((columns,), counts_each=True)

    def add(self, steps: Steps) -> Tensor:
        ordinary = super().add(steps)
        self.returns.restart_if(self.was_glitch)
        self._by_column(self.running.latest).masked_fill_(self.was_glitch, 0)
        returns = self.running(steps._replace(reward=(ordinary - self.offset).view_as(steps.reward)))
        self.returns.add(self._by_column(returns), self._by_column(steps.counted))
        spread = (self.returns.variance + self.returns.mean.square() / 100).sqrt().float()
        self.scale.copy_(spread.maximum(self.largest / _LARGEST_REWARD))
        return ordinary


class RunningReturns(nn.Module):
    def __init__(self, gamma: float, lanes: int) -> None:
        super().__init__()
        # Each lane's return so far. It is not saved, since episodes begin anew when a run resumes.
        self.gamma, self.latest = gamma, nn.Buffer(torch.zeros(lanes), persistent=False)

    def forward(self, steps: Steps) -> Tensor:
        """At each of the next steps, [time, lane], the discounted sum of its episode's rewards so far."""
        # Rows that are no steps add nothing to the return, and do not discount it.
        taken_over = torch.where(steps.counted, self.gamma * (steps.length > 1), 1)
        passed_on, reward = ~steps.terminated, torch.where(steps.counted, steps.reward, 0)
        carried = torch.cat([reward[:1] + self.latest * taken_over[0], reward[1:]])
        returns = losses.discounted_sums(carried.flip(0), (taken_over * passed_on.roll(1, 0)).flip(0)).flip(0)
        self.latest.copy_(passed_on[-1] * returns[-1])
        return returns

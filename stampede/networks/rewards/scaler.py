"""Centring and scaling rewards by statistics that a glitch does not move."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from stampede.networks.moments import FAR, Moments
from stampede.networks.rewards.ends import Ends
from stampede.networks.rewards.extremes import ranges_of
from stampede.networks.rewards.steps import Steps
from stampede.tensors import Tensors

_LARGE_MEAN = 3  # standard deviations of the rewards, at which half of their mean is subtracted


class Scaler(nn.Module, ABC):
    """Until it has seen rewards, it changes nothing."""

    @abstractmethod
    def add(self, steps: Steps) -> object:
        """Adds the steps to the statistics."""

    @abstractmethod
    def scaled(self, steps: Steps) -> Tensors:
        """The steps' `reward` and `terminated`, as they are learnt from."""

    @abstractmethod
    def metrics(self) -> Tensors:
        """`reward_offset` and `reward_scale`."""

    def add_slices(self, batch: Tensors) -> None:
        self.add(Steps.of_slices(batch))

    def normalize(self, batch: Tensors) -> tuple[Tensors, Tensors]:
        """A batch from replay with its rewards scaled, and metrics."""
        return batch | self.scaled(Steps.of_slices(batch)), self.metrics()


class RewardScaler(Scaler):
    """Subtracts an `offset`, bounds outliers, and divides by a `scale`.

    The offset is the mean reward where that is large beside the rewards' spread, and fades to 0 where it is not. The
    task's own zero is then the better origin, as for sparse rewards. The offset is also 0 once an episode has
    terminated sooner than another, because a constant in the rewards is then the pay for going on.

    The ordinary range ends at the third highest and the third lowest reward. Statistics are of rewards clamped to that
    range, so a glitch leaves no trace in them, and a rare reward counts in full once it has recurred. Terminating steps
    are ranked among themselves, so that the prize for a first success is not taken for a glitch.

    Along their last axis, steps belong to each of the `columns` in turn, and each column has statistics of its own.
    """

    def __init__(self, columns: int = 1) -> None:
        super().__init__()
        self.columns, self.ends, self.moments = columns, Ends(columns), Moments((columns,), counts_each=True)
        self.width = nn.Buffer(torch.zeros(columns))  # of the ordinary range
        # Whether that range has just shrunk, because what had set it proved to be a glitch. Statistics then begin anew.
        self.was_glitch = nn.Buffer(torch.zeros(columns, dtype=torch.bool), persistent=False)
        self.offset, self.scale = nn.Buffer(torch.zeros(columns)), nn.Buffer(torch.ones(columns))
        self.largest = nn.Buffer(torch.full((columns,), torch.inf))  # distance of any ordinary reward from the offset

    def scaled(self, steps: Steps) -> Tensors:
        """While all known rewards are equal the scale is 0, and any other reward then becomes -FAR or FAR."""
        reward, ends = self.ends(steps.map(self._by_column))
        centred, reach = reward - self.offset, FAR * self.largest
        scaled = torch.where(self.scale > 0, centred.clamp(-reach, reach) / self.scale, FAR * centred.sign())
        return {"reward": scaled.view_as(steps.reward), "terminated": ends.view_as(steps.reward)}

    def metrics(self) -> Tensors:
        return {"reward_offset": self.offset[0].clone(), "reward_scale": self.scale[0].clone()}

    def add(self, steps: Steps) -> Tensor:
        """Returns the rewards as the statistics took them, [N, column]."""
        steps = steps._replace(counted=steps.counted & steps.reward.isfinite()).map(self._by_column)
        self.ends.add(steps)
        low, high, nearest = _ordinary_range(self.ends.extreme_rewards())
        width = torch.where(high > low, high - low, nearest)
        self.was_glitch.copy_(FAR * width < self.width)
        self.width.copy_(width)
        self.moments.restart_if(self.was_glitch)
        ordinary = self.ends(steps)[0].clamp(low, high)
        self.moments.add(ordinary, steps.counted)

        self.offset.copy_(torch.where(self.ends.early, 0, self._origin(high)))
        largest = torch.maximum((low - self.offset).abs(), (high - self.offset).abs())
        self.largest.copy_(torch.where(largest > 0, largest, nearest))
        mean_square = self.moments.variance + (self.moments.mean.float() - self.offset).double().square()
        self.scale.copy_((self.largest / FAR).maximum(mean_square.sqrt()))
        return ordinary

    def _origin(self, highest: Tensor) -> Tensor:
        """The offset for episodes that do not end early. `highest` is the end of the ordinary range."""
        mean, spread = self.moments.mean, self.moments.std
        return mean * (1 + (_LARGE_MEAN * spread / mean) ** 4).reciprocal().nan_to_num(0)

    def _by_column(self, values: Tensor) -> Tensor:
        return values.reshape(-1, self.columns)


class Unscaled(nn.Module):
    def normalize(self, batch: Tensors) -> tuple[Tensors, Tensors]:
        return batch, {}


def _ordinary_range(extremes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Its two ends, and the distance to the nearest other extreme, which is the unit if those ends are equal."""
    ends = ranges_of(extremes).amax(0).nan_to_num(0, 0, 0)  # [side, column]
    low, high = torch.minimum(-ends[0], ends[1]), torch.maximum(-ends[0], ends[1])
    beyond = torch.cat([extremes[:, 0] + low[:, None], extremes[:, 1] - high[:, None]]).abs()
    return low, high, torch.where(beyond > 0, beyond, torch.inf).amin((0, 2)).nan_to_num(posinf=0)

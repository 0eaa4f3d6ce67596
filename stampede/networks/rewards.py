"""Scaling rewards, so that what is learnt depends neither on their unit, nor on a constant in them, nor on a glitch."""

import torch
from torch import Tensor, nn

from stampede.envs.spec import Spec
from stampede.networks.config import ModelConfig
from stampede.networks.moments import FAR, Moments
from stampede.tensors import Tensors

LARGEST_RETURN = 4.0  # once a `ReturnScaler` has scaled it
_LARGE_MEAN = 3  # standard deviations of the rewards, at which half of their mean is subtracted
_RECURRING = 3  # steps that must have reached a reward before it counts in full
_NO_STEP = torch.iinfo(torch.int64).min


class RewardScaler(nn.Module):
    """Subtracts an `offset`, bounds outliers, and divides by a `scale`. Until it has seen rewards, it changes nothing.

    The offset is the mean reward where that is large beside the rewards' spread, and fades to 0 where it is not. The
    task's own zero is then the better origin, as for sparse rewards. The offset is also 0 once an episode has
    terminated sooner than another, because a constant in the rewards is then the pay for going on.

    The ordinary range ends at the third highest and the third lowest reward. Statistics are of rewards clamped to that
    range, so a glitch leaves no trace in them, and a rare reward counts in full once it has recurred. Terminating steps
    are ranked among themselves, so that the prize for a first success is not taken for a glitch.
    """

    def __init__(self, agents: int = 1) -> None:
        super().__init__()
        self.agents = agents
        self.moments = Moments(())
        # Minus the lowest rewards and the highest ones, with their steps' ids: [going on or terminating, side, rank].
        self.extremes = nn.Buffer(torch.full((2, 2, _RECURRING), -torch.inf))
        self.extreme_ids = nn.Buffer(torch.full((2, 2, _RECURRING), _NO_STEP))
        self.width = nn.Buffer(torch.zeros(()))  # of the ordinary range
        # Whether that range has just shrunk, because what had set it proved to be a glitch. Statistics then begin anew.
        self.was_glitch = nn.Buffer(torch.zeros((), dtype=torch.bool), persistent=False)
        self.earliest_end = nn.Buffer(torch.full((1,), torch.inf))  # the length of the shortest terminated episode
        self.longest = nn.Buffer(torch.zeros(1))
        self.offset, self.scale = nn.Buffer(torch.zeros(1)), nn.Buffer(torch.ones(1))
        self.largest = nn.Buffer(torch.full((1,), torch.inf))  # distance of an ordinary reward from the offset

    def normalize(self, batch: Tensors) -> tuple[Tensors, Tensors]:
        """The batch with its rewards scaled, and metrics."""
        metrics = {"reward_offset": self.offset[0].clone(), "reward_scale": self.scale[0].clone()}
        return batch | {"reward": self.scaled(batch["reward"], self.scale)}, metrics

    def scaled(self, reward: Tensor, scale: Tensor) -> Tensor:
        """While all known rewards are equal there is no unit, and any other reward counts as a rare one."""
        centred = reward - self.offset
        return torch.where(
            scale > 0, centred.clamp(-FAR * self.largest, FAR * self.largest) / scale, FAR * centred.sign()
        )

    def add_slices(self, batch: Tensors) -> None:
        """Adds the steps of a batch from replay."""
        length = batch["step"][:, :1] + batch["mask"].cumsum(1)
        columns = batch["reward"], batch["mask"], batch["row"], length, batch["terminated"]
        self.add(*(column.flatten() for column in columns))

    def add(self, reward: Tensor, counted: Tensor, ids: Tensor, length: Tensor, terminated: Tensor) -> Tensor:
        """Adds the steps where `counted` is set, and returns their rewards as the statistics took them. All are [N].

        `ids` tell a step that is drawn again from a new one, and are consecutive for the agents of one step. An
        episode is known to last for `length` steps, and ends there if `terminated`.
        """
        counted = counted & reward.isfinite()
        self.longest.copy_(self.longest.maximum(torch.where(counted, length, 0).amax()))
        self.earliest_end.copy_(self.earliest_end.minimum(torch.where(counted & terminated, length, torch.inf).amin()))
        kinds = torch.stack([counted & ~terminated, counted & terminated])
        self._update_extremes(reward, kinds, ids // self.agents)
        # While fewer than three steps of a kind are known, the last of them ends its range.
        known = self.extremes.isfinite()
        ends = torch.where(known, self.extremes, torch.inf).amin(-1).nan_to_num(posinf=-torch.inf).amax(0)
        ends = torch.stack([-ends[0], ends[1]]).nan_to_num(0, 0, 0)
        low, high = ends.aminmax()
        # If all ordinary rewards are equal, the nearest other one sets the unit.
        beyond = torch.stack([self.extremes[:, 0] + low, self.extremes[:, 1] - high]).abs()
        nearest = torch.where(beyond > 0, beyond, torch.inf).amin().nan_to_num(posinf=0)
        width = torch.where(high > low, high - low, nearest)
        self.was_glitch.copy_(FAR * width < self.width)
        self.width.copy_(width)
        self.moments.count.masked_fill_(self.was_glitch, 0)
        self.moments.add(ordinary := reward.clamp(low, high), counted)

        mean = self.moments.mean
        share = (1 + (_LARGE_MEAN * self.moments.std / mean) ** 4).reciprocal().nan_to_num(0)
        self.offset.copy_(torch.where(self.ends_early, 0, share * mean))
        largest = (ends - self.offset).abs().amax()
        self.largest.copy_(torch.where(largest > 0, largest, nearest))
        root_mean_square = (self.moments.variance + (self.moments.mean.float() - self.offset).double().square()).sqrt()
        self.scale.copy_((self.largest / FAR).maximum(root_mean_square))
        return ordinary - self.offset

    @property
    def ends_early(self) -> Tensor:
        return self.earliest_end < self.longest

    def _update_extremes(self, reward: Tensor, kinds: Tensor, ids: Tensor) -> None:
        """Ranks the rewards of distinct steps. `kinds` [2, N] says which steps go on, and which terminate."""
        signed = torch.where(kinds[:, None], torch.stack([-reward, reward]), -torch.inf)
        values, ids = torch.cat([self.extremes, signed], -1), torch.cat([self.extreme_ids, ids.expand(2, 2, -1)], -1)
        for rank in range(_RECURRING):
            self.extremes[..., rank], place = values.max(-1)
            self.extreme_ids[..., rank] = ids.gather(-1, place[..., None])[..., 0]
            values = torch.where(ids == self.extreme_ids[..., rank, None], -torch.inf, values)


class ReturnScaler(RewardScaler):
    """Scales by the largest discounted return so far, for a critic whose values have a fixed range.

    It needs slices with a `lookahead`.
    """

    def __init__(self, gamma: float) -> None:
        super().__init__()
        self.gamma = gamma
        self.largest_return = nn.Buffer(torch.zeros(1))

    def add_slices(self, batch: Tensors) -> None:
        super().add_slices(batch)
        later = (batch["later_reward"] - self.offset).clamp(-self.largest, self.largest).nan_to_num(0)
        discounts = self.gamma ** torch.arange(later.shape[1], device=later.device)
        self.largest_return.masked_fill_(self.was_glitch, 0)
        self.largest_return.copy_(self.largest_return.maximum((later * discounts).sum(1).abs().amax()))
        self.scale.copy_(self.largest_return.maximum(self.largest) / LARGEST_RETURN)


class Unscaled(nn.Module):
    def normalize(self, batch: Tensors) -> tuple[Tensors, Tensors]:
        return batch, {}


def reward_scaler(enabled: bool, spec: Spec, model: ModelConfig) -> RewardScaler | Unscaled:
    """For an algorithm that learns from replay. The learner keeps a `RewardScaler`'s statistics up to date."""
    return model.part(RewardScaler)(spec.agents) if enabled else Unscaled()

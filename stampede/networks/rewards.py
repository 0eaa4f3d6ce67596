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
# A step at the limit is as far in as any episode has come. One that is cut is truncated before that.
_KINDS = _GOES_ON, _TERMINATES, _AT_LIMIT, _CUT = range(4)


class RewardScaler(nn.Module):
    """Subtracts an `offset`, bounds outliers, and divides by a `scale`. Until it has seen rewards, it changes nothing.

    The offset is the mean reward where that is large beside the rewards' spread, and fades to 0 where it is not. The
    task's own zero is then the better origin, as for sparse rewards. The offset is also 0 once an episode has
    terminated sooner than another, because a constant in the rewards is then the pay for going on.

    The ordinary range ends at the third highest and the third lowest reward. Statistics are of rewards clamped to that
    range, so a glitch leaves no trace in them, and a rare reward counts in full once it has recurred. Terminating steps
    are ranked among themselves, so that the prize for a first success is not taken for a glitch.

    If the step at the time limit pays as no other does, that limit is the task's own end, and the step terminates. A
    bootstrap would count its payoff again and again. An earlier truncation terminates only if such steps bring a gain.
    Those that only cost may be failures, which must not become a way out. Where all episodes end at one length, a
    constant in the payoff changes no policy, and is subtracted as the `end_offset`.
    """

    def __init__(self, agents: int = 1) -> None:
        super().__init__()
        self.agents = agents
        self.moments = Moments(())
        # The most extreme rewards and their steps' ids, [kind, side, rank]. Side 0 has the lowest rewards, negated,
        # and side 1 the highest.
        self.extremes = nn.Buffer(torch.full((len(_KINDS), 2, _RECURRING), -torch.inf))
        self.extreme_ids = nn.Buffer(torch.full_like(self.extremes, _NO_STEP, dtype=torch.int64))
        self.width = nn.Buffer(torch.zeros(()))  # of the ordinary range
        # Whether that range has just shrunk, because what had set it proved to be a glitch. Statistics then begin anew.
        self.was_glitch = nn.Buffer(torch.zeros((), dtype=torch.bool), persistent=False)
        self.earliest_end = nn.Buffer(torch.full((1,), torch.inf))  # the length of the shortest terminated episode
        self.longest = nn.Buffer(torch.zeros(1))  # the length of the longest episode
        self.ends_at_limit, self.ends_when_cut = (nn.Buffer(torch.zeros(1, dtype=torch.bool)) for _ in range(2))
        self.end_offset = nn.Buffer(torch.zeros(1))
        self.offset, self.scale = nn.Buffer(torch.zeros(1)), nn.Buffer(torch.ones(1))
        self.largest = nn.Buffer(torch.full((1,), torch.inf))  # distance of any ordinary reward from the offset

    def normalize(self, batch: Tensors) -> tuple[Tensors, Tensors]:
        """The batch with its rewards scaled, and metrics."""
        metrics = {"reward_offset": self.offset[0].clone(), "reward_scale": self.scale[0].clone()}
        return batch | self.scaled(batch["reward"], _lengths(batch), batch["terminated"], _timed_out(batch)), metrics

    def scaled(self, reward: Tensor, length: Tensor, terminated: Tensor, timed_out: Tensor) -> Tensors:
        """The steps' `reward` and `terminated`, as they are learnt from.

        While all known rewards are equal the scale is 0, and any other reward then becomes -FAR or FAR.
        """
        ends, reach = self._ends(length, terminated, timed_out), FAR * self.largest
        centred = reward - self.end_offset * ends - self.offset
        scaled = torch.where(self.scale > 0, centred.clamp(-reach, reach) / self.scale, FAR * centred.sign())
        return {"reward": scaled, "terminated": ends}

    def add_slices(self, batch: Tensors) -> None:
        """Adds the steps of a batch from replay."""
        columns = batch["reward"], batch["mask"], batch["row"], _lengths(batch), batch["terminated"], _timed_out(batch)
        self.add(*(column.flatten() for column in columns))

    def add(
        self, reward: Tensor, counted: Tensor, ids: Tensor, length: Tensor, terminated: Tensor, timed_out: Tensor
    ) -> Tensor:
        """Adds the steps where `counted` is set, and returns their rewards as the statistics took them. All are [N].

        `ids` tell a step that is drawn again from a new one, and are consecutive for the agents of one step. An
        episode is known to last for `length` steps, and ends there if it has `terminated` or `timed_out`.
        """
        counted = counted & reward.isfinite()
        longest = self.longest.maximum(torch.where(counted, length, 0).amax())
        self.extremes[_AT_LIMIT].masked_fill_(longest > self.longest, -torch.inf)
        self.longest.copy_(longest)
        self.earliest_end.copy_(self.earliest_end.minimum(torch.where(counted & terminated, length, torch.inf).amin()))
        early = ~terminated & (length < longest)
        kinds = torch.stack([early & ~timed_out, terminated, ~terminated & ~early, early & timed_out])
        self._rank(reward, counted & kinds, ids // self.agents)
        self._judge_ends()

        low, high, nearest = self._ordinary_range()
        width = torch.where(high > low, high - low, nearest)
        self.was_glitch.copy_(FAR * width < self.width)
        self.width.copy_(width)
        self.moments.restart_if(self.was_glitch)
        ordinary = (reward - self.end_offset * self._ends(length, terminated, timed_out)).clamp(low, high)
        self.moments.add(ordinary, counted)

        mean, variance = self.moments.mean, self.moments.variance
        self.offset.copy_(torch.where(self.ends_early, 0, self._origin(high)))
        largest = torch.maximum((low - self.offset).abs(), (high - self.offset).abs())
        self.largest.copy_(torch.where(largest > 0, largest, nearest))
        root_mean_square = (variance + (mean.float() - self.offset).double().square()).sqrt()
        self.scale.copy_((self.largest / FAR).maximum(root_mean_square))
        return ordinary - self.offset

    @property
    def ends_early(self) -> Tensor:
        return (self.earliest_end < self.longest) | self.ends_when_cut

    def _ends(self, length: Tensor, terminated: Tensor, timed_out: Tensor) -> Tensor:
        return terminated | (self.ends_at_limit & (length == self.longest)) | (self.ends_when_cut & timed_out)

    def _judge_ends(self) -> None:
        """A kind of truncation ends the task if its rewards lie beyond those of other steps by more than their width.

        The `end_offset` closes any gap between the rewards of all last steps and those of the others.
        """
        ranges = _ranges(self.extremes)
        going, ending = ranges[_GOES_ON], ranges[_TERMINATES:_CUT].amax(0)
        beyond = self.extremes[..., -1] > going + going.sum().clamp(min=0)  # [kind, side]
        self.ends_at_limit.copy_(beyond[_AT_LIMIT].any())
        self.ends_when_cut.copy_(beyond[_CUT, 1])
        all_end_alike = ~self.ends_early & (self.ends_at_limit | ranges[_AT_LIMIT, 0].isinf())
        above, below = (-ending - going.flip(0)).nan_to_num(posinf=0).clamp(min=0)
        self.end_offset.copy_(torch.where(all_end_alike, above - below, 0))

    def _origin(self, highest: Tensor) -> Tensor:
        """The offset for episodes that do not end early. `highest` is the end of the ordinary range."""
        mean, spread = self.moments.mean, self.moments.std
        return mean * (1 + (_LARGE_MEAN * spread / mean) ** 4).reciprocal().nan_to_num(0)

    def _rank(self, reward: Tensor, kinds: Tensor, ids: Tensor) -> None:
        """Updates `extremes`, in which each step counts once. `kinds` [kind, N] says which kind each step is of."""
        signed = torch.where(kinds[:, None], torch.stack([-reward, reward]), -torch.inf)  # [kind, side, N]
        values, ids = torch.cat([self.extremes, signed], -1), torch.cat([self.extreme_ids, ids.expand_as(signed)], -1)
        extremes, extreme_ids = [], []
        for _ in range(_RECURRING):
            value, place = values.max(-1, keepdim=True)
            extremes.append(value)
            extreme_ids.append(ids.gather(-1, place))
            values = torch.where(ids == extreme_ids[-1], -torch.inf, values)
        self.extremes.copy_(torch.cat(extremes, -1))
        self.extreme_ids.copy_(torch.cat(extreme_ids, -1))

    def _ordinary_range(self) -> tuple[Tensor, Tensor, Tensor]:
        """Its two ends, and the distance to the nearest other extreme, which is the unit if those ends are equal."""
        extremes = self.extremes.clone()
        extremes[_TERMINATES:_CUT].sub_(torch.stack([-self.end_offset, self.end_offset]))
        ends = _ranges(extremes).amax(0).nan_to_num(0, 0, 0)  # [side]
        low, high = torch.minimum(-ends[0], ends[1]), torch.maximum(-ends[0], ends[1])
        beyond = torch.stack([extremes[:, 0] + low, extremes[:, 1] - high]).abs()
        return low, high, torch.where(beyond > 0, beyond, torch.inf).amin().nan_to_num(posinf=0)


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
        was_final = self.ends_at_limit | self.ends_when_cut
        super().add_slices(batch)
        is_final = self.ends_at_limit | self.ends_when_cut  # whether a truncation ends the task
        later = (batch["later_reward"] - self.offset).clamp(-self.largest, self.largest)
        goes_on = batch["later_truncated"] & ~is_final
        goes_on &= later.isfinite().sum(1) >= batch["step"][:, 0]
        later = torch.where(later.isnan() & goes_on[:, None], later.nanmean(1, keepdim=True), later).nan_to_num(0)
        discounts = self.gamma ** torch.arange(later.shape[1], device=later.device)
        self.largest_return.masked_fill_(self.was_glitch | (is_final & ~was_final), 0)
        self.largest_return.copy_(self.largest_return.maximum((later * discounts).sum(1).abs().amax()))
        self.scale.copy_(self.largest_return.maximum(self.largest) / LARGEST_RETURN)


class GoalScaler(RewardScaler):
    """For relabelled goals. It takes a goal's worth off all values, which changes no policy (Ng et al. 1999).

    That worth is the `prize` where a goal ends the episode, and the highest reward for ever where it does not. Each
    step then costs something, and the goal nothing. Otherwise a step toward the goal would change a value by only
    1 - gamma of its size. That is less than a critic's errors, and all values would drift to the top.
    """

    def __init__(self, gamma: float) -> None:
        super().__init__()
        self.gamma, self.prize = gamma, nn.Buffer(torch.zeros(1))

    def normalize(self, batch: Tensors) -> tuple[Tensors, Tensors]:
        return super().normalize(self._shaped(batch))

    def add_slices(self, batch: Tensors) -> None:
        """The prize is a reward that terminating steps have often paid. Statistics begin anew if it grows much."""
        paid = torch.where(batch["terminated"] & batch["mask"], batch["reward"], 0).flatten()
        prize = paid.topk(min(_RECURRING, len(paid))).values[-1:]
        grown = prize > 2 * self.prize
        self.prize.copy_(torch.where(grown, prize, self.prize))
        self.extremes.masked_fill_(grown, -torch.inf)
        self.moments.restart_if(grown[0])
        super().add_slices(self._shaped(batch))

    def _origin(self, highest: Tensor) -> Tensor:
        return highest

    def _shaped(self, batch: Tensors) -> Tensors:
        return batch | {"reward": batch["reward"] - self.prize * torch.where(batch["terminated"], 1, 1 - self.gamma)}


class Unscaled(nn.Module):
    def normalize(self, batch: Tensors) -> tuple[Tensors, Tensors]:
        return batch, {}


def reward_scaler(enabled: bool, spec: Spec, model: ModelConfig, gamma: float) -> RewardScaler | Unscaled:
    """For an algorithm that learns from replay. The learner keeps a `RewardScaler`'s statistics up to date."""
    if not enabled:
        return Unscaled()
    return GoalScaler(gamma) if spec.hindsight else model.part(RewardScaler)(spec.agents)


def _lengths(batch: Tensors) -> Tensor:
    """How many steps each episode has had after each step of its slice. Padding has 0."""
    return (batch["step"][:, :1] + batch["mask"].cumsum(1)) * batch["mask"]


def _timed_out(batch: Tensors) -> Tensor:
    """A batch without these flags has no other ends than terminations."""
    return batch.get("timed_out", batch["terminated"]) & batch["mask"]


def _ranges(extremes: Tensor) -> Tensor:
    """The ends of each kind's range, [kind, side]: the last of its known extremes, or minus infinity without any."""
    return torch.where(extremes.isfinite(), extremes, torch.inf).amin(-1).nan_to_num(posinf=-torch.inf)

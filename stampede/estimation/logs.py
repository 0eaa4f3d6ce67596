"""Logged episodes in the form that estimates are made from."""

import copy
from collections.abc import Callable

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from stampede.arrays import Arrays
from stampede.datasets.episodes import acted
from stampede.envs.spec import Spec
from stampede.estimation.censoring import horizons, transition_weights
from stampede.networks.actions import ActionFeatures
from stampede.networks.config import ModelConfig
from stampede.networks.normalizer import ObservationNormalizer
from stampede.networks.torso import Torso
from stampede.replay.table import inputs_of_rows
from stampede.tensors import Tensors, to_device

_NEGLIGIBLE = 1e-4  # the horizon ends where the discount has fallen to this
_BLOCK = 2048  # rows that are worked on at once
_MOST_INPUTS = 2000
_FARTHEST = 3  # amounts are clipped to this size, where the logged ones go from -1 to 1


class Logs:
    """Logged rows, and what estimates need to know of them.

    steps       the indices of the rows whose next row is known
    acted       those indices, and those of the last rows of cut episodes
    starts, horizons, returns, learnt
                [episode]: its first row, the steps that its value covers, its return, and whether it was learnt from
    inputs      [row, features]: the standardised observation. If episodes terminate it includes the step's number,
                since an ending and its reward may depend on nothing else.
    offset      the mean reward, which is subtracted from `rewards` and `returns`. It is 0 if episodes can end early.
    reward_size the largest absolute reward that is no outlier
    """

    def __init__(self, rows: Arrays, spec: Spec, gamma: float) -> None:
        self.spec, self.gamma, self.rows = spec, float(gamma), to_device(rows, "cpu")
        step, real, reward = rows["step"], acted(rows), rows["reward"].astype(float)
        episode = np.cumsum(step == 0) - 1
        lengths, terminated = np.bincount(episode, real).astype(int), np.bincount(episode, rows["terminated"]) > 0
        longest = len(step) if gamma >= 1 else int(np.ceil(np.log(_NEGLIGIBLE) / np.log(max(gamma, 1e-9))))
        discounts = (real & (step < longest)) * self.gamma**step
        low, high = ordinary_range(torch.tensor(reward[real]))
        ordinary = reward[real].clip(float(low), float(high))
        self.offset = 0.0 if (lengths[terminated] < lengths.max()).any() else float(ordinary.mean())
        self.reward_size = float(np.abs(ordinary - self.offset).max())
        self.rewards = torch.tensor((reward - self.offset) * real)

        self.episode, self.starts = torch.tensor(episode), torch.tensor(np.flatnonzero(step == 0))
        self.returns = torch.tensor(np.bincount(episode, discounts * (reward - self.offset)))
        self.horizons = torch.tensor(horizons(lengths, terminated).clip(max=longest))
        self.learnt = self.rows["learnt"][self.starts]
        self.steps, self.acted = (torch.tensor(np.flatnonzero(chosen)) for chosen in (~rows["final"], real))
        self.transition_weights = torch.tensor(transition_weights(rows))

        spec = Spec(spec.padded, spec.actions, frames=spec.frames)  # without sets, as actions name rows by place
        model = ModelConfig(hidden=[], vectors=[part.key for part in spec.parts if not part.categorical])
        normalizer, flatten = ObservationNormalizer(spec, True, model), Torso(spec, model)
        normalizer.calibrate(self.rows)
        self.inputs = self.of_each_row(lambda obs: flatten(normalizer(obs), None)[0])
        if terminated.any():
            time = (step - step[real].mean()) / (step[real].std() or 1)
            self.inputs = torch.cat([self.inputs, torch.tensor(time).float()[:, None]], 1)
        self._features, self._flags = ActionFeatures(spec, model), sum(spec.choices)
        self._action_range = ordinary_range(self._features({}, self.rows["action"][self.acted])[:, self._flags :])

    def part(self, chosen: Tensor) -> "Logs":
        """The `chosen` episodes. Rows keep their indices, and `episode` counts the chosen ones."""
        part = copy.copy(self)
        part.starts, part.returns = self.starts[chosen], self.returns[chosen]
        part.horizons, part.learnt = self.horizons[chosen], self.learnt[chosen]
        part.steps, part.acted = (index[chosen[self.episode[index]]] for index in (self.steps, self.acted))
        part.episode = (chosen.cumsum(0) - 1)[self.episode]
        return part

    def encoded(self, action: Tensor) -> Tensor:
        """Stored actions as one-hot choices, and amounts that go from -1 to 1 over the logged ones."""
        features = self._features({}, action)
        return torch.cat([features[..., : self._flags], self._scaled(features[..., self._flags :])], -1)

    def distance(self, action: Tensor, other: Tensor) -> Tensor:
        """The distance of stored actions: the root mean square of `encoded` amounts, plus 1 if a choice differs."""
        if isinstance(self.spec.actions, spaces.Discrete):
            return (action != other).float()
        count = len(self.spec.choices)
        gaps = self._scaled(action[..., count:]) - self._scaled(other[..., count:])
        return gaps.square().mean(-1).sqrt().nan_to_num(0) + (action != other)[..., :count].any(-1)

    def _scaled(self, amounts: Tensor) -> Tensor:
        low, high = self._action_range
        return ((2 * amounts - low - high) / torch.where(high > low, high - low, 2)).clamp(-_FARTHEST, _FARTHEST)

    @property
    def discounted_steps(self) -> float:
        """The mean sum of discounts over an episode's horizon."""
        sums = (self.gamma ** torch.arange(int(self.horizons.max()), dtype=torch.float64)).cumsum(0)
        return float(sums[self.horizons - 1].mean())

    def possible_values(self, rewards: Tensor) -> tuple[float, float]:
        """The least and the most that such rewards could add up to."""
        steps = self.discounted_steps
        fewest = 1 if self.rows["terminated"].any() else steps
        sums = [float(reward) * count for reward in rewards.aminmax() for count in (fewest, steps)]
        return min(sums), max(sums)

    @torch.no_grad()
    def of_each_row(self, function: Callable[[Tensors], Tensor]) -> Tensor:
        indices = blocks(torch.arange(len(self.episode)))
        return torch.cat([function(inputs_of_rows(self.rows, index, self.spec.frames)) for index in indices])


def why_not_estimable(spec: Spec) -> str | None:
    if (size := spec.input_width) > _MOST_INPUTS:
        return f"An estimate takes observations of up to {_MOST_INPUTS:,} numbers, but these have {size:,}."
    if all(part.space.is_bounded() for part in spec.action_tree.parts if isinstance(part.space, spaces.Box)):
        return None
    return f"An estimate takes actions with finite bounds, but these are {spec.actions}."


def why_none_is_judged(rows: Arrays) -> str | None:
    if rows["learnt"].all():
        return "The policy has learnt from every episode of these logs, so they would flatter it."
    if (rows["final"] | rows["learnt"]).all():
        return "An estimate needs steps whose next observation is known, and the episodes to judge by have none."
    return None


def ordinary_range(values: Tensor) -> tuple[Tensor, Tensor]:
    """The third lowest and the third highest value of each column, which leaves out a glitch."""
    ordered, rank = values.sort(0).values, min(2, len(values) // 10)
    return ordered[rank], ordered[-1 - rank]


def blocks(index: Tensor) -> tuple[Tensor, ...]:
    return index.split(_BLOCK)

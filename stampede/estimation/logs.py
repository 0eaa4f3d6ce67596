"""Logged episodes in the form that estimates are made from."""

from collections.abc import Callable

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from stampede.envs.spec import Spec, categories, is_observation, is_policy_input
from stampede.errors import BadInput
from stampede.estimation.censoring import horizons, transition_weights
from stampede.networks.config import ModelConfig
from stampede.networks.normalizer import ObservationNormalizer
from stampede.networks.torso import Torso
from stampede.replay.table import frame_ages
from stampede.tensors import Arrays, Tensors, to_device

_NEGLIGIBLE = 1e-4  # a discount
_BLOCK = 2048  # rows
_MOST_INPUTS = 2000


class Logs:
    """`steps` are the rows that a next one follows, and `acted` adds the last rows of cut episodes.

    `starts`, `horizons` and `returns` are each episode's. `inputs` is each row's observation as one standardised
    vector. Where episodes terminate it also has the step's number, since an ending may depend on nothing else.
    """

    def __init__(self, rows: Arrays, spec: Spec, gamma: float) -> None:
        check_estimable(rows, spec)
        self.spec, self.gamma, self.rows = spec, float(gamma), to_device(rows, "cpu")
        step, acted = rows["step"], ~rows["final"] | rows["truncated"]  # a cut's last reward is known
        episode, first = np.cumsum(step == 0) - 1, np.flatnonzero(step == 0)
        longest = len(step) if gamma >= 1 else int(np.ceil(np.log(_NEGLIGIBLE) / np.log(max(gamma, 1e-9))))
        lengths, real = np.bincount(episode, acted).astype(int), acted[first]
        returns = np.bincount(episode, (acted & (step < longest)) * rows["reward"] * gamma ** step.astype(float))
        terminated = np.bincount(episode, rows["terminated"]) > 0

        self.starts, self.returns = torch.tensor(first[real]), torch.tensor(returns[real])
        self.horizons = torch.tensor(horizons(lengths[real], terminated[real]).clip(max=longest))
        self.steps, self.acted = (torch.tensor(np.flatnonzero(chosen)) for chosen in (~rows["final"], acted))
        self.episode = torch.tensor((np.cumsum(real) - 1)[episode])  # of each row
        self.transition_weights = torch.tensor(transition_weights(rows))

        model = ModelConfig(hidden=[], vectors=[part.key for part in spec.parts if not part.categorical])
        normalizer, flatten = ObservationNormalizer(spec, True, model), Torso(spec, model)
        normalizer.calibrate(self.rows)
        self.inputs = self.of_each_row(lambda obs: flatten(normalizer(obs), None)[0])
        if (self.transition_weights * self.rows["terminated"]).any():
            time = (step - step[acted].mean()) / (step[acted].std() or 1)
            self.inputs = torch.cat([self.inputs, torch.tensor(time).float()[:, None]], 1)

    def distance(self, action: Tensor, other: Tensor) -> Tensor:
        """Between stored actions: 0 or 1 for choices, and the root mean square for amounts, whose range is 2."""
        return (action != other).float() if self.spec.choices else (action - other).square().mean(-1).sqrt()

    def possible_values(self) -> tuple[float, float]:
        """The least and the most that the logged rewards could add up to."""
        rewards = self.rows["reward"][self.acted]
        steps = float((self.gamma ** torch.arange(int(self.horizons.max()))).cumsum(0)[self.horizons - 1].mean())
        fewest = 1 if self.rows["terminated"].any() else steps
        sums = [float(reward) * count for reward in rewards.aminmax() for count in (fewest, steps)]
        return min(sums), max(sums)

    def obs(self, index: Tensor) -> Tensors:
        """As a policy sees them, with their frames stacked."""
        frames = self.spec.frames
        stacked = index[:, None] - frame_ages(self.rows["step"][index], frames) if frames > 1 else index
        wanted = (key for key in self.rows if is_policy_input(key))
        return {key: self.rows[key][stacked if is_observation(key) else index] for key in wanted}

    @torch.no_grad()
    def of_each_row(self, function: Callable[[Tensors], Tensor]) -> Tensor:
        return torch.cat([function(self.obs(index)) for index in blocks(torch.arange(len(self.episode)))])


def check_estimable(rows: Arrays, spec: Spec) -> None:
    sizes = (categories(part.space)[1].sum() if part.categorical else np.prod(part.shape) for part in spec.parts)
    if (size := spec.frames * int(sum(sizes))) > _MOST_INPUTS:
        raise BadInput(f"An estimate takes observations of up to {_MOST_INPUTS:,} numbers, but these have {size:,}.")
    if not isinstance(space := spec.actions, spaces.Discrete) and not (
        isinstance(space, spaces.Box) and space.is_bounded()
    ):
        raise BadInput(f"An estimate takes Discrete actions or a Box with finite bounds, but these are {space}.")
    if rows["final"].all():
        raise BadInput("An estimate needs steps whose next observation is known, and the sampled episodes have none.")


def blocks(index: Tensor) -> tuple[Tensor, ...]:
    return index.split(_BLOCK)

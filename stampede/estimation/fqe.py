"""Fitted Q evaluation (Le et al. 2019) over a fixed horizon.

A network is fitted to the policy's action values by temporal differences. Its last layer is then fitted anew by least
squares, once for each step of the horizon, backwards. That is exact where gradient descent would leave a small bias at
each step, and it tells how much each episode has moved the result (the infinitesimal jackknife; Efron 1982).
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from stampede.capture.graph import Speedups
from stampede.estimation.logs import Logs, blocks
from stampede.networks.critics import action_features, action_size
from stampede.optim import Adam, OptimizerConfig
from stampede.policies.base import Clock

_WIDTH, _BATCH = 128, 256
_FOURIER_FEATURES = 384  # for the detail that the network's features miss (Rahimi and Recht 2007)
_FREQUENCY = 2.5
_OPTIMIZER = OptimizerConfig(lr=3e-3, lr_end=1e-4)
_AUXILIARY_DISCOUNTS = (0.0, 0.6, 0.85, 0.95)  # learnt too, so that the features suit every horizon
_STEPS_FOR_A_FEATURE = 10  # or least squares would learn small logs by heart
_RIDGES = (1e-7, 1e-5, 1e-3, 1e-1)  # the first is taken with which no error grows too much over the horizon
_MOST_GROWTH = 3
_ON_POLICY_WEIGHT, _NEAR = 8, 0.2  # of a step whose action is about that near the policy's, since only those recur


class Values(NamedTuple):
    """[episode] each."""

    first: Tensor  # of its first state
    influence: Tensor  # what its steps have added to the mean of those


class FittedQ(nn.Module):
    def __init__(self, logs: Logs) -> None:
        super().__init__()
        self._logs, observed = logs, logs.inputs.shape[1]
        inputs = observed + action_size(logs.spec)
        self.layers = nn.Sequential(nn.Linear(inputs, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, _WIDTH), nn.ReLU())
        self._discounts = torch.tensor(
            [*(each for each in _AUXILIARY_DISCOUNTS if each < logs.gamma), min(logs.gamma, 0.99)]
        )
        self.head, self.next_state = nn.Linear(_WIDTH, len(self._discounts)), nn.Linear(_WIDTH, observed)
        self._frequencies = (
            torch.randn(inputs, _FOURIER_FEATURES) * torch.rand(_FOURIER_FEATURES) * _FREQUENCY / observed**0.5
        )
        self._phases = 2 * torch.pi * torch.rand(_FOURIER_FEATURES)
        self._size = 1 + min(_WIDTH + _FOURIER_FEATURES, len(logs.steps) // _STEPS_FOR_A_FEATURE)
        self._clock = Clock()
        self._optimizer = Adam(self.parameters(), _OPTIMIZER, self._clock, Speedups("eval"))

    def fit(self, chosen: Tensor, updates: int) -> Iterator[None]:
        """`chosen` is the policy's action in each row. Yields after each update."""
        logs, rows, discount = self._logs, self._logs.rows, self._discounts
        mean, spread = rows["reward"][logs.steps].mean(), rows["reward"][logs.steps].std(correction=0)
        scale = torch.maximum(spread, mean.abs() / 10) + 1e-12
        size = (1 - discount.square()).rsqrt()  # of a sum of independent rewards
        for update in range(updates):
            self._clock.set(0, update / updates)
            index = logs.steps[torch.randint(len(logs.steps), (_BATCH,))]
            terminated = rows["terminated"][index, None]
            with torch.no_grad():
                # Values are learnt as their distance from what the mean reward would give for ever.
                after = self.head(self.layers(self._inputs(index + 1, chosen))) * size
                after = torch.where(terminated, -mean / scale / (1 - discount), after)
                target = ((rows["reward"][index, None] - mean) / scale + discount * after) / size
            features = self.layers(self._inputs(index, rows["action"]))
            state_error = (self.next_state(features) - logs.inputs[index + 1]) * ~terminated
            self._optimizer.step((self.head(features) - target).square().mean() + state_error.square().mean())
            yield

    def values(self, chosen: Tensor) -> Values:
        """Least-squares temporal differences on fixed features.

        Regression gives a matrix `transition` from a step's features to the next one's, and weights for its `reward`.
        The weights for k steps to go are then reward + gamma * transition @ those for k - 1. An episode's influence is
        the gradient of the mean value by the regression's sums, applied to that episode's own terms of them.
        """
        logs, size = self._logs, self._size
        sums = torch.zeros(2, size, 2 * size + 1, dtype=torch.float64)
        for group, _, now, others in self._products(chosen):
            sums[group] += now.T @ others
        gram, following, rewards = sums.requires_grad_().tensor_split([size, -1], 2)
        for strength in _RIDGES:
            ridge = strength * gram.sum(0).diagonal().mean().detach() * torch.eye(size)
            ridge[0, 0] *= _RIDGES[0] / strength  # the constant is spared, or values would shrink towards 0
            transition = torch.linalg.solve(gram[0] + ridge, following[0])
            growth = logs.gamma * torch.linalg.eigvals(transition.detach().nan_to_num()).abs().max()
            if growth ** logs.horizons.max() < _MOST_GROWTH:
                break
        reward = torch.linalg.solve(gram.sum(0) + ridge, rewards.sum(0))

        layers = [torch.zeros_like(reward)]  # for 0, 1, 2 ... steps to go
        for _ in range(int(logs.horizons.max())):
            layers.append(reward + logs.gamma * (transition @ layers[-1]))
        first = (self._features(logs.starts, chosen) * torch.cat(layers, 1).T[logs.horizons]).sum(1)

        (slope,), influence = torch.autograd.grad(first.mean(), sums), torch.zeros_like(first)
        for group, index, now, others in self._products(chosen):
            influence.index_add_(0, logs.episode[index], (now @ slope[group] * others).sum(1))
        return Values(first.detach(), influence)

    def _products(self, chosen: Tensor) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
        """Blocks of rows, their weighted features, and what is summed with those: them, the next, and the reward.

        Group 0 counts for transitions and rewards. The rest of each row's weight is in group 1, for rewards alone.
        """
        logs, rows = self._logs, self._logs.rows
        for group, share in enumerate((logs.transition_weights, 1 - logs.transition_weights)):
            for index in blocks(logs.acted[share[logs.acted] > 0]):
                now = self._features(index, rows["action"])
                after = self._features(index + ~rows["final"][index], chosen) * ~rows["terminated"][index, None]
                nearness = (-(logs.distance(rows["action"][index], chosen[index]) / _NEAR).square() / 2).exp()
                weight = share[index] * (1 + (_ON_POLICY_WEIGHT - 1) * nearness)
                yield group, index, weight[:, None] * now, torch.cat([now, after, rows["reward"][index, None]], 1)

    @torch.no_grad()
    def _features(self, index: Tensor, actions: Tensor) -> Tensor:
        inputs = self._inputs(index, actions)
        fourier = (inputs @ self._frequencies + self._phases).cos()
        return torch.cat([torch.ones(len(index), 1), self.layers(inputs), fourier], 1)[:, : self._size].double()

    def _inputs(self, index: Tensor, actions: Tensor) -> Tensor:
        return torch.cat([self._logs.inputs[index], action_features(self._logs.spec, actions[index])], 1)

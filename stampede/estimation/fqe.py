"""Fitted Q evaluation (Le et al. 2019) over a fixed horizon.

A network is fitted to the policy's action values by temporal differences. Its last layer is then fitted anew by least
squares, once for each step of the horizon, backwards. That is exact where gradient descent would leave a small bias at
each step, and it tells how much each episode has moved the result (the infinitesimal jackknife; Efron 1982).

The network and the least squares must see different episodes. Otherwise the features would hold those episodes' noise,
and the result would seem surer than it is.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from stampede.capture.cpu_graph import record_cpu_graph
from stampede.capture.graph import Captured, Speedups
from stampede.estimation.logs import Logs, blocks, ordinary_range
from stampede.optim import Adam, OptimizerConfig
from stampede.policies.base import Clock
from stampede.tensors import Tensors

_WIDTH, _BATCH = 128, 256
_FOURIER_FEATURES = 384  # they add detail that the network's features miss (Rahimi and Recht 2007)
_FREQUENCY = 2.5
_OPTIMIZER = OptimizerConfig(lr=3e-3, lr_end=1e-4)
_AUXILIARY_DISCOUNTS = (0.0, 0.6, 0.85, 0.95)  # their values are learnt too, so features suit any horizon
_FEWEST_UPDATES, _STEPS_FOR_AN_UPDATE = 300, 5
_STEPS_FOR_A_FEATURE = 20  # with more features, least squares would overfit small logs
_RIDGES = (1e-7, 1e-5, 1e-3, 1e-1)  # the weakest is taken that keeps the growth of errors in bounds
_MOST_GROWTH = 3  # the factor by which an error may grow over the horizon
# A step weighs up to eight times as much if its action is about as near as `_NEAR` to the policy's.
_ON_POLICY_WEIGHT, _NEAR = 8, 0.2


class Values(NamedTuple):
    first: Tensor  # [episode], the value of its first state
    influence: Callable[[], Tensor]  # computes [episode], how much its steps have moved the mean of `first`
    errors: Callable[[], Tensor]  # computes [row], each step's temporal-difference error, and 0 for other logs' rows


class FittedQ(nn.Module):
    def __init__(self, logs: Logs) -> None:
        """The network learns from these `logs`."""
        super().__init__()
        self._logs, observed = logs, logs.inputs.shape[1]
        inputs = observed + logs.spec.action_tree.width
        self.layers = nn.Sequential(nn.Linear(inputs, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, _WIDTH), nn.ReLU())
        longest = min(logs.gamma, 0.99, 1 - 1 / int(logs.horizons.max()))
        self._discounts = torch.tensor([*(each for each in _AUXILIARY_DISCOUNTS if each < longest), longest])
        self.head = nn.Linear(_WIDTH, len(self._discounts) + observed)  # predicts values and the next state
        self._frequencies = (
            torch.randn(inputs, _FOURIER_FEATURES) * torch.rand(_FOURIER_FEATURES) * _FREQUENCY / observed**0.5
        )
        self._phases = 2 * torch.pi * torch.rand(_FOURIER_FEATURES)
        self._axes = torch.eye(_WIDTH)  # `fit` sets these to the last hidden layer's principal axes, largest first
        self._clock = Clock()
        self._optimizer = Adam(self.parameters(), _OPTIMIZER, self._clock, Speedups("eval"))

    def fit(self, chosen: Tensor, most_updates: int) -> Iterator[None]:
        """`chosen` is the policy's action in each row. Yields after each update."""
        logs, rows, discount, count = self._logs, self._logs.rows, self._discounts, len(self._discounts)
        low, high = ordinary_range(logs.rewards[logs.acted])
        reward = logs.rewards.clamp(low, high)
        mean, spread = reward[logs.acted].mean(), reward[logs.acted].std(correction=0)
        scale = float(torch.maximum(spread, mean.abs() / 10)) or 1
        # Values are learnt as their distance from what the mean reward would give for ever.
        reward, at_end = ((reward - mean) / scale).float(), -float(mean) / scale / (1 - discount)
        size = (1 - discount.square()).rsqrt()  # [discount], the spread of a discounted sum of independent rewards

        def update(_: Tensors) -> Tensors:
            index = logs.steps[torch.randint(len(logs.steps), (_BATCH,))]
            terminated = rows["terminated"][index, None]
            with torch.no_grad():
                after = self.head(self.layers(self._inputs(index + 1, chosen)))[:, :count] * size
                target = (reward[index, None] + discount * torch.where(terminated, at_end, after)) / size
            outputs = self.head(self.layers(self._inputs(index, rows["action"])))
            state_error = (outputs[:, count:] - logs.inputs[index + 1]) * ~terminated
            self._optimizer.step((outputs[:, :count] - target).square().mean() + state_error.square().mean())
            return {}

        captured = Captured("fit of values", update, {}, self, Speedups("eval", recorder=record_cpu_graph))
        updates = min(most_updates, max(_FEWEST_UPDATES, len(logs.steps) // _STEPS_FOR_AN_UPDATE))
        for done in range(updates):
            self._clock.set(0, done / updates)
            captured.replay()
            yield
        with torch.no_grad():
            some = logs.steps[torch.randint(len(logs.steps), (8 * _BATCH,))]
            hidden = self.layers(self._inputs(some, rows["action"])).double().nan_to_num(0, 0, 0)
            self._axes = torch.linalg.eigh(hidden.T.cov()).eigenvectors.flip(1).float()

    def values(self, logs: Logs, chosen: Tensor) -> Values:
        """Least-squares temporal differences on fixed features, from other `logs` than the network learnt from.

        Regression gives a matrix `transition` from a step's features to the next one's, and weights for its `reward`.
        The weights for k steps to go are then reward + gamma * transition @ those for k - 1. An episode's influence is
        the gradient of the mean value by the regression's sums, applied to that episode's own terms of them.
        """
        size = min(2 + len(self._discounts) + _WIDTH + _FOURIER_FEATURES, 2 + len(logs.acted) // _STEPS_FOR_A_FEATURE)
        sums = torch.zeros(2, size, 2 * size + 1, dtype=torch.float64)
        for group, _, now, others in self._products(logs, chosen, size):
            sums[group] += now.T @ others
        gram, following, rewards = sums.requires_grad_().tensor_split([size, -1], 2)
        for strength in _RIDGES:
            ridge = strength * gram.sum(0).diagonal().mean().detach() * torch.eye(size)
            ridge[0, 0] *= _RIDGES[0] / strength  # a strong ridge on the constant would shrink values to 0
            transition = torch.linalg.solve(gram[0] + ridge, following[0])
            growth = logs.gamma * torch.linalg.eigvals(transition.detach().nan_to_num()).abs().max()
            if growth ** logs.horizons.max() < _MOST_GROWTH:
                break
        reward = torch.linalg.solve(gram.sum(0) + ridge, rewards.sum(0))

        layers = [torch.zeros_like(reward)]  # for 0, 1, 2 ... steps to go
        for _ in range(int(logs.horizons.max())):
            layers.append(reward + logs.gamma * (transition @ layers[-1]))
        weights = torch.cat(layers, 1).T
        first = (self._features(logs.starts, chosen, chosen)[:, :size] * weights[logs.horizons]).sum(1)

        def influence() -> Tensor:
            (slope,), total = torch.autograd.grad(first.mean(), sums), torch.zeros_like(first)
            for group, index, now, others in self._products(logs, chosen, size):
                total.index_add_(0, logs.episode[index], (now @ slope[group] * others).sum(1))
            return total

        return Values(first.detach(), influence, lambda: self._errors(logs, chosen, weights.detach()))

    def _errors(self, logs: Logs, chosen: Tensor, weights: Tensor) -> Tensor:
        """[row]. `weights` [steps to go, size] turn features into values."""
        rows, size, errors = logs.rows, weights.shape[1], torch.zeros_like(logs.rewards)
        for index in blocks(logs.acted):
            to_go = (logs.horizons[logs.episode[index]] - rows["step"][index]).clamp(min=1)
            now = (self._features(index, rows["action"], chosen)[:, :size] * weights[to_go]).sum(1)
            following = index + ~rows["final"][index]
            after = (self._features(following, chosen, chosen)[:, :size] * weights[to_go - 1]).sum(1)
            errors[index] = logs.rewards[index] + logs.gamma * after * ~rows["terminated"][index] - now
        return errors

    def _products(self, logs: Logs, chosen: Tensor, size: int) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
        """The terms of the regression's sums, for N rows at a time.

        It yields their group, their indices [N], their weighted features [N, size], and [N, 2 * size + 1] with their
        features, the next rows' features and their rewards. In group 0, a row has its `transition_weights`, and counts
        for transitions and rewards. Group 1 has the rest of its weight, and counts only for rewards.
        """
        rows = logs.rows
        for group, share in enumerate((logs.transition_weights, 1 - logs.transition_weights)):
            for index in blocks(logs.acted[share[logs.acted] > 0]):
                now = self._features(index, rows["action"], chosen)[:, :size]
                after = self._features(index + ~rows["final"][index], chosen, chosen)[:, :size]
                weight = share[index] * (1 + (_ON_POLICY_WEIGHT - 1) * now[:, 1])
                others = [now, after * ~rows["terminated"][index, None], logs.rewards[index, None]]
                yield group, index, weight[:, None] * now, torch.cat(others, 1)

    @torch.no_grad()
    def _features(self, index: Tensor, actions: Tensor, chosen: Tensor) -> Tensor:
        """[N, features], with the most useful features first, since small logs use only some.

        The second is the action's nearness to the policy's. It makes the errors on the policy's own steps add up to 0.
        """
        inputs = self._inputs(index, actions)
        hidden, fourier = self.layers(inputs), (inputs @ self._frequencies + self._phases).cos()
        nearness = (-(self._logs.distance(actions[index], chosen[index]) / _NEAR).square() / 2).exp()[:, None]
        values = self.head(hidden)[:, : len(self._discounts)]
        return torch.cat([torch.ones_like(nearness), nearness, values, hidden @ self._axes, fourier], 1).double()

    def _inputs(self, index: Tensor, actions: Tensor) -> Tensor:
        return torch.cat([self._logs.inputs[index], self._logs.encoded(actions[index])], 1)

"""Keeping limits on costs with Lagrange multipliers, which set the price of each cost.

An algorithm learns from rewards less the priced costs (Tessler et al. 2019), and so needs to know nothing of limits.
The price follows the greedy policy's cost, because that policy is the one to be used, and exploring changes costs.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from stampede.arrays import Array
from stampede.envs.steps.costs import COST
from stampede.networks.moments import Moments
from stampede.tensors import Tensors

GREEDY = "greedy"  # in a row: its environment plays the best action, to measure the costs of that
UPDATES_IN_PERIOD = 128  # of off-policy learning; an on-policy period is an iteration

# The gains of a PI controller (Stooke et al. 2020), which here moves the logarithm of each multiplier. An on-policy
# algorithm drifts slowly to its new best policy, and needs much damping. An off-policy one soon arrives there.
_ON_POLICY_GAINS, _OFF_POLICY_GAINS = (1.5, 0.1), (0.45, 0.2)  # proportional, and integral for each period
_MOST_PERIODS = 1.5  # that count toward the integral at one correction, however long episodes are
_CURVATURE = 0.07  # a step's cost is this much dearer far above the usual cost, and this much cheaper far below
_PERIODS_FOR_AVERAGE = 3  # at most so many count toward the integral while the error's average is renewed once
_SWING = 0.1  # a change of the error's sign by more than this lowers the gains, which otherwise recover
_LOWERED, _RAISED, _LOWEST = 0.7, 1.04, 0.05
_LARGEST_INTEGRAL = 9.0
_CORRECTIONS_FOR_UNIT = 12  # after these, a multiplier's unit stays, since its drift would disturb the controller
_KEPT = 0.95  # of the weight of earlier episodes in the costs' variance, at each correction
_NOISE = 0.4  # that may be left in an error
_SMALLEST_SCALE = 0.02  # of errors, as a share of the costs' spread; it matters for a limit near 0
_MARGIN, _LARGEST_MARGIN = 0.015, 0.15  # by which the aim lies below the limit, as a share of the limit


def greedy_envs(count: int) -> Tensor:
    """Which of a run's environments do not explore: every fourth, or every second if there are few."""
    return torch.arange(count) % (4 if count > 4 else 2) == 0


class Multipliers(nn.Module):
    """`values` has one for each of the `limits`, in the order of their keys.

    Each is measured in the spread of returns over the spread of its cost, so the units of neither matter.
    """

    def __init__(self, limits: Mapping[str, float], on_policy: bool) -> None:
        super().__init__()
        self.keys = list(limits)
        self.limits = nn.Buffer(torch.tensor([*limits.values()], dtype=torch.float64), persistent=False)
        self.values = nn.Buffer(torch.zeros(len(limits)))
        self.spreads = Moments((1 + len(limits),))  # of all episodes' returns and costs
        self.unit, self.unit_age = self._zeros(), self._zeros()
        self.squares, self.degrees = self._zeros(), self._zeros()  # their ratio is the greedy costs' recent variance
        self.excess = self._zeros()  # of the greedy costs over the aim, smoothed
        self.error, self.integral = self._zeros(), self._zeros()
        self.gain = nn.Buffer(torch.ones_like(self.limits))
        self._proportional, self._integral = _ON_POLICY_GAINS if on_policy else _OFF_POLICY_GAINS
        self._waiting: list[Array] = []
        self._periods = 0.0  # since the last correction

    def priced(self, rows: Tensors) -> Tensors:
        """`rows` with the price of their costs taken off their rewards.

        The price is slightly convex. Where pay and cost are proportional, a flat price would make the best policy jump
        from doing nothing to doing everything, and no multiplier would hold it at the limit.
        """
        spread, usual = torch.std_mean(rows[COST].flatten(0, -2), 0, correction=0)

        def price(costs: Tensor) -> Tensor:
            return ((costs + _CURVATURE * ((costs - usual).hypot(spread) - usual.hypot(spread))) * self.values).sum(-1)

        ages = [age for age in ("", "later_") if age + COST in rows]
        return rows | {f"{age}reward": rows[f"{age}reward"] - price(rows[age + COST]) for age in ages}

    def add(self, *episodes: Array) -> None:
        """Takes ended episodes, [n, 2 + limits]: whether each was greedy, its return, and its costs."""
        self._waiting += episodes

    def correct(self, periods: float) -> None:
        """Comes before so many `periods` of learning. It waits for a whole one, and for two greedy episodes."""
        self._periods += periods
        if self._periods < 1 or not self._waiting:
            return
        self._waiting = [ended := np.concatenate(self._waiting)]
        if ended[:, 0].sum() < 2:
            return
        # Sorted, so that rounding does not depend on which actor was first.
        episodes = torch.from_numpy(ended[np.lexsort(ended.T)]).to(self.limits.device)
        self.spreads.add(episodes[:, 1:], torch.ones_like(episodes[:, 0], dtype=torch.bool))
        spread = self.spreads.std[1:].hypot(self.spreads.mean[1:] - self.limits)
        logarithm = self._control(*self._measure(episodes[episodes[:, 0] > 0, 2:], spread))
        self.values.copy_(self._unit(spread) * logarithm.exp())
        self._waiting, self._periods = [], 0

    def metrics(self) -> dict[str, float]:
        return {f"multiplier/{key}": value for key, value in zip(self.keys, self.values.tolist(), strict=True)}

    def _measure(self, costs: Tensor, spread: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From greedy `costs` [n, limits]: the relative error, its noise, and the weight of these costs in it."""
        limits, count, mean = self.limits, len(costs), costs.mean(0)
        # Episodes of the same time are compared with each other, so that a change of the policy is not taken for noise.
        self.degrees.mul_(_KEPT).add_(count - 1)
        deviation = (self.squares.mul_(_KEPT).add_((costs - mean).square().sum(0)) / self.degrees).sqrt()
        size = limits.abs().minimum(5 * spread)  # the limit, unless most of it is a constant in the costs
        scale = size.maximum(_SMALLEST_SCALE * spread).clamp(min=1e-100)

        # The noisier the costs, the lower the aim, so that most evaluations find the limit kept.
        aim = limits - (_MARGIN * size + deviation / 15).minimum(_LARGEST_MARGIN * size)
        # Noisy costs, such as rare ones, are averaged over more episodes.
        weight = count / (count + (deviation / (_NOISE * (scale + self.excess.abs()))).square())
        self.excess.lerp_(torch.where(mean.isclose(limits, atol=0), 0, mean - aim), weight)
        # Half the limit is as far off as twice the limit. A costly start would otherwise leave the price high for long.
        error = (self.excess / (scale + self.excess / 2).maximum(scale / 2)).clamp(min=-2)
        return error, weight * deviation / scale / count**0.5, weight

    def _control(self, error: Tensor, noise: Tensor, weight: Tensor) -> Tensor:
        """The multipliers' logarithms. The integral moves no faster than the error's average can follow."""
        swings = (error * self.error < 0) & ((error - self.error).abs() > _SWING + 2 * noise)
        self.gain.mul_(torch.where(swings, _LOWERED, _RAISED)).clamp_(_LOWEST, 1)
        self.error.copy_(error)
        periods = (_PERIODS_FOR_AVERAGE * weight).clamp(max=min(self._periods, _MOST_PERIODS))
        self.integral.add_(self.gain * self._integral * periods * error)
        self.integral.clamp_(-_LARGEST_INTEGRAL, _LARGEST_INTEGRAL)
        return self.integral + self.gain * self._proportional * error

    def _unit(self, spread: Tensor) -> Tensor:
        rewarded = self.spreads.varied[0]
        unit = torch.where(spread > 0, torch.where(rewarded, self.spreads.std[0], 1) / spread, 0)
        self.unit_age.add_(rewarded & (spread > 0))
        return self.unit.copy_(torch.where(self.unit_age <= _CORRECTIONS_FOR_UNIT, unit, self.unit))

    def _zeros(self) -> Tensor:
        return nn.Buffer(torch.zeros_like(self.limits))

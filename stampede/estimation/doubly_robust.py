"""The doubly robust correction of fitted values (Jiang and Li 2016).

An episode that has taken the policy's actions so far stands for all that could have, so it weighs one over the
probability of those actions. The weighted sum of the fit's temporal-difference errors is then what the fit misses.
Few long episodes follow the policy throughout. A step is then weighed by its latest few decisions alone, which is right
to the extent that a state forgets the earlier ones (Hu and Wager 2021).
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from stampede.estimation.logs import Logs

_FEWEST = 20  # effective samples; with fewer, their spread says little about their error
_LEAST_SHARE = 0.1  # of the steps that must stay effective, for weights to span more decisions
_DEVIATIONS = 3  # the mean weight may fall short of 1 by so many standard errors


@dataclass(frozen=True)
class DoublyRobust:
    fitted_value: float
    """The value before the correction."""
    span: int
    """How many decisions a step's weight spans. If that is less than the horizon, the value also rests on the fit."""


class Correction(NamedTuple):
    terms: Tensor  # [episode]; their mean is what the fit misses
    span: int
    is_unbiased: bool  # the corrected value holds however wrong the fit is


def correction(logs: Logs, chosen: Tensor, errors: Tensor) -> Correction | None:
    """`chosen` is the policy's action in each row, and `errors` [row] are those of its fitted values.

    There is none if too few of the logged actions are the policy's.
    """
    rows, horizon = logs.rows, int(logs.horizons.max())
    index = logs.acted[rows["step"][logs.acted] < horizon]
    step, surprise = rows["step"][index], -rows["log_probability"][index]
    strays = logs.distance(rows["action"][index], chosen[index]) > 0

    def weights(span: int) -> Tensor:
        return _latest(surprise, step, span).exp().where(_latest(strays, step, span) == 0, 0)

    impossible = (strays & (surprise == 0)).any()  # where the logged action was certain, no other could be taken
    if (impossible and not surprise.any()) or not _are_enough(weights(1)):
        return None
    span, last = 1, step.roll(-1) == 0
    if _are_enough(weights(horizon)[last]):
        span = horizon
    while 2 * span < horizon and _effective(weights(2 * span)) >= max(_FEWEST, _LEAST_SHARE * len(index)):
        span *= 2
    terms = logs.gamma ** step.double() * weights(span) * errors[index]
    # The steps in which both policies agree can make the weights look enough, but say nothing about the others.
    differs = logs.distance(rows["served_action"][index], chosen[index]) > 0
    explored = not impossible and (not differs.any() or _are_enough(weights(1)[differs]))
    by_episode = torch.zeros_like(logs.returns).index_add(0, logs.episode[index], terms)
    return Correction(by_episode, span, explored and span == horizon)


def _latest(values: Tensor, step: Tensor, span: int) -> Tensor:
    """For each step, the sum of its episode's latest `span` values."""
    sums = torch.cat([torch.zeros(1), values.double().cumsum(0)])
    return sums[1:] - sums[torch.arange(len(step)) - step.clamp(max=span - 1)]


def _effective(weights: Tensor) -> float:
    """Kish's effective number of samples."""
    return float(weights.sum().square() / weights.square().sum())


def _are_enough(weights: Tensor) -> bool:
    """The mean weight is the chance that the logged behaviour could take the policy's actions, so it must be 1."""
    error = weights.std(correction=0) / len(weights) ** 0.5
    return _effective(weights) >= _FEWEST and bool(weights.mean() + _DEVIATIONS * error >= 1)

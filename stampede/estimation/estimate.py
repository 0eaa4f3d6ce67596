"""From several fits to a value, an interval and a verdict."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from stampede.datasets.episodes import FEWEST_EPISODES
from stampede.estimation.coverage import uncovered_share
from stampede.estimation.fqe import FittedQ, Values
from stampede.estimation.logs import Logs

FITS, UPDATES = 5, 10_000
SOME_UNCOVERED, MOST_UNCOVERED = 0.1, 0.3
_LARGE_MISS = 0.1
_DEVIATIONS = 2.5  # to each side; more than 2, since a few fits tell their own spread only roughly


@dataclass(frozen=True)
class Estimate:
    """Values are discounted sums of rewards from the logged episodes' first states, over those episodes' horizons."""

    policy_value: float
    policy_value_low: float
    policy_value_high: float
    data_value: float
    """What the logged episodes earned."""
    verdict: str
    """`better`, `worse` or `cannot tell`."""
    uncovered: float
    """The share of logged states in which the logs hardly have the policy's action."""
    episodes: int
    horizon: int
    """The most steps that any episode's value covers."""
    gamma: float
    warnings: list[str]
    # Of a stored policy, as for a `Score`.
    policy: str | None = field(default=None, compare=False)
    env_steps: int | None = field(default=None, compare=False)
    updates: int | None = field(default=None, compare=False)


def estimate_value(
    logs: Logs, chosen: Tensor, fits: Sequence[FittedQ], updates: int = UPDATES
) -> Generator[None, None, Estimate]:
    """`chosen` is the policy's action in each row. Yields after each update, so that a caller can keep time."""
    values: list[Values] = []
    for fit in fits:
        yield from fit.fit(chosen, updates)
        values.append(fit.values(chosen))
    first, influence = (torch.stack(column).nan_to_num(1e30, 1e30, -1e30) for column in zip(*values, strict=True))
    least, most = logs.possible_values()
    means, episodes = first.mean(1).clamp(least, most), len(logs.starts)
    value, data_value = float(means.quantile(0.5)), float(logs.returns.mean())

    # The doubt has three sources: which steps happened to be logged, how a fit generalises from them, and by how much
    # the method misses the one value that is known.
    miss = abs(float(fits[0].values(logs.rows["action"]).first.mean().nan_to_num(1e30)) - data_value)
    between_fits = means.var() if len(fits) > 1 else 0
    gain = first - logs.returns  # in which the luck of an episode's first state cancels
    of_value, of_gain = (
        miss + _DEVIATIONS * float((moved.square().sum(1).quantile(0.5) + between_fits).sqrt())
        for moved in (influence, influence + (gain - gain.mean(1, keepdim=True)) / episodes)
    )
    uncovered = uncovered_share(logs, chosen)
    clear = abs(value - data_value) > max(of_value, of_gain, 1e-4 * (abs(least) + abs(most)))
    believed = episodes >= FEWEST_EPISODES and uncovered <= MOST_UNCOVERED
    verdict = ("better" if value > data_value else "worse") if clear and believed else "cannot tell"
    low, high, horizon = max(least, value - of_value), min(most, value + of_value), int(logs.horizons.max())
    warnings = _warnings(episodes, uncovered)
    if high - low > 0.9 * (most - least) > 0:
        warnings.append("The logs are too few or too narrow for the fit to settle, so the value is only a guess.")
    elif miss > _LARGE_MISS * abs(data_value) and miss > of_value / 2:
        warnings.append(
            f"The same method misses the logged behaviour's own value by {miss:,.3g}, so the interval is wide. "
            "The observations may lack something that matters."
        )
    return Estimate(value, low, high, data_value, verdict, uncovered, episodes, horizon, logs.gamma, warnings)


def _warnings(episodes: int, uncovered: float) -> list[str]:
    warnings = []
    if episodes < FEWEST_EPISODES:
        warnings.append(f"A verdict needs {FEWEST_EPISODES} episodes, and the logs have {episodes}.")
    if uncovered > SOME_UNCOVERED:
        warnings.append(
            f"In {uncovered:.0%} of the logged states, the policy takes an action that the logs hardly cover there. "
            "What such an action leads to is a guess, so the value may lie far outside its interval."
        )
    return warnings

"""From several fits to a value, an interval and a verdict, on episodes that the policy has not learnt from."""

import math
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from stampede.estimation.coverage import uncovered_states
from stampede.estimation.doubly_robust import DoublyRobust, correction
from stampede.estimation.fqe import FittedQ, Values
from stampede.estimation.logs import Logs

FITS, UPDATES = 3, 3000
FEWEST_EPISODES, MOST_UNCOVERED = 5, 0.3  # the limits within which there can be a verdict
_LARGE_MISS = 0.1  # of the mean return; missing the logged behaviour's value by more is warned of
_ROUNDING = 1e-3  # of the largest reward; a smaller gain for each step is no gain
_DEVIATIONS = 2.5  # the interval's half-width; over 2, since the errors themselves are only roughly known


@dataclass(frozen=True)
class Estimate:
    """What a policy is worth, by the logged episodes that it has not learnt from. Values are discounted returns."""

    policy_value: float
    """What the policy would have earned in those episodes."""
    policy_value_low: float
    """The interval's lower end, which assumes the worst logged outcome in the uncovered states."""
    policy_value_high: float
    """Its upper end, which assumes the best logged outcome in those states."""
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
    assumption: str = "nothing unlogged drove the decisions"
    in_sample: bool = False
    """The logs have no episode that is known to be new to the policy, so the figures may flatter it."""
    doubly_robust: DoublyRobust | None = None
    """Is there if the logs have their actions' probabilities, and the value has been corrected by them."""
    served_value: float | None = None
    """For a decision log with exploration: the estimated value of the served policy's best actions."""
    # Which stored policy was judged, as in a `Score`.
    policy: str | None = field(default=None, compare=False)
    env_steps: int | None = field(default=None, compare=False)
    updates: int | None = field(default=None, compare=False)


class CrossFit:
    """Values the episodes that the policy has not learnt from, each with a network that has not seen it either.

    One network learns from the policy's own training episodes. If the logs have few of those, there are two networks,
    and each also learns from one half of the others.
    """

    def __init__(self, logs: Logs) -> None:
        judged = ~logs.learnt
        half = torch.zeros_like(judged).masked_scatter(judged, torch.randperm(int(judged.sum())) % 2 == 0)
        enough = 2 * len(logs.part(logs.learnt).steps) >= len(logs.part(judged).steps)
        folds = [judged] if enough or judged.sum() == 1 else [half, judged & ~half]
        self._folds: list[tuple[FittedQ, Logs, Tensor]] = []
        for fold in folds:
            others = logs.part(~fold)
            self._folds.append((FittedQ(others if len(others.steps) else logs), logs.part(fold), fold[judged]))

    def fit(self, chosen: Tensor, updates: int) -> Iterator[None]:
        for network, _, _ in self._folds:
            yield from network.fit(chosen, updates)

    def values(self, chosen: Tensor) -> Values:
        found = [network.values(logs, chosen) for network, logs, _ in self._folds]

        def influence() -> Tensor:
            total = sum(len(each.first) for each in found)
            return self._joined([each.influence() * len(each.first) / total for each in found])

        def errors() -> Tensor:
            return torch.stack([each.errors() for each in found]).sum(0).nan_to_num(1e30, 1e30, -1e30)

        return Values(self._joined([each.first for each in found]), influence, errors)

    def _joined(self, parts: list[Tensor]) -> Tensor:
        joined = torch.zeros(sum(map(len, parts)), dtype=torch.float64)
        for part, (_, _, places) in zip(parts, self._folds, strict=True):
            joined[places] = part
        return joined.nan_to_num(1e30, 1e30, -1e30)


def estimate_value(
    logs: Logs, chosen: Tensor, fits: Sequence[CrossFit], updates: int = UPDATES
) -> Generator[None, None, Estimate]:
    """`chosen` is the policy's action in each row. Yields after each update, so that a caller can keep time."""
    values: list[Values] = []
    for fit in fits:
        yield from fit.fit(chosen, updates)
        values.append(fit.values(chosen))
    judged = logs.part(~logs.learnt)
    least, most = judged.possible_values(logs.rewards[logs.acted])
    means = torch.stack([each.first.mean() for each in values]).clamp(least, most)
    median, episodes = int(means.median(0).indices), len(judged.starts)
    first, influence = values[median].first, values[median].influence()
    value, data_value = float(means[median]), float(judged.returns.mean())

    # The uncertainty has three sources: which steps happened to be logged (`influence`), how the fits differ, and by
    # how much the method misses the value of the logged behaviour, which is known.
    miss = abs(float(fits[median].values(logs.rows["action"]).first.mean()) - data_value)
    between_fits = means.var() if len(fits) > 1 else 0
    deviations = _DEVIATIONS * (1 + 3 / max(1, episodes - 1))  # about as Student's t grows for few episodes
    gain = first - judged.returns  # [episode]; the luck of an episode's first state cancels in it
    value_error, gain_error = (
        miss + deviations * float((moved.square().sum() + between_fits).sqrt())
        for moved in (influence, influence + (gain - gain.mean()) / episodes)
    )
    if episodes == 1:
        value_error = gain_error = most - least

    asked, uncovered = uncovered_states(logs, judged, chosen)
    loss, win = _at_stake(logs, judged, first, judged.episode[asked], uncovered)
    share, horizon, fitted_value = float(uncovered.double().mean()), int(judged.horizons.max()), value

    has_probabilities = "log_probability" in logs.rows and not logs.spec.action_tree.amounts and episodes > 1
    corrected = correction(judged, chosen, values[median].errors()) if has_probabilities else None
    unbiased = corrected is not None and corrected.is_unbiased
    if unbiased:  # the figure then rests neither on the fit nor on similar states
        value_error = gain_error = loss = win = 0
    if corrected:
        value = float((first + corrected.terms).mean().clamp(least, most))
        value_error, gain_error = (
            math.hypot(fit_error, deviations * float(each.std()) / episodes**0.5)
            for fit_error, each in ((value_error, first + corrected.terms), (gain_error, gain + corrected.terms))
        )

    margin = max(value_error, gain_error, _ROUNDING * logs.reward_size * judged.discounted_steps)
    verdict = "better" if value - loss - margin > data_value else "cannot tell"
    verdict = "worse" if value + win + margin < data_value else verdict
    if warnings := _against_a_verdict(episodes, 0 if unbiased else share):
        verdict = "cannot tell"
    low, high = max(least, value - loss - value_error), min(most, value + win + value_error)
    if has_probabilities and not corrected:
        warnings.append(
            "The value is not doubly robust, since the served policy could seldom take this policy's actions. "
            "Serve with --explore, and log more episodes."
        )
    if 2 * value_error > 0.9 * (most - least) > 0:
        warnings.append("The logs are too few or too narrow for the fit to settle, so the value is only a guess.")
    elif not unbiased and miss > _LARGE_MISS * float(judged.returns.abs().mean()) and miss > value_error / 2:
        warnings.append(
            f"The same method misses the logged behaviour's own value by {miss:,.3g}, so the interval is wide. "
            "The observations may lack something that matters."
        )
    offset = logs.offset * judged.discounted_steps
    value, low, high, data_value = (x + offset for x in (value, low, high, data_value))
    robust = DoublyRobust(fitted_value + offset, corrected.span) if corrected else None
    return Estimate(
        value, low, high, data_value, verdict, share, episodes, horizon, logs.gamma, warnings, doubly_robust=robust
    )


def against_served(
    found: Estimate, logs: Logs, fits: Sequence[CrossFit], updates: int
) -> Generator[None, None, Estimate]:
    """Exploration lowers what a log has earned, so even a policy that is worse than the served one may beat that."""
    served = logs.rows.get("served_action", logs.rows["action"])
    if torch.equal(served, logs.rows["action"]):
        return found
    other = yield from estimate_value(logs, served, fits, updates)

    def exceeds(one: Estimate, two: Estimate) -> bool:
        doubt = math.hypot(one.policy_value - one.policy_value_low, two.policy_value_high - two.policy_value)
        return one.policy_value - two.policy_value > doubt + _ROUNDING * logs.reward_size * logs.discounted_steps

    verdict = "better" if found.verdict == "better" and exceeds(found, other) else "cannot tell"
    verdict = "worse" if found.verdict != "cannot tell" and exceeds(other, found) else verdict
    return replace(found, served_value=other.policy_value, verdict=verdict)


def _at_stake(logs: Logs, judged: Logs, first: Tensor, episode: Tensor, uncovered: Tensor) -> tuple[float, float]:
    """How much the value would fall with the worst logged outcome in uncovered states, and rise with the best.

    `first` [episode] has the judged episodes' values. `episode` and `uncovered` [N] describe a sample of their steps.
    Each uncovered decision moves its episode's value toward the worst or the best logged return, by the share that one
    reward has in a return.
    """
    sizes = (logs.rewards[logs.acted] - logs.rewards[logs.acted].median()).abs()
    effective = (sizes.sum().square() / sizes.square().sum()).nan_to_num()  # Kish's effective number of rewards
    share = len(judged.acted) / len(judged.starts) / max(1, float(effective) / len(logs.starts))
    rooms = (first - logs.returns.min()).clamp(min=0), (logs.returns.max() - first).clamp(min=0)
    loss, win = (float(min(share * (room[episode] * uncovered).mean(), room.mean())) for room in rooms)
    return loss, win


def _against_a_verdict(episodes: int, uncovered: float) -> list[str]:
    warnings = []
    if episodes < FEWEST_EPISODES:
        warnings.append(
            f"A verdict needs {FEWEST_EPISODES} episodes that the policy has not learnt from, not {episodes}."
        )
    if uncovered > MOST_UNCOVERED:
        warnings.append(
            f"A verdict needs logs that cover the policy's action in {1 - MOST_UNCOVERED:.0%} of their states."
        )
    return warnings

"""Summaries, scores and estimates as text. Each names its policy, the policy's age and the number of episodes."""

import math
import shlex
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stampede.actors.score import Score
    from stampede.estimation.estimate import Estimate
    from stampede.service.files.folder import Summary
    from stampede.service.objective import Result

_MOST_DECIMALS = 6


def figure(value: float, difference: float = 0) -> str:
    """`value` with at least three digits, and with enough decimals to show two digits of `difference`."""
    if value and not 1e-3 <= abs(value) < 1e15:
        return f"{value:.3g}"
    decimals = (digits - 1 - math.floor(math.log10(abs(x))) for x, digits in ((value, 3), (difference, 2)) if x)
    return f"{value:,.{min(max([0, *decimals]), _MOST_DECIMALS)}f}"


def table(rows: Iterable[Sequence[str]]) -> str:
    """Aligned columns that are never cut or wrapped, so that settings can be copied from them."""
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def describe_summary(summary: "Summary") -> Iterator[str]:
    steps = f"{summary.env_steps:,} steps, " if summary.env_steps else ""
    yield (
        f"{summary.status.capitalize()} ({summary.reason}) after {steps}"
        f"{summary.updates:,} updates and {summary.seconds:,.0f} s."
    )
    latest, best = summary.latest, summary.best
    if latest:
        name = "Latest policy" if latest.updates == summary.updates else "Last evaluated policy"
        yield f"{name}{_describe_result(latest, summary.objective)}"
    if best and best.excess:
        yield (
            f"No evaluated policy has kept its limits, so none is exported by default. The nearest"
            f"{_describe_result(best, summary.objective)} Train for longer, or resume with a higher limit."
        )
    elif best and best == latest:
        yield "It is also the best policy."
    elif best:
        yield f"Best policy{_describe_result(best, summary.objective)}"
    if best and summary.evaluations > 1 and not best.excess:
        yield (
            f"The best was picked from {summary.evaluations:,} evaluations, so luck flatters its score. "
            f"For a fair one: stampede eval {shlex.quote(summary.run_dir)}"
        )
    if summary.dataset_return is not None and not latest:
        yield f"To see what the policy is worth by the logs: stampede estimate {shlex.quote(summary.run_dir)}"
    if summary.interrupted and summary.updates:
        yield f"To go on: stampede resume {shlex.quote(summary.run_dir)}"
    yield f"Folder: {summary.run_dir}"


def describe_score(score: "Score") -> Iterator[str]:
    cut = (
        f", {score.cut_episodes} of them cut at eval.max_steps or eval.max_idle_steps, or by a failure"
        if score.cut_episodes
        else ""
    )
    yield f"The {score.policy} policy{_age(score.env_steps, score.updates)}, over {_episodes(score.episodes)}{cut}:"
    spread = ""
    if score.episodes > 1:
        error = score.return_std / math.sqrt(score.episodes - 1)
        spread = (
            f" with a standard error of {figure(error)}. Single episodes have a standard deviation of "
            f"{figure(score.return_std)}, and range from {figure(min(score.returns))} to {figure(max(score.returns))}"
        )
    if score.against:
        opponent = "random play" if score.against == "random" else score.against
        yield (
            f"Against {opponent}, in each seat in turn, it wins {score.win_rate:.1%}, draws {score.draw_rate:.1%} and "
            f"loses {score.loss_rate:.1%}."
        )
    yield f"Return {figure(score.return_mean)}{spread}."
    yield from (f"  agent {name}: {figure(mean)}" for name, mean in score.agent_returns.items())
    yield from (f"  cost/{key}: {figure(mean)} in an episode" for key, mean in score.costs.items())
    for name, values in score.info_values.items():
        spread = f", from {figure(min(values))} to {figure(max(values))}" * (min(values) < max(values))
        among = f", in the {_episodes(len(values))} with a finite value" * (len(values) < score.episodes)
        yield f"  info/{name}: {figure(sum(values) / len(values))}{spread}{among}"
    if score.env_kwargs:
        yield f"The conditions were {' '.join(f'env.kwargs.{key}={value}' for key, value in score.env_kwargs.items())}"


def describe_estimate(estimate: "Estimate") -> Iterator[str]:
    steps = f"up to {estimate.horizon:,} steps" if estimate.horizon > 1 else "one step"
    seen = "may have learnt from (in-sample)" if estimate.in_sample else "has not learnt from"
    yield (
        f"The {estimate.policy} policy{_age(estimate.env_steps, estimate.updates)}, from the first states of "
        f"{_episodes(estimate.episodes)} that it {seen}, over {steps} with the "
        f"discount {estimate.gamma:g}:"
    )
    values = estimate.policy_value, estimate.policy_value_low, estimate.policy_value_high, estimate.data_value
    value, low, high, logged = (figure(each, max(values) - min(values)) for each in values)
    yield f"Estimated value: {value}, likely between {low} and {high}."
    if robust := estimate.doubly_robust:
        span = "whole episodes" if robust.span == estimate.horizon else f"{robust.span:,} of an episode's decisions"
        fitted = figure(robust.fitted_value, max(values) - min(values))
        yield f"It is doubly robust, with weights that span {span}. The fit alone gives {fitted}."
    yield f"Value of the logged behaviour: {logged}."
    if estimate.served_value is not None:
        served = figure(estimate.served_value, max(values) - min(values))
        yield f"Estimated value of the served policy without its exploration: {served}."
    yield f"Uncovered states, where the logs hardly have the policy's action: {estimate.uncovered:.1%}."
    yield f"Verdict: {estimate.verdict}. This assumes that {estimate.assumption}."
    yield from (f"Warning: {warning}" for warning in estimate.warnings)


def _describe_result(result: "Result", objective: str) -> str:
    own = "" if objective == "return" else f"{objective} {figure(result.objective)} and "
    over = f" over {_episodes(result.episodes)}" if result.episodes else ""
    costs = "".join(
        f", {key} {figure(cost)} ({'above' if key in result.excess else 'within'} its limit)"
        for key, cost in result.costs.items()
    )
    if result.excess and not costs:
        costs = ", all of them cut short, so its costs are unknown"
    return f"{_age(result.env_steps, result.updates)}: {own}return {figure(result.return_mean)}{over}{costs}."


def _age(env_steps: int | None, updates: int | None) -> str:
    """How long a policy has trained: in steps, or in updates if its run has taken no steps."""
    return f" (update {updates:,})" if updates and not env_steps else f" (step {env_steps or 0:,})"


def _episodes(count: int) -> str:
    return f"{count:,} episode{'s' * (count != 1)}"

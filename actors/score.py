"""The result of an evaluation."""

from dataclasses import dataclass, field
from typing import Any

OF_MATCHES = ("rating", "win_rate")
"""The objectives that are measured against opponents."""


@dataclass(frozen=True)
class Score:
    """The result of an evaluation."""

    return_mean: float
    return_std: float
    length_mean: float
    episodes: int
    cut_episodes: int
    """How many did not end by `eval.max_steps` or `eval.max_idle_steps`, or ended because their environment failed."""
    agent_returns: dict[str, float]
    """Each agent's part of a team's return."""
    info: dict[str, float] = field(default_factory=dict)
    """Means of the numbers and flags in the episodes' last infos. It lacks a key that a cut episode lacks, and a flag
    that any episode lacks.
    """
    returns: list[float] = field(default_factory=list)
    """Each episode's return, in an order that only the seed decides."""
    info_values: dict[str, list[float]] = field(default_factory=dict)
    """The episodes' values behind `info`. An episode is left out if it lacks the key, or its value is not finite."""
    env_kwargs: dict[str, Any] = field(default_factory=dict, compare=False)
    """The conditions under which it was played."""
    policy: str | None = field(default=None, compare=False)
    """Whether it is the run's `best` or `latest` policy. `env_steps` and `updates` say how long that had trained."""
    env_steps: int | None = field(default=None, compare=False)
    updates: int | None = field(default=None, compare=False)
    against: str | None = field(default=None, compare=False)
    """In a match, `random` or the opponent's run. The returns are then those of the policy's own seat."""
    win_rate: float | None = None
    draw_rate: float | None = None
    loss_rate: float | None = None
    rating: float | None = None
    """During training, in Elo points above random play. It is measured against that and against earlier policies."""
    rating_error: float | None = None
    earlier_win_rates: dict[int, float] = field(default_factory=dict)
    """Against each of those policies, under the steps that it had trained for."""
    costs: dict[str, float] = field(default_factory=dict)
    """For each key of `constraints`, the mean over the episodes of their sums. Empty if all episodes were cut."""

    def value_of(self, objective: str) -> float | None:
        """The objective's mean, or None if an episode lacked it. A mean of the others could hide most failures."""
        if objective == "return":
            return self.return_mean
        if objective in OF_MATCHES:
            return getattr(self, objective)
        key = objective.removeprefix("info/")
        return self.info.get(key) if len(self.info_values.get(key, ())) == self.episodes else None

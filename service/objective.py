"""What makes one policy better than another, and the record of a policy's evaluation."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from stampede.actors.config import EvalConfig
from stampede.actors.score import OF_MATCHES, Score
from stampede.envs.steps.costs import excess_over
from stampede.envs.steps.info import MOST_KEYS
from stampede.errors import BadInput, nearest
from stampede.policies.weights import Weights
from stampede.redaction import redacted


@dataclass(frozen=True)
class Result:
    """An evaluation during training, of the policy after `env_steps` and `updates`."""

    objective: float
    return_mean: float
    return_std: float | None = None  # a policy file of format 1 has only the mean
    episodes: int | None = None
    env_steps: int | None = None
    updates: int | None = None
    bar: float | None = None
    """The rating from which a later policy is better. Ratings are noisy, so the later of two near ones is trusted."""
    costs: dict[str, float] = field(default_factory=dict)
    """For each key of `constraints`, the mean over the episodes of their sums."""
    excess: dict[str, float] = field(default_factory=dict)
    """For each limit that the policy breaks, by what share of the limit."""


class Objective:
    """What picks the best policy. Results can be compared only if their `criteria` are equal."""

    def __init__(self, config: EvalConfig, limits: Mapping[str, float] | None = None) -> None:
        self.limits = dict(limits or {})
        self.name, self.sign = config.objective, -1 if config.minimize else 1
        if self.name in OF_MATCHES and config.minimize:
            raise BadInput(f"A higher {self.name} is better. Set eval.minimize=false.")
        if not (self.name in ("return", *OF_MATCHES) or self.name.partition("info/")[:2] == ("", "info/")):
            meant = f"info/{self.name.split('/')[-1]}"
            raise BadInput(f"eval.objective must be return, rating, win_rate or info/KEY. Did you mean {meant}?")
        criteria = {"objective": self.name, "minimize": config.minimize, "env_kwargs": config.env_kwargs}
        criteria |= {"sample": config.sample} | ({"constraints": self.limits} if limits else {})
        self.criteria = _with_hashed_kwargs(json.loads(json.dumps(criteria, default=str)))
        self._ever_seen = False

    def result_of(self, score: Score, weights: Weights) -> Result | None:
        """None if an episode lacked the objective. Raises if no episode has ever had it, since its name is wrong."""
        value = score.value_of(self.name)
        self._ever_seen |= value is not None or self.name.removeprefix("info/") in score.info_values
        if value is not None:
            bar = None if score.rating_error is None else value - 2 * score.rating_error
            age, excess = (weights.env_steps, weights.updates), excess_over(self.limits, score.costs)
            return Result(value, score.return_mean, score.return_std, score.episodes, *age, bar, score.costs, excess)
        if self._ever_seen or score.cut_episodes == score.episodes:
            return None
        known = [f"info/{name}" for name in score.info_values]
        limit = f" Only the first {MOST_KEYS} are read." * (len(known) == MOST_KEYS)
        raise BadInput(
            f"eval.objective is {self.name}, but the episodes' last infos have {', '.join(known) or 'no numbers'}."
            f"{limit or nearest(self.name, known)} It must be there whenever an episode ends. Resume with another "
            "objective."
        )

    def is_judged_alike(self, criteria: Mapping[str, Any] | None) -> bool:
        """Whether a stored policy with these `criteria` was judged as policies are now. The first files have none."""
        return _with_hashed_kwargs(criteria or Objective(EvalConfig()).criteria) == self.criteria

    def rank(self, result: Result) -> tuple[float, float]:
        """Higher is better. Keeping the limits comes first, or else coming nearest to that."""
        return -sum(result.excess.values()), self.sign * result.objective

    def reaches(self, value: float, goal: float | None) -> bool:
        return goal is not None and self.sign * value >= self.sign * goal


def _with_hashed_kwargs(criteria: Mapping[str, Any]) -> dict[str, Any]:
    """A policy's file is handed on, so it has only a hash of `eval.env_kwargs`. Older files have their values."""
    shown = redacted(dict(criteria), ())
    if isinstance(kwargs := shown.get("env_kwargs"), dict) and kwargs:
        shown["env_kwargs"] = hashlib.sha256(json.dumps(kwargs, sort_keys=True).encode()).hexdigest()
    return shown

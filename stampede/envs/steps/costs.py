"""Costs: the numbers in each step's `info` whose sums over an episode have limits."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stampede.envs.steps.observed import Misfit

COST = "cost"  # in a step and in a row: a number for each of `Spec.costs`
_UNKNOWN = 1e30  # the excess of a cost that was not measured. It is finite, since JSON has no infinity


def entry_of(info: Any, key: str) -> Any:
    """None if there is none. Nested keys are joined by slashes."""
    if not isinstance(info, Mapping):
        return None
    outer, slash, inner = key.partition("/")
    return info.get(key, entry_of(info.get(outer), inner) if slash else None)


def costs_in(info: Any, keys: Sequence[str], lane: int) -> list[float]:
    """Of one agent's step. A key that the step lacks costs nothing."""
    costs = []
    for key in keys:
        value = entry_of(info, key)
        if not isinstance(value, float | int | None):
            if (array := np.asarray(value)).size != 1 or array.dtype.kind not in "biuf":
                raise Misfit(lane, f"info[{key!r}] has a limit, so it must be one number, not {value!r:.60}")
            value = array.item()
        costs.append(value or 0)
    return costs


def excess_over(limits: Mapping[str, float], costs: Mapping[str, float]) -> dict[str, float]:
    """For each limit that is not kept, by what share of the limit. For a limit of 0, that is the cost itself."""
    return {
        key: (costs[key] - limit) / (abs(limit) or 1) if key in costs else _UNKNOWN
        for key, limit in limits.items()
        if key not in costs or (costs[key] > limit and not math.isclose(costs[key], limit, rel_tol=1e-7))
    }

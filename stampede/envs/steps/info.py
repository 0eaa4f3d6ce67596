"""The user's own measures: the numbers and flags in an episode's last `info`."""

import itertools
import math
import numbers
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from stampede.arrays import is_tensor
from stampede.envs.spec import MASK

SCORE = "_score"  # in an info: the task's own reward, where a wrapper has scaled or clipped it
LIVES = "lives"
MOST_KEYS = 64
_DEEPEST = 4  # levels of nested dictionaries
_NO_MEASURES = (MASK, "final_obs", "final_observation", "final_info")

Measures = dict[str, float]


def measures_of(info: Any) -> Measures:
    """The finite numbers in one environment's info. If there are too many, it gives one more than `MOST_KEYS`."""
    single = ((name, value) for name, value, _ in named_entries(info) if _is_number(value, ()))
    finite = ((name, number) for name, value in single if math.isfinite(number := _as_float(value)))
    return dict(itertools.islice(finite, MOST_KEYS + 1))


def columns_of(info: Any, lanes: int) -> Iterator[tuple[str, Any, Any]]:
    """The numbers in a vector environment's info: each name, its array, and the lanes that have it or None for all."""
    columns = (entry for entry in named_entries(info) if _is_number(entry[1], (lanes,)))
    return itertools.islice(columns, MOST_KEYS + 1)


def values_by_key(each: Iterable[Mapping[str, float]]) -> dict[str, list[float]]:
    values = defaultdict(list)
    for measures in each:
        for name, value in measures.items():
            values[name].append(value)
    return values


def mean_measures(each: Iterable[Mapping[str, float]]) -> Measures:
    """Each key's mean over those that have it."""
    return {name: float(np.mean(found)) for name, found in values_by_key(each).items()}


def is_numeric_array(value: Any) -> bool:
    """Whether it is an array of real numbers or flags, of numpy, torch or JAX."""
    if is_tensor(value):
        return not value.is_complex()
    return getattr(getattr(value, "dtype", None), "kind", "O") in "biuf"


def named_entries(info: Any, prefix: str = "", depth: int = 1) -> Iterator[tuple[str, Any, Any]]:
    """Nested keys are joined by slashes. Beside KEY, a vector environment's _KEY says which lanes have it."""
    for key, value in info.items() if isinstance(info, Mapping) else ():
        if not isinstance(key, str | int) or str(key).startswith("_") or key in _NO_MEASURES:
            continue
        if not isinstance(value, Mapping):
            yield f"{prefix}{key}", value, info.get(f"_{key}")
        elif depth < _DEEPEST:
            yield from named_entries(value, f"{prefix}{key}/", depth + 1)


def _is_number(value: Any, shape: tuple[int, ...]) -> bool:
    if not hasattr(value, "dtype"):
        return not shape and isinstance(value, numbers.Number) and not isinstance(value, complex)
    return is_numeric_array(value) and tuple(value.shape) in (shape, (*shape, 1))


def _as_float(value: Any) -> float:
    try:
        return float(value.item() if hasattr(value, "dtype") else value)
    except OverflowError:  # a whole number such as a hash
        return math.inf

"""The action space of logs that come without an environment.

A policy sees a Box action with its bounds at -1 and 1. Bounds that fit the logged amounts closely therefore make what
is learnt independent of their unit and offset. `logged` is a sample of the actions, [row, ...].
"""

from collections.abc import Sequence

import numpy as np
from gymnasium import spaces

from stampede.arrays import Array
from stampede.datasets.config import DatasetConfig
from stampede.envs.spec import Space
from stampede.errors import BadInput

SAMPLED_NUMBERS = 1_000_000
_FAR = 30  # in bounds this many times as wide as the usual amounts, a policy can hardly tell those apart
_FEWEST_AMOUNTS = 20  # the range of fewer different amounts says little


def float_type(spread: Array, size: Array) -> type[np.float32 | np.float64]:
    """float32, unless it has too few digits for numbers of that `size` which differ by `spread`."""
    blurred = (spread > 0) & (spread < 1e-3 * np.abs(size))
    return np.float64 if np.any(blurred) else np.float32


def given_actions(config: DatasetConfig, shape: tuple[int, ...]) -> Space | None:
    """The action space that the settings describe, if they describe one."""
    if not (config.action_low or config.action_high):
        return spaces.Discrete(config.action_count) if config.action_count else None
    if config.action_count or not (config.action_low and config.action_high):
        raise BadInput("Set either dataset.action_count, or both dataset.action_low and dataset.action_high.")
    try:
        return _box(np.full(shape, config.action_low, float), np.full(shape, config.action_high, float))
    except ValueError as error:
        raise BadInput(f"dataset.action_low and action_high do not fit actions of shape {shape}: {error}") from None


def trained_actions(trained: Space, given: Space | None) -> Space:
    """A trained policy's action space, which must be the `given` one, or a Box that lies inside it."""
    if isinstance(trained, spaces.Box) and isinstance(given, spaces.Box) and trained.shape == given.shape:
        low, high, least, most = np.array([trained.low, trained.high, given.low, given.high], np.float32)
        if (low >= least).all() and (high <= most).all():
            return trained
    if given not in (None, trained):
        raise BadInput(f"The trained policy has the actions {trained}, but dataset.* gives {given}.")
    return trained


def logged_box(logged: Array, given: spaces.Box | None, names: Sequence[str]) -> spaces.Box:
    """A Box from the least to the greatest logged value, without outliers. `given` bounds stay unless far wider."""
    columns = logged.reshape(len(logged), -1).T
    low, high = np.array([_range(column) for column in columns]).T.reshape(2, *logged.shape[1:])
    if given is not None:
        low, high = low.clip(given.low, given.high), high.clip(given.low, given.high)
        loose = (high > low) & (given.high.astype(float) - given.low > _FAR * (high - low))
        return _box(np.where(loose, low, given.low), np.where(loose, high, given.high)) if loose.any() else given
    for name, column in zip(names, columns, strict=True):
        _refuse_placeholders(name, column)
    if (low % 1 == 0).all() and (high < 2**53).all() and (low > -(2**53)).all() and (logged % 1 == 0).all():
        return spaces.Box(low.astype(np.int64), high.astype(np.int64), dtype=np.int64)
    return _box(low, high)


def count_outside(logged: Array, box: spaces.Box) -> Array:
    """How many rows lie outside the Box, for each element of the action."""
    values = logged.astype(box.dtype) if box.dtype == np.float32 else logged
    return ((values < box.low) | (values > box.high)).sum(0).ravel()


def barely_exceeds(logged: Array, box: spaces.Box) -> bool:
    """Whether only a few rows lie outside the Box, as is to be expected if its bounds were taken from logs."""
    return bool(count_outside(logged, box).max() <= 2 * _most_glitches(len(logged)))


def _box(low: Array, high: Array) -> spaces.Box:
    dtype = float_type(high - low, high)
    return spaces.Box(low.astype(dtype), high.astype(dtype), dtype=dtype)


def _most_glitches(rows: int) -> int:
    """How many rows at each end of a range may be outliers: one in a hundred, and one from 30 rows on."""
    return (rows + 70) // 100


def _range(column: Array) -> tuple[float, float]:
    """The least and the greatest value, without the few that lie further from the others than twice their range."""
    values, counts = np.unique(column, return_counts=True)
    # Trimming the different values, not the rows, keeps the range of an amount that is nearly always zero.
    most = _most_glitches(len(column)) if len(values) >= _FEWEST_AMOUNTS else min(1, _most_glitches(len(column)))
    first, last = (min(int((ends.cumsum() <= most).sum()), 1 + len(values) // 100) for ends in (counts, counts[::-1]))
    low, high = values[first], values[-1 - last]
    usual = values[(values >= low - 2 * (high - low)) & (values <= high + 2 * (high - low))]
    return usual[0], usual[-1]


def _refuse_placeholders(name: str, column: Array) -> None:
    """A value that is far off, but too frequent for a glitch, may be a real decision or stand for a missing one."""
    least, most = _range(column)
    values = np.unique(column[(column >= least) & (column <= most)])
    if len(values) < _FEWEST_AMOUNTS:
        return
    trimmed = 1 + len(values) // 100
    low, high = values[trimmed], values[-1 - trimmed]
    if most - least > _FAR * (high - low):
        far = least if low - least > most - high else most
        raise BadInput(
            f"dataset.path: {name} is {far:g} in {(column == far).mean():.1%} of the rows, far from its other values, "
            f"which lie between about {low:.4g} and {high:.4g}. If it stands for a missing action, remove those rows. "
            "If it is meant, set dataset.action_low and dataset.action_high."
        )

"""Sets: observed rows whose number varies and whose order means nothing.

A set is held as padded arrays, with a flag for each row that is present. A `Sequence` space is padded into that form.
"""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from stampede.arrays import Array, Arrays
from stampede.envs.spaces.parts import OBSERVATION, Part, Path, Space, categories, parts_of

MOST_ROWS = 1024
ROWS, PRESENT = "rows", "present"  # the two entries of a padded Sequence


@dataclass(frozen=True)
class RowSet:
    arrays: tuple[str, ...]  # the keys of the parts whose first axis counts the rows
    flags: str | None  # the key of a part, or of the action mask; None if all rows are always present
    rows: int
    choices: tuple[int, ...] = ()  # the action's choices that pick a row
    ordered: bool = False  # for a Sequence whose rows' places may matter: the network sees each row in its place

    @property
    def keys(self) -> tuple[str, ...]:
        return (*self.arrays, self.flags) if self.flags else self.arrays


class PaddedSequence:
    """A `Sequence` in an observation, as a Dict of `limit` rows and their flags."""

    def __init__(self, part: Part, limit: int) -> None:
        assert isinstance(part.space, spaces.Sequence)
        self.part, self.limit, self._row, self._stacked = part, limit, part.space.feature_space, part.space.stack
        self._fields = list(parts_of(self._row, f"A row of {part.key}"))
        self.space = spaces.Dict({ROWS: _repeated(self._row, limit), PRESENT: spaces.MultiBinary(limit)})
        inner = [Part((*part.path, ROWS, *field.path), field.space) for field in self._fields]
        self.keys = [*(each.key for each in inner), f"{part.key}.{PRESENT}"]
        self._padding = [np.full((limit, *field.shape), _padding(field)) for field in self._fields]

    def pad(self, rows: Any) -> Arrays:
        """The parts of `space`, by their `keys`. Raises ValueError if the rows do not fit."""
        key, padded, count = self.part.key, [], None
        by_field = hasattr(rows, "keys") or (self._stacked and isinstance(self._row, spaces.Tuple))  # a DataFrame too
        for field, padding in zip(self._fields, self._padding, strict=True):
            name = ".".join(map(str, (key, *field.path)))
            try:
                values = np.asarray(
                    field.pick(rows) if by_field or not field.path else [field.pick(row) for row in rows], float
                )
                count = len(values) if count is None else count
            except (KeyError, IndexError, TypeError, ValueError):
                raise ValueError(f"{name} is not a sequence of {field.space}") from None
            if count > self.limit:
                raise ValueError(
                    f"{key} has {count} rows, but the policy takes at most {self.limit}. For more, give a new run "
                    "env.max_rows and an action that can choose them, or give load_policy or export max_rows"
                )
            if len(values) != count or (count and values.shape[1:] != field.shape):
                raise ValueError(f"{name} has shape {values.shape} instead of {(count, *field.shape)}")
            padded.append(padding.copy())
            padded[-1][:count] = values.reshape(count, *field.shape)
        return dict(zip(self.keys, [*padded, np.arange(self.limit) < (count or 0)], strict=True))

    def pad_batch(self, batch: Any) -> Arrays:
        """As in Gymnasium's vector environments, a batch is a tuple with the rows of each environment."""
        padded = [self.pad(rows) for rows in batch]
        return {key: np.stack([each[key] for each in padded]) for key in self.keys}

    def batch_size(self, observation: Any) -> int | None:
        """None for the rows of a single observation. Raises ValueError for what is neither those nor a batch."""
        with contextlib.suppress(ValueError):
            self.pad(self.part.pick(observation))
            return None
        return len(self.pad_batch(self.part.pick(observation))[self.keys[0]])


def sequences_in(space: Space, path: Path = ()) -> Iterator[Part]:
    if isinstance(space, spaces.Sequence):
        yield Part(path, space, OBSERVATION)
    elif isinstance(space, spaces.Dict | spaces.Tuple):
        for name, inner in space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces):
            yield from sequences_in(inner, (*path, name))


def replaced(space: Space, by_path: Mapping[Path, Space], path: Path = ()) -> Space:
    """`space` with other spaces at those paths."""
    if path in by_path or not any(each[: len(path)] == path for each in by_path):
        return by_path.get(path, space)
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(name, replaced(inner, by_path, (*path, name))) for name, inner in space.spaces.items()])
    assert isinstance(space, spaces.Tuple)
    return spaces.Tuple([replaced(inner, by_path, (*path, index)) for index, inner in enumerate(space.spaces)])


def row_of(part: Part, count: int = 1) -> Part:
    """A padded array with only one row, or with `count`. The space of each holds the values of every row."""
    space: Any = part.space
    if isinstance(space, spaces.MultiDiscrete):
        start = space.start.min(0)
        space = spaces.MultiDiscrete((space.start + space.nvec).max(0) - start, start=start)
    elif isinstance(space, spaces.Box):
        space = spaces.Box(np.array(space.low.min(0)), np.array(space.high.max(0)), part.shape[1:], space.dtype)
    else:
        return Part(part.path, spaces.MultiBinary((count, *part.shape[1:])), part.root)
    return Part(part.path, _repeated(space, count), part.root)


def _repeated(space: Any, count: int) -> Space:
    """Unlike Gymnasium's `batch_space`, it keeps categories as categories."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return replaced(space, {part.path: _repeated(part.space, count) for part in parts_of(space, OBSERVATION)})
    shape = (count, *space.shape)
    if isinstance(space, spaces.Box):
        return spaces.Box(np.full(shape, space.low), np.full(shape, space.high), shape, space.dtype)
    if isinstance(space, spaces.MultiBinary):
        return spaces.MultiBinary(shape)
    start, size = (np.full(shape, each.reshape(space.shape)) for each in categories(space))
    return spaces.MultiDiscrete(size, start=start)


def _padding(field: Part) -> Array:
    """A row that lies inside its space."""
    if isinstance(field.space, spaces.Box):
        return np.clip(0.0, field.space.low, field.space.high).astype(float)
    return categories(field.space)[0].reshape(field.shape).astype(float)

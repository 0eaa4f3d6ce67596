"""From columns as people save them to the types and units of replay rows, or to an error with key and row."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from stampede.arrays import Array
from stampede.datasets.action_space import float_type
from stampede.envs.spec import Part, categories
from stampede.errors import BadInput

_BOUND_TOLERANCE = 1e-3  # of half the range: covers bounds that were rounded to float32 or float16


@dataclass(frozen=True)
class Column:
    """Some consecutive rows of one key. `origin` and `first_row` say where they stand in the file."""

    origin: str
    key: str
    values: Any
    first_row: int = 0
    locate: Callable[[int], tuple[str, int]] | None = None  # a row's file and number, if rows are not consecutive

    def numbers(self, shape: tuple[int, ...] = (), dtype: Any = np.float32) -> Array:
        """Finite, of `shape` a row, and unchanged by the cast if `dtype` is a whole type."""
        values = np.asarray(self.values)
        if values.dtype.kind not in "biuf":
            raise BadInput(f"{self.origin}: {self.key} holds {values.dtype} values instead of numbers.")
        if values.shape[1:] != shape and not values[:1].size == np.prod(shape) == 1:  # a column is as good
            raise BadInput(
                f"{self.origin}: {self.key}, row {self.first_row}: the shape is {values.shape[1:]}, "
                f"but the space needs {shape}."
            )
        values = values.reshape(-1, *shape)
        with np.errstate(all="ignore"):
            cast = values.astype(dtype)
        self.require(np.isfinite(values) & np.isfinite(cast), "is NaN or infinite")
        if cast.dtype.kind != "f":
            self.require(cast == values, "is not 0 or 1" if cast.dtype == bool else f"is not a whole {cast.dtype}")
        return cast

    def flags(self) -> Array:
        return self.numbers(dtype=bool)

    def observations(self, part: Part) -> Array:
        values = self.numbers(part.shape, part.dtype)
        if part.categorical:
            start, size = categories(part.space)
            index = values.reshape(len(values), -1) - start
            self.require((index >= 0) & (index < size), f"is outside {part.space}")
        return values

    def actions(self, space: Any, clip: bool) -> Array:
        """As policies store them: a choice's index from 0, or a flat vector with the bounds at -1 and 1."""
        if not isinstance(space, spaces.Box):
            return self.observations(Part((), space)) - space.start
        low, high = (bound.ravel().astype(np.float64) for bound in (space.low, space.high))
        dtype = np.float32 if space.dtype == np.float32 else float_type(high - low, high)
        values = self.numbers(space.shape, dtype).reshape(-1, space.low.size)
        # An element that never varies is 0, however its one value is rounded.
        values = np.where((high == low) & (values == high.astype(dtype)), high, values)
        unit = (2 * values - high - low) / np.where(high > low, high - low, 1)
        if not clip:
            problem = f"is outside {space}. If the environment clipped such actions, set dataset.clip_actions=true"
            self.require(np.abs(unit) <= 1 + _BOUND_TOLERANCE, problem)
        return unit.clip(-1, 1).astype(np.float32)

    def require(self, fine: Array, problem: str) -> None:
        if not fine.all():
            place = tuple(np.argwhere(~fine)[0])
            value = np.reshape(self.values, fine.shape)[place]
            origin, row = self.locate(place[0]) if self.locate else (self.origin, self.first_row + place[0])
            raise BadInput(f"{origin}: {self.key}, row {row}: {value} {problem}.")

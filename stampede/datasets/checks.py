"""From columns as people save them to the types and units of replay rows, or to an error with key and row."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gymnasium import spaces

from stampede.arrays import Array
from stampede.datasets.action_space import float_type
from stampede.envs.spaces.actions import ActionTree
from stampede.envs.spec import Part, categories
from stampede.errors import BadInput

_BOUND_TOLERANCE = 1e-3  # in encoded units; it allows for bounds that were rounded to float32 or float16


@dataclass(frozen=True)
class Column:
    """Some consecutive rows of one key. `origin` and `first_row` say where they stand in the file."""

    origin: str
    key: str
    values: Any
    first_row: int = 0
    locate: Callable[[int], tuple[str, int]] | None = None  # a row's file and number, if rows are not consecutive

    def numbers(self, shape: tuple[int, ...] = (), dtype: Any = np.float32) -> Array:
        """The values as [rows, *shape]. They must be finite, and an integer `dtype` must hold them exactly."""
        values = np.asarray(self.values)
        if values.dtype.kind not in "biuf":
            raise BadInput(f"{self.origin}: {self.key} holds {values.dtype} values instead of numbers.")
        if values.shape[1:] != shape and not values[:1].size == np.prod(shape) == 1:  # [N, 1] will do for [N]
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

    def actions(self, tree: ActionTree, clip: bool) -> Array:
        """Encoded actions. Amounts beyond their bounds are refused, unless they may be clipped.

        Those of a Dict or Tuple have their elements side by side, in the order in which the space lists its parts.
        """
        if tree.is_nested:
            values, order = self.numbers(tree.shape, np.float64), np.argsort(tree.listed_elements)
            columns = [replace(self, key=f"{self.key}[{place}]", values=values[:, place]) for place in order]
            pairs = zip(columns, tree.elements, strict=True)
            return joined_actions(tree, [each.actions(ActionTree(space), clip) for each, (_, space) in pairs])
        if isinstance(tree.space, spaces.MultiBinary):
            return tree.encode(self.numbers(tree.shape, bool))
        if tree.choices:
            return tree.encode(self.observations(tree.parts[0]))
        dtype = np.float32 if tree.dtype == np.float32 else float_type(tree.high - tree.low, tree.high)
        values = self.numbers(tree.shape, dtype).reshape(-1, tree.amounts)
        # An element whose bounds are equal is encoded as 0, however its one value was rounded.
        constant = (tree.high == tree.low) & (values == tree.high.astype(dtype))
        encoded = tree.encode(np.where(constant, tree.high, values))
        if not clip:
            advice = "If the environment clipped such actions, set dataset.clip_actions=true"
            self.require(np.abs(encoded) <= 1 + _BOUND_TOLERANCE, f"is outside {tree.space}. {advice}")
        return encoded.clip(-1, 1)

    def require(self, fine: Array, problem: str) -> None:
        if not fine.all():
            place = tuple(np.argwhere(~fine)[0])
            value = np.reshape(self.values, fine.shape)[place]
            origin, row = self.locate(place[0]) if self.locate else (self.origin, self.first_row + place[0])
            raise BadInput(f"{origin}: {self.key}, row {row}: {value} {problem}.")


def joined_actions(tree: ActionTree, encoded: list[Array]) -> Array:
    """Whole encoded actions from those of their parts or elements, which are in the tree's order."""
    if isinstance(tree.space, spaces.Discrete | spaces.Box):
        return encoded[0]
    return np.column_stack(encoded).astype(np.float32 if tree.amounts else np.int64)

"""The arrays that a nested Dict or Tuple space is made of."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from stampede.arrays import Array
from stampede.errors import BadInput

OBSERVATION = "observation"

Space = spaces.Space[Any]
Path = tuple[str | int, ...]
"""The keys and indices that lead to an entry of a nested space."""

_SMALL = 255  # a Box within these bounds loses nothing that matters in float32


@dataclass(frozen=True)
class Part:
    """One array of a possibly nested observation or action."""

    path: Path
    space: Space
    root: str = OBSERVATION
    in_set: str = ""  # `rows` or `flags`, if it is those of a set

    @cached_property
    def key(self) -> str:
        """`observation`, or `observation.arm.0` for `observation["arm"][0]`."""
        return ".".join(map(str, (self.root, *self.path)))

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(int, self.space.shape or ()))

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def categorical(self) -> bool:
        return isinstance(self.space, spaces.Discrete | spaces.MultiDiscrete)

    @cached_property
    def width(self) -> int:
        """Its size with categories one-hot."""
        return int(categories(self.space)[1].sum()) if self.categorical else self.size

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """The type in which an observation is stored. Bytes stay bytes, and categories are int64.

        Other numbers are float32, unless the space has a wider type and allows large values. Those are float64, so
        that a timestamp keeps its digits until it is centred.
        """
        if self.categorical:
            return np.dtype(np.int64)
        dtype = np.dtype(self.space.dtype)
        if dtype.itemsize == 1 or not isinstance(self.space, spaces.Box):
            return dtype
        small = (self.space.low >= -_SMALL).all() and (self.space.high <= _SMALL).all()
        return np.dtype(np.float32 if small or np.can_cast(dtype, np.float32) else np.float64)

    def pick(self, nested: Any) -> Any:
        for name in self.path:
            nested = nested[name]
        return nested


def parts_of(space: Space, root: str, path: Path = ()) -> Iterator[Part]:
    """A Dict's parts come in the order of their keys, so that a policy does not depend on how it was written."""
    part = Part(path, space, root)
    if isinstance(space, spaces.Dict):
        for name in sorted(space.spaces, key=str):
            if not isinstance(name, str | int):  # a saved policy could not name any other key
                raise BadInput(f"{part.key} has the key {name!r}. A key must be a str or an int.")
            yield from parts_of(space[name], root, (*path, name))
    elif isinstance(space, spaces.Tuple):
        for index, inner in enumerate(space.spaces):
            yield from parts_of(inner, root, (*path, index))
    elif isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        yield part
    else:
        raise BadInput(
            f"{part.key} is a {type(space).__name__} space. Stampede takes Box, Discrete, MultiDiscrete and "
            "MultiBinary spaces, and Dict or Tuple of these. A policy may also observe a Sequence of such rows."
            + (" To leave it out, list the other keys in env.observation_keys." if path and root == OBSERVATION else "")
        )


def nested_like(space: Space, value_at: Callable[[Path], Any], path: Path = ()) -> Any:
    """Dictionaries and tuples that are nested like `space`. A dictionary leaves out the values that are None."""
    if isinstance(space, spaces.Dict):
        entries = {name: nested_like(inner, value_at, (*path, name)) for name, inner in space.spaces.items()}
        return {name: value for name, value in entries.items() if value is not None}
    if isinstance(space, spaces.Tuple):
        return tuple(nested_like(inner, value_at, (*path, index)) for index, inner in enumerate(space.spaces))
    return value_at(path)


def listed_paths(space: Space) -> list[Path]:
    """The paths of a space's parts, in the order in which it lists them."""
    paths: list[Path] = []
    nested_like(space, paths.append)
    return paths


def categories(space: Space) -> tuple[Array, Array]:
    """The first value and the number of values of each element of a discrete space, both flat."""
    if isinstance(space, spaces.Discrete):
        return np.array([space.start], np.int64), np.array([space.n], np.int64)
    if isinstance(space, spaces.MultiDiscrete):
        return space.start.ravel().astype(np.int64), space.nvec.ravel().astype(np.int64)
    count = math.prod(space.shape or ())
    return np.zeros(count, np.int64), np.full(count, 2, np.int64)


def bounds_of(space: Space) -> tuple[Array, Array]:
    """The least and the greatest value of each element of a part, in its shape."""
    if isinstance(space, spaces.Box):
        return space.low, space.high
    first, sizes = categories(space)
    return first.reshape(space.shape or ()), (first + sizes - 1).reshape(space.shape or ())

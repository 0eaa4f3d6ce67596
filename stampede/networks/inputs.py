"""What each part of an observation is taken for, and so how it is scaled and encoded.

The rules are part of what a stored policy means. A change to them needs a new `model.input_version`.
"""

import math
from dataclasses import dataclass

import numpy as np
from gymnasium import spaces

from stampede.envs.spec import Part
from stampede.networks.config import ModelConfig

SMALLEST_PICTURE = 36  # pixels a side, which the Nature CNN needs
_SMALLEST_GRID = 5  # cells a side, of an array that has channels and one small range for all its cells
_SMALLEST_FIELD = 16  # of any other array; below it, rows by features are likelier than a picture
_WIDEST_TABLE = 64  # floats with two unequal sides, of which one is shorter than this, are rows by features
_FEWEST_CELLS = 64  # on fewer, dense layers learn as well as convolutions, and many times faster
_MOST_CHANNELS = 16
_COLOURS = (1, 3, 4)


@dataclass(frozen=True)
class Input:
    """`categories` are one-hot, a `vector` is flattened, and an `image` or a `grid` goes through convolutions."""

    kind: str
    standardised: bool = False  # if the algorithm keeps statistics
    scale: float = 1.0  # where it is not
    channel_axes: tuple[int, ...] = ()
    sides: tuple[int, ...] = ()  # the lengths of the other axes
    by_channel: bool = False  # whether cells share their statistics; those of floats may be in different units


def input_for(part: Part, model: ModelConfig) -> Input:
    if part.categorical:
        return Input("categories")
    chosen = chosen_kinds(model).get(part.key)
    # A user's encoder gets the first version's scaling, unless the user has chosen the part's kind.
    if not chosen and (model.input_version == 1 or model.encoder):
        return _first_input(part)

    axes, sides = _channel_axes(part.shape), sides_of(part)
    kind, (low, high) = chosen or _guess(part, sides), _range(part)
    if kind == "image":
        return Input(kind, False, 1 / max(high, 1.0) if math.isfinite(high) else 1.0, axes, sides)
    flags = part.dtype.kind != "f" and low >= 0 and high <= 1
    scale = _byte_scale(part) if part.dtype == np.uint8 else 1.0
    return (
        Input(kind, not flags, scale, axes, sides, part.dtype.kind != "f")
        if kind == "grid"
        else Input(kind, not flags, scale)
    )


def chosen_kinds(model: ModelConfig) -> dict[str, str]:
    chosen = {"vector": model.vectors, "image": model.images, "grid": model.grids}
    return {key: kind for kind, keys in chosen.items() for key in keys}


def sides_of(part: Part) -> tuple[int, ...]:
    return tuple(side for axis, side in enumerate(part.shape) if axis not in _channel_axes(part.shape))


def grid_of(shape: tuple[int, ...]) -> tuple[bool, tuple[int, ...]]:
    """Whether an array's channels come last, and its spatial axes.

    Channels are the shorter of the first and the last axis. Two axes have none, nor do three whose
    shorter end is no shorter than the middle (a cube) or longer than 16.
    """
    if len(shape) <= 2 or (len(shape) == 3 and min(shape[0], shape[2]) >= min(shape[1], _MOST_CHANNELS + 1)):
        return False, shape
    return (True, shape[:-1]) if shape[-1] < shape[0] else (False, shape[1:])


def is_flat(part: Part) -> bool:
    """Whether the first version takes `part` for a vector."""
    grid = grid_of(part.shape)[1]
    return not part.categorical and (len(grid) not in (2, 3) or min(grid) < _SMALLEST_GRID)


def _guess(part: Part, sides: tuple[int, ...]) -> str:
    if len(sides) not in (2, 3) or math.prod(sides) < _FEWEST_CELLS:
        return "vector"
    if len(part.shape) == 2 and part.dtype.kind == "f" and sides[0] != sides[1] and min(sides) < _WIDEST_TABLE:
        return "vector"
    low, high = _range(part)
    space = part.space
    same = not isinstance(space, spaces.Box) or ((space.low == low).all() and (space.high == high).all())
    one_range = same and high - low <= 255
    if one_range and min(sides) >= SMALLEST_PICTURE and (low, high) in ((0, 255), (0, 1), (-1, 1)):
        return "image"
    if len(part.shape) > 2:
        return "grid" if min(sides) >= (_SMALLEST_GRID if one_range else _SMALLEST_FIELD) else "vector"
    return "grid" if min(sides) >= _SMALLEST_FIELD and (one_range or sides[0] == sides[1]) else "vector"


def _channel_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Colour frames that a wrapper has stacked have two: the frames, and the colours."""
    if len(shape) == 4 and shape[0] <= _MOST_CHANNELS:
        if shape[3] in _COLOURS and shape[0] < min(shape[1:3]):
            return 0, 3
        if shape[1] in _COLOURS:
            return 0, 1
    return _end_axis(shape)


def _end_axis(shape: tuple[int, ...]) -> tuple[int, ...]:
    last, grid = grid_of(shape)
    return () if grid == shape else (len(shape) - 1 if last else 0,)


def _first_input(part: Part) -> Input:
    if is_flat(part):
        return Input("vector", part.dtype.kind == "f", _byte_scale(part) if part.dtype == np.uint8 else 1.0)
    space = part.space
    pixels = isinstance(space, spaces.Box) and (space.low == 0).all() and (space.high == 255).all()
    scale = _byte_scale(part) if pixels or part.dtype == np.uint8 else 1.0
    return Input("image", False, scale, _end_axis(part.shape), grid_of(part.shape)[1])


def _range(part: Part) -> tuple[float, float]:
    space = part.space
    return (float(space.low.min()), float(space.high.max())) if isinstance(space, spaces.Box) else (0, 1)


def _byte_scale(part: Part) -> float:
    return 1 / max(_range(part)[1], 1.0)

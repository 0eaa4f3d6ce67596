"""How a network takes each part of an observation: as categories, a vector or a grid, and with which scaling.

Only the part's space and the settings decide. These rules are part of what a stored policy means, so a change to them
needs a new version in `service.legacy`.
"""

import dataclasses
import math
from dataclasses import dataclass

import numpy as np
from gymnasium import spaces

from stampede.envs.spec import Part
from stampede.networks.config import ModelConfig

SMALLEST_PICTURE = 36  # pixels a side, which the Nature CNN needs
_BOARD_SIDES = range(3, 26)
_MOST_CHANNELS = 16
_COLOURS = (1, 3, 4)
_FEWEST_CELLS = 64  # on fewer, dense layers learn as well as convolutions, and many times faster
_WIDEST_TABLE = 64  # an array with two axes, of which one is shorter than this, may be a table of rows and features


@dataclass(frozen=True)
class Input:
    """`categories` are one-hot, a `vector` is flattened, and an `image`, a `grid` or a `board` has convolutions."""

    kind: str
    standardised: bool = False  # provided that the algorithm keeps statistics
    scale: float = 1.0  # multiplies values that are not standardised
    channel_axes: tuple[int, ...] = ()
    sides: tuple[int, ...] = ()  # the lengths of the other axes
    by_channel: bool = False  # whether the cells of a channel share one mean and variance


def input_for(part: Part, model: ModelConfig) -> Input:
    if part.categorical:
        return Input("categories")
    if part.in_set:
        return Input("vector") if part.in_set == "flags" else input_of_kind(part, "vector")
    if chosen := chosen_kinds(model).get(part.key):
        return input_of_kind(part, chosen)
    if model.encoder:
        return plain_input(part)
    return (_board_input(part) if model.board else None) or model.part(guessed_input)(part)


def chosen_kinds(model: ModelConfig) -> dict[str, str]:
    chosen = {"vector": model.vectors, "image": model.images, "grid": model.grids}
    return {key: kind for kind, keys in chosen.items() for key in keys}


def input_of_kind(part: Part, kind: str) -> Input:
    axes, sides, (low, high) = _channel_axes(part.shape), sides_of(part), range_of(part)
    if kind == "image":
        return Input(kind, False, 1 / max(high, 1.0) if math.isfinite(high) else 1.0, axes, sides)
    integers = part.dtype.kind != "f"  # floats may have another unit in each cell, and so share no statistics
    flags, scale = integers and low >= 0 and high <= 1, _byte_scale(part)
    return Input(kind, not flags, scale, axes, sides, integers) if kind == "grid" else Input(kind, not flags, scale)


def guessed_input(part: Part) -> Input:
    """Pictures are standardised too, since a space of bytes does not say whether they are brightness or codes."""
    if not _is_grid(part):
        return input_of_kind(part, "vector")
    how = input_of_kind(part, "grid")
    pixels = has_narrow_range(part) and (len(part.shape) > 2 or min(how.sides) >= _WIDEST_TABLE)
    return dataclasses.replace(how, by_channel=how.by_channel or (pixels and is_picture(how)))


def plain_input(part: Part) -> Input:
    """For a user's encoder: vectors of floats are standardised, and whatever may be an image is left alone."""
    axes, space = _end_axis(part.shape), part.space
    sides = _without_axes(part.shape, axes)
    if len(sides) not in (2, 3) or min(sides) < 5:
        return Input("vector", part.dtype.kind == "f", _byte_scale(part))
    pixels = isinstance(space, spaces.Box) and (space.low == 0).all() and (space.high == 255).all()
    return Input("image", False, 1 / 255 if pixels else _byte_scale(part), axes, sides)


def is_picture(how: Input) -> bool:
    """Whether it goes through `model.image_encoder`."""
    return len(how.sides) == 2 and min(how.sides) >= SMALLEST_PICTURE


def sides_of(part: Part) -> tuple[int, ...]:
    """The lengths of the axes that hold no channels."""
    return _without_axes(part.shape, _channel_axes(part.shape))


def range_of(part: Part) -> tuple[float, float]:
    space = part.space
    return (float(space.low.min()), float(space.high.max())) if isinstance(space, spaces.Box) else (0, 1)


def has_narrow_range(part: Part) -> bool:
    """Whether all cells have the same bounds, at most 255 apart."""
    space, (low, high) = part.space, range_of(part)
    same = not isinstance(space, spaces.Box) or ((space.low == low).all() and (space.high == high).all())
    return bool(same) and high - low <= 255


def _board_input(part: Part) -> Input | None:
    """A board may have many planes, as chess has 111. Two equal axes are therefore its sides, whatever the third."""
    axes: tuple[int, ...] = ()
    if len(shape := part.shape) == 3:
        axes = (2 if shape[0] == shape[1] or (shape[1] != shape[2] and shape[2] < shape[0]) else 0,)
    sides = _without_axes(shape, axes)
    if len(sides) != 2 or not all(side in _BOARD_SIDES for side in sides):
        return None
    return dataclasses.replace(input_of_kind(part, "grid"), kind="board", channel_axes=axes, sides=sides)


def _is_grid(part: Part) -> bool:
    sides, narrow = sides_of(part), has_narrow_range(part)
    if len(sides) not in (2, 3) or math.prod(sides) < _FEWEST_CELLS:
        return False
    if len(part.shape) > 2:
        return min(sides) >= (5 if narrow else 16)
    oblong_floats = part.dtype.kind == "f" and sides[0] != sides[1]
    return min(sides) >= (16 if narrow and not oblong_floats else _WIDEST_TABLE)


def _byte_scale(part: Part) -> float:
    """Bytes are divided by their upper bound."""
    return 1 / max(range_of(part)[1], 1.0) if part.dtype == np.uint8 else 1.0


def _channel_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Colour frames that a wrapper has stacked have two such axes: the frames, and the colours."""
    if len(shape) == 4 and shape[0] <= _MOST_CHANNELS:
        if shape[3] in _COLOURS and shape[0] < min(shape[1:3]):
            return 0, 3
        if shape[1] in _COLOURS:
            return 0, 1
    return _end_axis(shape)


def _end_axis(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The axis of the channels, which is the shorter of the first and the last.

    An array with two axes has none. Nor has one with three, if its shorter end is as long as the middle or over 16.
    """
    if len(shape) <= 2 or (len(shape) == 3 and min(shape[0], shape[2]) >= min(shape[1], _MOST_CHANNELS + 1)):
        return ()
    return (len(shape) - 1 if shape[-1] < shape[0] else 0,)


def _without_axes(shape: tuple[int, ...], axes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(side for axis, side in enumerate(shape) if axis not in axes)

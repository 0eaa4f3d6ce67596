"""What the space of an observation's array says about it, and the ways in which a network can take that array."""

import math
from dataclasses import dataclass

import numpy as np
from gymnasium import spaces

from stampede.envs.spec import Part

SMALLEST_PICTURE = 36  # pixels a side, which the Nature CNN needs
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


def input_of_kind(part: Part, kind: str) -> Input:
    axes, sides, (low, high) = _channel_axes(part.shape), sides_of(part), range_of(part)
    if kind == "image":
        return Input(kind, False, 1 / max(high, 1.0) if math.isfinite(high) else 1.0, axes, sides)
    whole = part.dtype.kind != "f"
    flags, scale = whole and low >= 0 and high <= 1, byte_scale(part) if part.dtype == np.uint8 else 1.0
    return Input(kind, not flags, scale, axes, sides, whole) if kind == "grid" else Input(kind, not flags, scale)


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


def end_axis(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The first or the last axis, if it holds channels."""
    last, grid = grid_of(shape)
    return () if grid == shape else (len(shape) - 1 if last else 0,)


def range_of(part: Part) -> tuple[float, float]:
    space = part.space
    return (float(space.low.min()), float(space.high.max())) if isinstance(space, spaces.Box) else (0, 1)


def has_narrow_range(part: Part) -> bool:
    """Whether all cells have the same bounds, at most 255 apart."""
    space, (low, high) = part.space, range_of(part)
    same = not isinstance(space, spaces.Box) or ((space.low == low).all() and (space.high == high).all())
    return bool(same) and high - low <= 255


def byte_scale(part: Part) -> float:
    return 1 / max(range_of(part)[1], 1.0)


def _channel_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Colour frames that a wrapper has stacked have two: the frames, and the colours."""
    if len(shape) == 4 and shape[0] <= _MOST_CHANNELS:
        if shape[3] in _COLOURS and shape[0] < min(shape[1:3]):
            return 0, 3
        if shape[1] in _COLOURS:
            return 0, 1
    return end_axis(shape)

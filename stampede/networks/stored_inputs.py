"""The rules by which `model.input_version` 1 and 2 take an array. Stored policies depend on every detail of them."""

import math

import numpy as np
from gymnasium import spaces

from stampede.envs.spec import Part
from stampede.networks.arrays import (
    SMALLEST_PICTURE,
    Input,
    byte_scale,
    end_axis,
    grid_of,
    has_narrow_range,
    input_of_kind,
    range_of,
    sides_of,
)


def first_version(part: Part) -> Input:
    if is_flat(part):
        return Input("vector", part.dtype.kind == "f", byte_scale(part) if part.dtype == np.uint8 else 1.0)
    space = part.space
    pixels = isinstance(space, spaces.Box) and (space.low == 0).all() and (space.high == 255).all()
    scale = byte_scale(part) if pixels or part.dtype == np.uint8 else 1.0
    return Input("image", False, scale, end_axis(part.shape), grid_of(part.shape)[1])


def is_flat(part: Part) -> bool:
    """Whether the first version takes `part` for a vector."""
    grid = grid_of(part.shape)[1]
    return not part.categorical and (len(grid) not in (2, 3) or min(grid) < 5)


def second_version(part: Part) -> Input:
    return input_of_kind(part, _second_kind(part, sides_of(part)))


def _second_kind(part: Part, sides: tuple[int, ...]) -> str:
    if len(sides) not in (2, 3) or math.prod(sides) < 64:
        return "vector"
    if len(part.shape) == 2 and part.dtype.kind == "f" and sides[0] != sides[1] and min(sides) < 64:
        return "vector"
    narrow = has_narrow_range(part)
    if narrow and min(sides) >= SMALLEST_PICTURE and range_of(part) in ((0, 255), (0, 1), (-1, 1)):
        return "image"
    if len(part.shape) > 2:
        return "grid" if min(sides) >= (5 if narrow else 16) else "vector"
    return "grid" if min(sides) >= 16 and (narrow or sides[0] == sides[1]) else "vector"

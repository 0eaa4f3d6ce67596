"""What each part of an observation is taken for, and so how it is scaled and encoded. Only its space decides.

The rules are part of what a stored policy means. A change to them needs a new `model.input_version`.
"""

import dataclasses
import math

from stampede.envs.spec import Part
from stampede.networks import stored_inputs
from stampede.networks.arrays import SMALLEST_PICTURE, Input, has_narrow_range, input_of_kind, sides_of
from stampede.networks.config import ModelConfig

__all__ = ["SMALLEST_PICTURE", "Input", "chosen_kinds", "input_for", "is_picture"]

_FEWEST_CELLS = 64  # on fewer, dense layers learn as well as convolutions, and many times faster
_WIDEST_TABLE = 64  # two axes of which one is shorter than this may be rows by features


def input_for(part: Part, model: ModelConfig) -> Input:
    if part.categorical:
        return Input("categories")
    if chosen := chosen_kinds(model).get(part.key):
        return input_of_kind(part, chosen)
    if model.input_version == 1 or model.encoder:  # a user's encoder gets the first version's scaling
        return stored_inputs.first_version(part)
    if model.input_version == 2:
        return stored_inputs.second_version(part)
    if not _is_grid(part):
        return input_of_kind(part, "vector")
    # Pictures are standardised too, since a space of bytes does not say whether they are brightness or small codes.
    how = input_of_kind(part, "grid")
    pixels = has_narrow_range(part) and (len(part.shape) > 2 or min(how.sides) >= _WIDEST_TABLE)
    return dataclasses.replace(how, by_channel=how.by_channel or (pixels and is_picture(how)))


def chosen_kinds(model: ModelConfig) -> dict[str, str]:
    chosen = {"vector": model.vectors, "image": model.images, "grid": model.grids}
    return {key: kind for kind, keys in chosen.items() for key in keys}


def is_picture(how: Input) -> bool:
    """Whether it goes through `model.image_encoder`."""
    return len(how.sides) == 2 and min(how.sides) >= SMALLEST_PICTURE


def _is_grid(part: Part) -> bool:
    sides, narrow = sides_of(part), has_narrow_range(part)
    if len(sides) not in (2, 3) or math.prod(sides) < _FEWEST_CELLS:
        return False
    if len(part.shape) > 2:
        return min(sides) >= (5 if narrow else 16)
    oblong_floats = part.dtype.kind == "f" and sides[0] != sides[1]
    return min(sides) >= (16 if narrow and not oblong_floats else _WIDEST_TABLE)

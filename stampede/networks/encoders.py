"""From the parts of an observation to one feature vector."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from stampede.envs.spec import Part, categories
from stampede.tensors import Tensors

_SMALLEST_GRID = 5  # an array with a shorter side is flattened
_SMALLEST_PICTURE = 36  # the Nature CNN needs this many pixels a side


class Encoder(nn.Module):
    """Gives each part the encoder that fits its space, and joins the results. [B, ...] -> [B, features]."""

    def __init__(self, parts: Sequence[Part], frames: int) -> None:
        super().__init__()
        self.keys = [part.key for part in parts]
        self.parts = nn.ModuleList(_encoder_for(part, frames) for part in parts)

    def forward(self, obs: Tensors) -> Tensor:
        features = [encode(obs[key]) for key, encode in zip(self.keys, self.parts, strict=True)]
        return features[0] if len(features) == 1 else torch.cat(features, dim=-1)


class OneHot(nn.Module):
    def __init__(self, part: Part) -> None:
        super().__init__()
        starts, sizes = categories(part.space)
        # Output j is 1 if element `element[j]` of the part has the value `value[j]`.
        element = np.repeat(np.arange(len(sizes)), sizes)
        value = np.concatenate([start + np.arange(size) for start, size in zip(starts, sizes, strict=True)])
        self.elements = len(sizes)
        self.element = nn.Buffer(torch.tensor(element), persistent=False)
        self.value = nn.Buffer(torch.tensor(value), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        frames = x.reshape(x.shape[0], -1, self.elements)
        return (frames[..., self.element] == self.value).flatten(1).float()


class Flat(nn.Module):
    def __init__(self, part: Part) -> None:
        super().__init__()
        self.scale = _scale(part) if part.dtype == np.uint8 else 1.0  # floats are the normaliser's

    def forward(self, x: Tensor) -> Tensor:
        x = x.reshape(x.shape[0], -1).float()
        return x if self.scale == 1 else x * self.scale


class Convolutions(nn.Module):
    """For images and volumes, with channels first, last or absent. Stacked frames become channels."""

    def __init__(self, part: Part, frames: int) -> None:
        super().__init__()
        self.shape = (frames, *part.shape)
        self.channels_last, self.grid = grid_of(part.shape)
        self.scale = _scale(part)
        channels = math.prod(self.shape) // math.prod(self.grid)
        self.layers = nn.Sequential()
        for width, kernel, stride, padding in _layer_sizes(self.grid):
            convolution = nn.Conv3d if len(self.grid) == 3 else FoldedConv2d if stride == 4 else nn.Conv2d
            self.layers.extend([convolution(channels, width, kernel, stride, padding), nn.ReLU()])
            channels = width

    def forward(self, x: Tensor) -> Tensor:
        x = x.reshape(-1, *self.shape)
        if self.channels_last:
            x = x.movedim(-1, 2)
        x = x.reshape(x.shape[0], -1, *self.grid)
        if len(self.grid) == 2:
            x = x.contiguous(memory_format=torch.channels_last)
        return self.layers(x.float() * self.scale).flatten(1)


class FoldedConv2d(nn.Conv2d):
    """A picture has too few channels for a GPU's bfloat16 kernels, and the others are ten times slower."""

    def forward(self, x: Tensor) -> Tensor:
        return self.folded(x) if x.is_cuda else super().forward(x)

    def folded(self, x: Tensor) -> Tensor:
        """The same unpadded convolution, with each stride's square of pixels moved into the channels."""
        side = self.stride[0]
        whole = x[..., : x.shape[-2] // side * side, : x.shape[-1] // side * side]
        folded = nn.functional.pixel_unshuffle(whole, side).contiguous(memory_format=torch.channels_last)
        return nn.functional.conv2d(folded, nn.functional.pixel_unshuffle(self.weight, side), self.bias)


def grid_of(shape: tuple[int, ...]) -> tuple[bool, tuple[int, ...]]:
    """Whether an array's channels come last, and its spatial axes.

    Channels are the shorter of the first and the last axis. Two axes have none, nor do three whose
    shorter end is no shorter than the middle (a cube) or longer than 16.
    """
    if len(shape) <= 2 or (len(shape) == 3 and min(shape[0], shape[2]) >= min(shape[1], 17)):
        return False, shape
    return (True, shape[:-1]) if shape[-1] < shape[0] else (False, shape[1:])


def is_flat(part: Part) -> bool:
    """Whether `part` is a plain vector of numbers: neither categories nor an image or a volume."""
    grid = grid_of(part.shape)[1]
    return not part.categorical and (len(grid) not in (2, 3) or min(grid) < _SMALLEST_GRID)


def _encoder_for(part: Part, frames: int) -> nn.Module:
    if part.categorical:
        return OneHot(part)
    return Flat(part) if is_flat(part) else Convolutions(part, frames)


def _layer_sizes(grid: tuple[int, ...]) -> list[tuple[int, int, int, int]]:
    """(width, kernel, stride, padding) of each layer."""
    if len(grid) == 2 and min(grid) >= _SMALLEST_PICTURE:
        return [(32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0)]  # Mnih et al. 2015
    halvings = max(1, math.ceil(math.log2(max(grid) / 6)))
    return [(16, 3, 1, 1)] + [(32, 3, 2, 1)] * halvings


def _scale(part: Part) -> float:
    """Brings a part that is bounded like pixels, or is stored in bytes, into [0, 1]."""
    space = part.space
    if not isinstance(space, spaces.Box):
        return 1.0
    pixels = (space.low == 0).all() and (space.high == 255).all()
    return 1 / max(float(space.high.max()), 1.0) if pixels or part.dtype == np.uint8 else 1.0

"""From the parts of an observation to one feature vector."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from stampede.envs.spec import Part, categories
from stampede.envs.steps.goals import DESIRED
from stampede.networks.config import ModelConfig
from stampede.networks.gpu_layers import FoldedConv2d, PooledConv2d
from stampede.networks.inputs import Input, input_for, is_picture
from stampede.tensors import Tensors

_POOLED_SIDE = 6


class Encoder(nn.Module):
    """Gives each part the encoder that fits its space, and joins the results. [B, ...] -> [B, features]."""

    def __init__(self, parts: Sequence[Part], frames: int, model: ModelConfig | None = None) -> None:
        super().__init__()
        self.keys = [part.key for part in parts]
        self.parts = nn.ModuleList(_encoder_for(part, frames, model or ModelConfig()) for part in parts)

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
    def __init__(self, how: Input) -> None:
        super().__init__()
        self.how = how

    def forward(self, x: Tensor) -> Tensor:
        return _scaled(x.reshape(x.shape[0], -1), self.how)


class GoalDifference(Flat):
    """Adds each element's size. A goal's worth follows the distance to it, which a network is slow to work out."""

    def forward(self, x: Tensor) -> Tensor:
        difference = super().forward(x)
        return torch.cat([difference, difference.abs()], -1)


class Convolutions(nn.Module):
    """For images, grids and volumes, with channels first, last or absent. Stacked frames become channels."""

    def __init__(self, part: Part, how: Input, frames: int, model: ModelConfig) -> None:
        super().__init__()
        self.shape, self.how = (frames, *part.shape), how
        self.padding = (0, 0, 0, 0)
        channels = math.prod(self.shape) // math.prod(how.sides)
        if how.kind == "board":
            self.layers = _board_cnn([channels, *model.board])
        elif not is_picture(how):
            self.layers = _small_cnn(channels, how.sides)
        elif model.image_encoder == "impala":
            self.layers = _impala_resnet(channels, how.sides, model.impala_width)
        else:
            self.layers, self.padding = _nature_cnn(channels), model.part(nature_padding)(how.sides)
        if width := model.bottleneck:
            linear = nn.Linear(self(torch.zeros(self.shape)).shape[1], width)
            self.layers.extend([nn.Flatten(), linear, nn.LayerNorm(width, elementwise_affine=False), nn.Tanh()])

    def forward(self, x: Tensor) -> Tensor:
        axes = tuple(2 + axis for axis in self.how.channel_axes)
        x = x.reshape(-1, *self.shape).movedim(axes, tuple(range(2, 2 + len(axes))))
        x = x.reshape(x.shape[0], -1, *self.how.sides)
        if any(self.padding):
            x = nn.functional.pad(x, self.padding)
        if len(self.how.sides) == 2:
            x = x.contiguous(memory_format=torch.channels_last)
        return self.layers(_scaled(x, self.how)).flatten(1)


class Residual(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(
            nn.ReLU(), nn.Conv2d(width, width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, width, 3, padding=1)
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def nature_padding(sides: tuple[int, ...]) -> tuple[int, int, int, int]:
    """Pads each side to 4 + 8k pixels. The Nature CNN's strides would skip the last rows and columns of others."""
    return 0, (4 - sides[1]) % 8, 0, (4 - sides[0]) % 8


def _encoder_for(part: Part, frames: int, model: ModelConfig) -> nn.Module:
    how = input_for(part, model)
    if how.kind == "categories":
        return OneHot(part)
    if how.kind != "vector":
        return Convolutions(part, how, frames, model)
    return GoalDifference(how) if model.relative_goals and part.path == (DESIRED,) else Flat(how)


def _scaled(x: Tensor, how: Input) -> Tensor:
    """Multiplies images and raw bytes by their scale. Bytes that have been standardised arrive as floats."""
    raw = how.kind == "image" or x.dtype == torch.uint8
    return x.float() * how.scale if raw and how.scale != 1 else x.float()


def _nature_cnn(channels: int) -> nn.Sequential:
    """Mnih et al. 2015."""
    convolutions = FoldedConv2d(channels, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3)
    return nn.Sequential(*(layer for convolution in convolutions for layer in (convolution, nn.ReLU())))


def _impala_resnet(channels: int, sides: tuple[int, ...], multiplier: int) -> nn.Sequential:
    """Espeholt et al. 2018, with the last pooling of Clark et al. 2024, which keeps the next layer small."""
    layers = nn.Sequential()
    for width in (16 * multiplier, 32 * multiplier, 32 * multiplier):
        # Stored weights are named by their layer's number, in which the pooling has a place of its own.
        layers.extend([PooledConv2d(channels, width), nn.Identity(), Residual(width), Residual(width)])
        channels = width
    height, width = (math.ceil(side / 8 / _POOLED_SIDE) for side in sides)
    return layers.extend([nn.ReLU(), nn.MaxPool2d((height, width), ceil_mode=True)])


def _board_cnn(widths: list[int]) -> nn.Sequential:
    """A stride would lose the exact cell, on which a move depends."""
    convolutions = (nn.Conv2d(*pair, 3, padding=1) for pair in itertools.pairwise(widths))
    return nn.Sequential(*(layer for convolution in convolutions for layer in (convolution, nn.ReLU())))


def _small_cnn(channels: int, sides: tuple[int, ...]) -> nn.Sequential:
    convolution = nn.Conv3d if len(sides) == 3 else nn.Conv2d
    layers = nn.Sequential(convolution(channels, 16, 3, 1, 1), nn.ReLU())
    for halving in range(max(1, math.ceil(math.log2(max(sides) / _POOLED_SIDE)))):
        layers.extend([convolution(32 if halving else 16, 32, 3, 2, 1), nn.ReLU()])
    return layers

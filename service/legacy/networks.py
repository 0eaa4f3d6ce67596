"""How runs with `model.input_version` 1 and 2 read and scale observations, actions and rewards."""

import math

import torch
from gymnasium import spaces
from torch import Tensor, nn

from stampede.arrays import Array
from stampede.envs.spaces.actions import ActionTree
from stampede.envs.spec import Part
from stampede.networks.inputs import SMALLEST_PICTURE, Input, has_narrow_range, input_of_kind, range_of, sides_of
from stampede.networks.normalizer import ObservationNormalizer
from stampede.tensors import Tensors


def input_v2(part: Part) -> Input:
    sides, narrow = sides_of(part), has_narrow_range(part)
    table = len(part.shape) == 2 and part.dtype.kind == "f" and sides[0] != sides[1] and min(sides) < 64
    if len(sides) not in (2, 3) or math.prod(sides) < 64 or table:
        return input_of_kind(part, "vector")
    if narrow and min(sides) >= SMALLEST_PICTURE and range_of(part) in ((0, 255), (0, 1), (-1, 1)):
        return input_of_kind(part, "image")
    if len(part.shape) > 2:
        return input_of_kind(part, "grid" if min(sides) >= (5 if narrow else 16) else "vector")
    return input_of_kind(part, "grid" if min(sides) >= 16 and (narrow or sides[0] == sides[1]) else "vector")


class ActionTreeV2(ActionTree):
    linear_reach = math.inf


class ActionTreeV1(ActionTreeV2):
    @staticmethod
    def has_both_bounds(box: spaces.Box) -> Array:
        """The last value of an integer type counts as a bound."""
        return (box.low.astype(float) > -1e30) & (box.high.astype(float) < 1e30)


class NormalizerV2(ObservationNormalizer):
    """Rounds values to float32 first. A feature that has hardly varied is centred, but keeps its unit."""

    sample_type, epsilon = torch.float32, 1e-16

    def standardise(self, x: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        varied = variance > 1e-12 * (mean.square() + 1e-4)
        variance = torch.where(varied, variance + self.epsilon, 1)
        return self.bounded(((x.float() - mean) * variance.rsqrt()).float())

    def bounded(self, z: Tensor) -> Tensor:
        linear = z.clamp(-5, 5)
        return linear + z.sign() * (z - linear).abs().log1p()


class NormalizerV1(NormalizerV2):
    epsilon = 1e-8

    def bounded(self, z: Tensor) -> Tensor:
        return z.clamp(-10, 10)


class RootMeanSquare(nn.Module):
    """Divides rewards by the root mean square of all that were drawn, or by a tenth of the largest if that is more."""

    def __init__(self) -> None:
        super().__init__()
        # Not scalars: torch.compile can take a float64 scalar for a Python number, and drop changes to it.
        self.count = nn.Buffer(torch.zeros(1, dtype=torch.float64))
        self.square = nn.Buffer(torch.zeros(1, dtype=torch.float64))
        self.largest = nn.Buffer(torch.zeros(1, dtype=torch.float64))

    def normalize(self, batch: Tensors) -> tuple[Tensors, Tensors]:
        size = torch.where(batch["mask"], batch["reward"], 0).abs().double()
        sound = size.sum().isfinite()  # or the update is skipped, and must leave no trace
        size = torch.where(sound, size, 0)
        self.count.add_(batch["mask"].sum() * sound)
        self.square.add_(size.square().sum())
        self.largest.copy_(torch.maximum(self.largest, size.amax()))
        scale = torch.maximum((self.square / self.count.clamp(min=1)).sqrt(), self.largest / 10)
        scale = torch.where(scale > 0, scale, 1).float()
        return batch | {"reward": batch["reward"] / scale}, {"reward_scale": scale[0]}

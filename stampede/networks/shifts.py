"""Random shifts, with which a critic cannot learn pictures by heart (Kostrikov et al. 2021)."""

import torch
from torch import Tensor

from stampede.capture.graph import Speedups
from stampede.envs.spec import Spec
from stampede.networks.config import ModelConfig
from stampede.networks.inputs import input_for, is_picture
from stampede.tensors import Tensors


class RandomShifts:
    """Moves each picture of a batch of slices by up to `most` pixels along both sides, and repeats its edge.

    Stacked frames move together, and s and s' apart.
    """

    def __init__(self, spec: Spec, model: ModelConfig, most: int, speedups: Speedups) -> None:
        self.most, self._shift = most, speedups.compile(self.shift)
        self.sides = {  # for each picture, the two axes without channels, counted from the end
            part.key: [axis - len(part.shape) for axis in range(len(part.shape)) if axis not in how.channel_axes]
            for part in spec.all_parts
            if most and is_picture(how := input_for(part, model))
        }

    def __call__(self, batch: Tensors) -> Tensors:
        if not self.sides:
            return batch
        step = batch["step"]
        offsets = torch.randint(-self.most, self.most + 1, (2, *step.shape), device=step.device)
        return batch | self._shift({key: batch[key] for key in self.sides}, offsets)

    def shift(self, pictures: Tensors, offsets: Tensor) -> Tensors:
        """`offsets` are [side, B, time]."""
        shifted = {}
        for key, x in pictures.items():
            for axis, offset in zip(self.sides[key], offsets, strict=True):
                places = torch.arange(x.shape[axis], device=x.device).view(-1, *[1] * (-axis - 1))
                source = places + offset.view(*offset.shape, *[1] * (x.ndim - 2))
                x = x.gather(axis, source.clamp(0, len(places) - 1).expand_as(x))
            shifted[key] = x
        return shifted

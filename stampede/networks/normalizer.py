"""Running statistics for normalisation. They are buffers of the policy, so they travel and are saved with it."""

from typing import Any

import torch
from torch import Tensor, nn

from stampede.envs.spec import Spec
from stampede.networks.encoders import is_flat
from stampede.tensors import Tensors

_CLIP = 10.0  # standard deviations


class Moments(nn.Module):
    """The mean and variance of all samples so far (Chan et al. 1979). Before the first: 0 and 1."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.zeros((), dtype=torch.float64))
        self.mean = nn.Buffer(torch.zeros(shape, dtype=torch.float64))
        self.variance = nn.Buffer(torch.ones(shape, dtype=torch.float64))

    def add(self, samples: Tensor, counted: Tensor) -> None:
        """samples [N, *shape]; only those where `counted` [N] is set."""
        weight = counted.double().view(-1, *[1] * self.mean.ndim)
        self.count.add_(weight.sum())
        total = self.count.clamp(min=1)
        offset = samples.double() - self.mean
        shift = (weight * offset).sum(0) / total
        spread = (weight * (offset.square() - self.variance)).sum(0) / total
        self.mean.add_(shift)
        self.variance.add_(spread - shift.square()).clamp_(min=0)

    def scale(self, x: Tensor) -> Tensor:
        """What has never varied is left at its size: the least change in it would otherwise look enormous."""
        varied = self.variance > 1e-12 * (self.mean.square() + 1e-4)
        return (x * torch.where(varied, self.variance + 1e-8, 1).rsqrt()).clamp(-_CLIP, _CLIP).float()

    def standardise(self, x: Tensor) -> Tensor:
        return self.scale(x - self.mean)


class ObservationNormalizer(nn.Module):
    """Standardises the parts that are vectors of floats. Categories, bytes, images and volumes pass as they are."""

    def __init__(self, spec: Spec, enabled: bool) -> None:
        super().__init__()
        parts = [part for part in spec.all_parts if enabled and is_flat(part) and part.dtype.kind == "f"]
        self.keys = [part.key for part in parts]
        self.moments = nn.ModuleList(Moments(part.shape) for part in parts)

    def forward(self, obs: Tensors) -> Tensors:
        return obs | {key: moments.standardise(obs[key]) for key, moments in self._by_key() if key in obs}

    def add(self, frames: Tensors, counted: Tensor) -> None:
        """Single frames, [..., *shape], where `counted` [...] is set."""
        for key, moments in self._by_key():
            moments.add(frames[key].flatten(0, counted.ndim - 1), counted.flatten())

    def _by_key(self) -> list[tuple[str, Any]]:
        return list(zip(self.keys, self.moments, strict=True))

"""Running statistics for normalisation. They are buffers, so they travel and are saved with their module."""

from typing import Any

import torch
from torch import Tensor, nn

from stampede.envs.spec import Spec
from stampede.networks.config import ModelConfig
from stampede.networks.inputs import input_for
from stampede.tensors import Tensors

_LINEAR = 5.0  # standard deviations, beyond which a standardised value grows only by its logarithm
_CLIP = 10.0  # standard deviations, at which `model.input_version=1` clips instead
_ORDINARY = 10.0  # standard deviations; a sample this near the mean is never an outlier
_FAR = 100.0  # standard deviations; a sample beyond this is an outlier, unless most of its batch is there too
_TAIL = 0.01  # the share of a batch, at either end, that does not count toward its range
_RANKED = 127  # about so many samples of a batch give its quartiles
_CELLS = 16  # how many of a grid's cells count toward its channels' statistics
_PRIME = 1_000_003  # the stride between those cells, which reaches all of them evenly
_LARGEST_REWARD = 10.0


class Moments(nn.Module):
    """The mean and variance of all samples so far (Chan et al. 1979). Before the first: 0 and 1."""

    def __init__(self, shape: tuple[int, ...], epsilon: float = 1e-8) -> None:
        super().__init__()
        self.epsilon = epsilon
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
        spread = (weight * offset.square()).sum(0) / total
        self.mean.add_(shift)
        self.variance.mul_(1 - weight.sum() / total).add_(spread - shift.square()).clamp_(min=0)

    def without_bursts(self, samples: Tensor, counted: Tensor) -> Tensor:
        """Clamps samples that are `_FAR` from the mean to `_ORDINARY`, unless they are most of their batch.

        Until there are statistics, the batch's median and interquartile range stand in for them.
        """
        ordered = samples[:: max(1, len(samples) // _RANKED)].double().sort(0).values
        lower, median, upper = (ordered[len(ordered) * quarter // 4] for quarter in (1, 2, 3))
        known = self.varied & (self.count > 0)
        mean, std = torch.where(known, self.mean, median), torch.where(known, self.variance.sqrt(), upper - lower)
        far = ((samples - mean).abs() > _FAR * std) & _varies(mean, std.square())
        far = far & counted.view(-1, *[1] * self.mean.ndim)
        burst = far & (2 * far.sum(0) < counted.sum())
        return torch.where(burst, mean + (samples - mean).sign() * _ORDINARY * std, samples)

    def winsorized(self, samples: Tensor, counted: Tensor) -> Tensor:
        """Clamps each feature to its batch's range without the tails, widened by three times that range on each side.

        No bound comes nearer to the running mean than `_ORDINARY` standard deviations.
        """
        last, most = (counted.sum() - 1).clamp(min=0), min(len(samples), int(len(samples) * _TAIL) + 2)
        tail = torch.minimum((last * _TAIL).ceil().long(), last // 4)
        ends = torch.where(counted.view(-1, *[1] * self.mean.ndim), torch.stack([-samples, samples]), -torch.inf)
        ends = ends.topk(most, 1).values.index_select(1, tail[None])[:, 0].double().nan_to_num(0, 0, 0)
        low, high = -ends[0], ends[1]
        low, high, reach = low - 3 * (high - low), high + 3 * (high - low), _ORDINARY * self.variance.sqrt()
        low = torch.where(self.count > 0, torch.minimum(low, self.mean - reach), low)
        high = torch.where(self.count > 0, torch.maximum(high, self.mean + reach), high)
        return samples.double().clamp(low, high)

    @property
    def varied(self) -> Tensor:
        return _varies(self.mean, self.variance)

    def standardise(self, x: Tensor) -> Tensor:
        """What has never varied is left at its size: the least change in it would otherwise look enormous."""
        return ((x - self.mean) * torch.where(self.varied, self.variance + self.epsilon, 1).rsqrt()).float()

    def scale(self, x: Tensor, least: Tensor | float = 0) -> Tensor:
        """`x` over the spread, which counts as at least `least` and a tenth of the mean. Nothing is clipped."""
        square = (self.variance + self.mean.square() / 100).clamp(min=least**2)
        return (x * torch.where(square > 0, square, 1).rsqrt()).float()


def _varies(mean: Tensor, variance: Tensor) -> Tensor:
    """By more than rounding."""
    return variance > 1e-12 * (mean.square() + 1e-4)


class ObservationNormalizer(nn.Module):
    """Standardises the parts that `input_for` says. The others pass as they are."""

    def __init__(self, spec: Spec, enabled: bool, model: ModelConfig | None = None) -> None:
        super().__init__()
        model = model or ModelConfig()
        self.parts = [
            (part, how) for part in spec.all_parts if enabled and (how := input_for(part, model)).standardised
        ]
        self.keys, self.clips = [part.key for part, _ in self.parts], model.input_version == 1
        shapes = (
            tuple(n if axis in how.channel_axes or not how.by_channel else 1 for axis, n in enumerate(part.shape))
            for part, how in self.parts
        )
        self.moments = nn.ModuleList(Moments(shape, 1e-8 if self.clips else 1e-16) for shape in shapes)
        self.farthest = nn.Buffer(torch.zeros(len(self.parts)), persistent=False)
        """For each part, the most standard deviations by which a sample has missed the mean."""

    def forward(self, obs: Tensors) -> Tensors:
        by_key: Any = zip(self.keys, self.moments, strict=True)
        return obs | {key: self._bounded(moments.standardise(obs[key])) for key, moments in by_key if key in obs}

    def add(self, frames: Tensors, counted: Tensor) -> None:
        """Single frames, [..., *shape], where `counted` [...] is set. Outliers count only as far as is plausible."""
        for index, (part, how) in enumerate(self.parts):
            moments: Any = self.moments[index]
            samples, weight = frames[part.key].flatten(0, counted.ndim - 1).float(), counted.flatten()
            if how.by_channel:
                axes = [1 + axis for axis in how.channel_axes]
                cells = samples.movedim(axes, list(range(-len(axes), 0))).flatten(1, len(how.sides))
                place = torch.arange(len(cells) * _CELLS, device=cells.device).view(-1, _CELLS)
                cells = cells[place // _CELLS, place * _PRIME % cells.shape[1]]
                samples, weight = (
                    cells.reshape(-1, *moments.mean.shape),
                    weight[:, None].expand(cells.shape[:2]).flatten(),
                )
            moments.add(moments.winsorized(moments.without_bursts(samples, weight), weight), weight)
            distance = torch.where(moments.varied, moments.standardise(samples).abs(), 0)
            self.farthest[index] = torch.maximum(self.farthest[index], distance.amax())

    def _bounded(self, z: Tensor) -> Tensor:
        """Keeps an outlier from swamping the network, and large values in their order."""
        if self.clips:
            return z.clamp(-_CLIP, _CLIP)
        linear = z.clamp(-_LINEAR, _LINEAR)
        return linear + z.sign() * (z - linear).abs().log1p()


class RewardNormalizer(nn.Module):
    """For off-policy learning: divides rewards by the root mean square of all that were drawn so far.

    Where rewards are rare, it divides by more, so that none is larger than 10. Nothing is clipped.
    """

    def __init__(self, enabled: bool) -> None:
        super().__init__()
        self.enabled = enabled
        # Not scalars: torch.compile can take a float64 scalar for a Python number, and drop changes to it.
        self.count = nn.Buffer(torch.zeros(1, dtype=torch.float64), persistent=enabled)
        self.square = nn.Buffer(torch.zeros(1, dtype=torch.float64), persistent=enabled)
        self.largest = nn.Buffer(torch.zeros(1, dtype=torch.float64), persistent=enabled)

    def normalize(self, batch: Tensors) -> tuple[Tensors, Tensors]:
        """Counts a batch's rewards. Returns the batch with them divided, and the divisor as a metric."""
        if not self.enabled:
            return batch, {}
        size = torch.where(batch["mask"], batch["reward"], 0).abs().double()
        sound = size.sum().isfinite()  # or the update is skipped, and must leave no trace
        size = torch.where(sound, size, 0)
        self.count.add_(batch["mask"].sum() * sound)
        self.square.add_(size.square().sum())
        self.largest.copy_(torch.maximum(self.largest, size.amax()))
        scale = torch.maximum((self.square / self.count.clamp(min=1)).sqrt(), self.largest / _LARGEST_REWARD)
        scale = torch.where(scale > 0, scale, 1).float()
        return batch | {"reward": batch["reward"] / scale}, {"reward_scale": scale[0]}

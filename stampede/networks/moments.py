"""Running means and variances. They are buffers, so they travel and are saved with their module."""

import torch
from torch import Tensor, nn

FAR = 10.0
"""A value is an outlier if it lies more than this many times as far out as the others do."""

_RANKED = 2048  # about this many samples of a batch give its median


class Moments(nn.Module):
    """The mean and variance of all samples so far (Chan et al. 1979). Before the first, they are 0 and 1.

    A feature that has never changed has a variance of exactly 0. With `counts_each`, each feature has samples of its
    own, and what says which are counted has the samples' shape.
    """

    def __init__(self, shape: tuple[int, ...], counts_each: bool = False) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.zeros(shape if counts_each else (), dtype=torch.float64))
        self.mean = nn.Buffer(torch.zeros(shape, dtype=torch.float64))
        self.variance = nn.Buffer(torch.ones(shape, dtype=torch.float64))
        # If all of a feature's deviations from its median have had one size so far, this is that size, and otherwise
        # NaN. Such a deviation counts as a glitch once much smaller ones occur.
        self.only_distance = nn.Buffer(torch.full_like(self.mean, torch.nan), persistent=False)

    def add(self, samples: Tensor, counted: Tensor) -> None:
        """Adds those of `samples` [N, *shape] where `counted` [N] is set."""
        # The first batch is measured from one of its own samples, so that a large offset costs no digits.
        places = torch.arange(len(samples), device=samples.device).view(-1, *[1] * self.mean.ndim)
        place = torch.where(self._per_sample(counted), places, 0).amax(0)  # a compiled argmax is far slower
        sample = samples.gather(0, place.expand_as(samples[:1]))[0]
        self.mean.copy_(torch.where((self.count == 0) & counted.any(0), sample, self.mean))
        offset = torch.where(self._per_sample(counted), samples - self.mean, 0)
        self.count.add_(counted.sum(0))
        total = self.count.clamp(min=1)
        shift, spread = offset.sum(0) / total, offset.square().sum(0) / total
        self.mean.add_(shift)
        self.variance.mul_(1 - counted.sum(0) / total).add_(spread - shift.square()).clamp_(min=0)

    def add_winsorized(self, samples: Tensor, counted: Tensor) -> None:
        """First clamps each feature to `FAR` standard deviations, or to `FAR` times its median distance in this batch
        if that is more. A glitch then moves the statistics little, and a lasting change is followed at once.

        Until a feature has a spread to go by, distances are from the batch's median. Distances of 0 are left out, so
        that a feature which is seldom set still has a scale.
        """
        stride = len(samples) // _RANKED | 1  # an even stride might pick the same few lanes at every step
        some = torch.where(self._per_sample(counted)[::stride], samples[::stride].double(), torch.nan)
        has_spread = self.varied & self.only_distance.isnan()
        centre = torch.where(has_spread, self.mean, some.nanmedian(0).values.nan_to_num(0))
        distance = (some - centre).abs().nan_to_num(0)
        usual = torch.where(distance > 0, distance, torch.nan).nanmedian(0).values

        was_glitch = FAR * usual < self.only_distance
        self.mean.copy_(torch.where(was_glitch, centre, self.mean))
        self.variance.masked_fill_(was_glitch, 0)
        usual = torch.where(has_spread, usual.fmax(self.std), usual.fmin(self.only_distance))
        self.only_distance.copy_(torch.where(has_spread | (distance.amax(0) > usual), torch.nan, usual))
        reach = FAR * usual.nan_to_num(torch.inf)
        self.add(samples.double().clamp(centre - reach, centre + reach), counted)

    def restart_if(self, condition: Tensor) -> None:
        """If `condition` is set, the next samples replace all earlier ones."""
        self.count.masked_fill_(condition, 0)

    @property
    def std(self) -> Tensor:
        return self.variance.sqrt()

    @property
    def varied(self) -> Tensor:
        return (self.variance > 0) & (self.count > 0)

    def _per_sample(self, counted: Tensor) -> Tensor:
        return counted.view(*counted.shape, *[1] * (self.mean.ndim - self.count.ndim))

"""Action distributions that can be captured: no argument checks, no host reads, no Python floats as bounds.

Each turns a network's outputs, [..., width], into actions in its own coordinates, [..., d], which are what
is stored and scored. `command` turns those into the environment's units, so clipping never reaches a log-prob.
"""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn import functional

from stampede.envs.spec import Space, categories
from stampede.errors import BadInput
from stampede.networks.per_agent import own

_IMPOSSIBLE = -1e9  # a logit; unlike -inf it gives 0 * log 0 = 0
_HALF_LOG_2_PI = math.log(2 * math.pi) / 2
_EDGE = 1e-6  # Beta draws keep this far from 0 and 1, where the log-prob is infinite
_UNBOUNDED = 1e30  # some environments write the largest float for "no bound"
_LARGEST_WHOLE = 2**53  # that float64 holds exactly


class Distribution(nn.Module, ABC):
    width: int

    def complete(self, outputs: Tensor, agent: Tensor | None) -> Tensor:
        """Adds the distribution's own parameters, if it has any. The methods below take the result."""
        return outputs

    @abstractmethod
    def sample(self, outputs: Tensor, mask: Tensor | None) -> Tensor: ...

    @abstractmethod
    def best(self, outputs: Tensor, mask: Tensor | None) -> Tensor: ...

    @abstractmethod
    def log_prob(self, outputs: Tensor, mask: Tensor | None, action: Tensor) -> Tensor: ...

    @abstractmethod
    def entropy(self, outputs: Tensor, mask: Tensor | None) -> Tensor: ...

    @abstractmethod
    def command(self, action: Tensor) -> Tensor: ...

    @abstractmethod
    def spread(self, action: Tensor, best: Tensor) -> Tensor:
        """How far a draw strayed from the best action: the share of unequal choices, or the mean distance."""


class Categorical(Distribution):
    """One independent choice for each element of a Discrete, MultiDiscrete or MultiBinary space."""

    def __init__(self, space: Space) -> None:
        super().__init__()
        starts, sizes = categories(space)
        self.shape, self.width = tuple(space.shape or ()), int(sizes.sum())
        # Lays the flat outputs out as [element, choice], padded to the largest number of choices.
        choice = np.arange(sizes.max())
        index = (sizes.cumsum() - sizes)[:, None] + np.minimum(choice, sizes[:, None] - 1)
        self.index = nn.Buffer(torch.tensor(index), persistent=False)
        self.exists = nn.Buffer(torch.tensor(choice < sizes[:, None]), persistent=False)
        self.starts = nn.Buffer(torch.tensor(starts), persistent=False)

    def sample(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        logits = self._logits(outputs, mask)
        return (logits + _gumbel(torch.rand_like(logits))).argmax(-1)

    def sample_with(self, outputs: Tensor, mask: Tensor | None, noise: Tensor) -> Tensor:
        """The sample that standard normal `noise` [..., width] gives."""
        return self.best(outputs + _gumbel(torch.special.ndtr(noise)), mask)

    def best(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        return self._logits(outputs, mask).argmax(-1)

    def log_prob(self, outputs: Tensor, mask: Tensor | None, action: Tensor) -> Tensor:
        return self._logits(outputs, mask).log_softmax(-1).gather(-1, action[..., None]).sum((-2, -1))

    def entropy(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        log_probs = self._logits(outputs, mask).log_softmax(-1)
        return -(log_probs.exp() * log_probs).sum((-2, -1))

    def command(self, action: Tensor) -> Tensor:
        return (action + self.starts).reshape(-1, *self.shape)

    def spread(self, action: Tensor, best: Tensor) -> Tensor:
        return (action != best).float().mean(-1)

    def _logits(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        if mask is not None:
            outputs = torch.where(mask, outputs, _IMPOSSIBLE)
        if len(self.index) == 1:
            return outputs[..., None, :]
        return torch.where(self.exists, outputs[..., self.index], _IMPOSSIBLE)


def _gumbel(uniform: Tensor) -> Tensor:
    return -(-uniform.clamp(1e-20, 1 - 1e-7).log()).log()


class Bounds(nn.Module):
    """Maps [-1, 1] onto each element of a Box that has both bounds; the others keep their own scale."""

    def __init__(self, space: spaces.Box, input_version: int = 2) -> None:
        super().__init__()
        low, high = (bound.ravel().astype(np.float64) for bound in (space.low, space.high))
        kind = np.dtype(space.dtype)
        self.whole = kind.kind != "f"
        # Gymnasium stores an infinite bound of whole numbers as the type's last value. Short types may mean theirs.
        open_ended = self.whole and kind.itemsize > 2 and input_version > 1
        widest = np.iinfo(kind.name).max if open_ended else _UNBOUNDED
        bounded = (low > -widest) & (high < widest)
        self.shape, self.size, self.finite = space.shape, len(low), bool(bounded.all())
        if self.whole:
            low, high = low.clip(min=-_LARGEST_WHOLE), high.clip(max=_LARGEST_WHOLE)
        # An element with one bound starts out around that bound, or around 0 if 0 is allowed.
        ends = np.where(bounded, [low, high], np.clip(0, low, high) + np.array([[-1], [1]]))
        dtype = torch.float64 if self.whole or kind == np.float64 else torch.float32

        def constant(values: Any) -> Tensor:
            return nn.Buffer(torch.tensor(values, dtype=dtype), persistent=False)

        self.low, self.high = constant(low), constant(high)
        self.centre, self.radius = constant(ends.mean(0)), constant((ends[1] - ends[0]) / 2)

    def forward(self, unit: Tensor) -> Tensor:
        command = (self.centre + self.radius * unit).clamp(self.low, self.high)
        return (command.round() if self.whole else command).reshape(-1, *self.shape)


class _Continuous(Distribution):
    def __init__(self, space: spaces.Box, needs_bounds: bool, input_version: int = 2) -> None:
        super().__init__()
        self.bounds = Bounds(space, input_version)
        self.size = self.bounds.size
        if needs_bounds and not self.bounds.finite:
            raise BadInput(f"tanh_normal and beta need finite action bounds, not {space}. Use normal.")

    def unit(self, action: Tensor) -> Tensor:
        return action

    def spread(self, action: Tensor, best: Tensor) -> Tensor:
        return (self.unit(action) - self.unit(best)).abs().mean(-1)

    def command(self, action: Tensor) -> Tensor:
        return self.bounds(self.unit(action))


class Normal(_Continuous):
    """Independent Gaussians, whose spread is learnt but does not depend on the observation."""

    def __init__(
        self, space: spaces.Box, std: float, copies: int, needs_bounds: bool = False, input_version: int = 2
    ) -> None:
        super().__init__(space, needs_bounds, input_version)
        self.width, self.copies = self.size, copies
        self.log_std = nn.Parameter(torch.full((copies * self.size,), math.log(std)))

    def complete(self, outputs: Tensor, agent: Tensor | None) -> Tensor:
        log_std = self.log_std if self.copies == 1 else own(self.log_std.view(self.copies, -1), agent)
        return torch.cat([outputs, log_std.expand_as(outputs)], -1)

    def sample(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        noise = torch.randn(*outputs.shape[:-1], self.size, dtype=outputs.dtype, device=outputs.device)
        return self.sample_with(outputs, mask, noise)

    def sample_with(self, outputs: Tensor, mask: Tensor | None, noise: Tensor) -> Tensor:
        mean, log_std = outputs.chunk(2, -1)
        return mean + log_std.exp() * noise

    def best(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        return outputs[..., : self.size]

    def log_prob(self, outputs: Tensor, mask: Tensor | None, action: Tensor) -> Tensor:
        mean, log_std = outputs.chunk(2, -1)
        return gaussian_log_prob((action - mean) / log_std.exp(), log_std)

    def entropy(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        return (outputs[..., self.size :] + 0.5 + _HALF_LOG_2_PI).sum(-1)


class TanhNormal(Normal):
    """tanh of a Gaussian. The action is kept from before the tanh, so its log-prob is finite even at +-1."""

    def __init__(self, space: spaces.Box, std: float, copies: int, input_version: int = 2) -> None:
        super().__init__(space, std, copies, True, input_version)

    def log_prob(self, outputs: Tensor, mask: Tensor | None, action: Tensor) -> Tensor:
        return super().log_prob(outputs, mask, action) - log_tanh_slope(action)

    def entropy(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        """An unbiased estimate from one draw: there is no closed form."""
        return super().entropy(outputs, mask) + log_tanh_slope(self.sample(outputs, mask))

    def unit(self, action: Tensor) -> Tensor:
        return action.tanh()


class Beta(_Continuous):
    """Independent Betas on [0, 1] with both concentrations above 1 (Chou et al. 2017)."""

    def __init__(self, space: spaces.Box, input_version: int = 2) -> None:
        super().__init__(space, True, input_version)
        self.width = 2 * self.size

    def sample(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        a, b = torch._standard_gamma(1 + functional.softplus(outputs)).chunk(2, -1)
        return (a / (a + b)).clamp(_EDGE, 1 - _EDGE)

    def best(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        """The mean. The mode jumps between the bounds while the distribution is nearly flat."""
        a, b = self._concentrations(outputs)
        return a / (a + b)

    def log_prob(self, outputs: Tensor, mask: Tensor | None, action: Tensor) -> Tensor:
        a, b = self._concentrations(outputs)
        return ((a - 1) * action.log() + (b - 1) * (-action).log1p() - _log_beta(a, b)).sum(-1)

    def entropy(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        a, b = self._concentrations(outputs)
        digammas = (a - 1) * a.digamma() + (b - 1) * b.digamma() - (a + b - 2) * (a + b).digamma()
        return (_log_beta(a, b) - digammas).sum(-1)

    def unit(self, action: Tensor) -> Tensor:
        return 2 * action - 1

    def _concentrations(self, outputs: Tensor) -> tuple[Tensor, ...]:
        return (1 + functional.softplus(outputs)).chunk(2, -1)


def distribution_for(space: Space, kind: str, std: float, copies: int = 1, input_version: int = 2) -> Distribution:
    if not isinstance(space, spaces.Box):
        return Categorical(space)
    if kind == "beta":
        return Beta(space, input_version)
    return (TanhNormal if kind == "tanh_normal" else Normal)(space, std, copies, input_version=input_version)


def gaussian_log_prob(distance: Tensor, log_std: Tensor) -> Tensor:
    """Of a point `distance` standard deviations from the mean, summed over the last axis."""
    return -(distance.square() / 2 + log_std + _HALF_LOG_2_PI).sum(-1)


def log_tanh_slope(x: Tensor) -> Tensor:
    """log(1 - tanh(x) ** 2), summed over the last axis, in a form that does not overflow."""
    return (2 * (math.log(2) - x - functional.softplus(-2 * x))).sum(-1)


def _log_beta(a: Tensor, b: Tensor) -> Tensor:
    return a.lgamma() + b.lgamma() - (a + b).lgamma()

"""Action distributions that can be captured: no argument checks, no host reads, no Python floats as bounds.

Each turns a network's outputs, [..., width], into draws, [..., elements], which are what PPO stores and scores.
`encoded` turns a draw into an encoded action, which is clipped only afterwards, so clipping never reaches a log-prob.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from stampede.envs.spaces.actions import ActionTree
from stampede.errors import BadInput
from stampede.networks.per_agent import own

IMPOSSIBLE = -1e9  # the logit of a masked choice; unlike -inf it gives 0 * log 0 = 0
_HALF_LOG_2_PI = math.log(2 * math.pi) / 2
_EDGE = 1e-6  # Beta draws keep this far from 0 and 1, where the log-prob is infinite


class Distribution(nn.Module, ABC):
    width: int
    takes_noise = True  # whether `sample` can be given its noise

    def complete(self, outputs: Tensor, agent: Tensor | None) -> Tensor:
        """Adds the distribution's own parameters, if it has any. The methods below take the result."""
        return outputs

    @abstractmethod
    def sample(self, outputs: Tensor, mask: Tensor | None, noise: Tensor | None = None) -> Tensor:
        """A fresh draw, or the one that standard normal `noise` [..., width] gives."""

    @abstractmethod
    def best(self, outputs: Tensor, mask: Tensor | None) -> Tensor: ...

    @abstractmethod
    def log_prob(self, outputs: Tensor, mask: Tensor | None, action: Tensor) -> Tensor: ...

    @abstractmethod
    def entropy(self, outputs: Tensor, mask: Tensor | None) -> Tensor: ...

    def encoded(self, action: Tensor) -> Tensor:
        return action

    def spread(self, action: Tensor, best: Tensor) -> Tensor:
        """How far a draw strayed from the best action: the mean distance, or the share of unequal choices."""
        return (self.encoded(action) - self.encoded(best)).abs().mean(-1)


class Categorical(Distribution):
    """Independent choices, each among as many values as `choices` gives for it."""

    def __init__(self, choices: Sequence[int]) -> None:
        super().__init__()
        sizes, self.width = np.array(choices), sum(choices)
        # Lays the flat outputs out as [element, choice], padded to the largest number of choices.
        choice = np.arange(sizes.max())
        index = (sizes.cumsum() - sizes)[:, None] + np.minimum(choice, sizes[:, None] - 1)
        self.index = nn.Buffer(torch.tensor(index), persistent=False)
        self.exists = nn.Buffer(torch.tensor(choice < sizes[:, None]), persistent=False)

    def sample(self, outputs: Tensor, mask: Tensor | None, noise: Tensor | None = None) -> Tensor:
        if noise is not None:
            return self.best(outputs + _gumbel(torch.special.ndtr(noise)), mask)
        logits = self.by_choice(outputs, mask)
        return (logits + _gumbel(torch.rand_like(logits))).argmax(-1)

    def best(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        return self.by_choice(outputs, mask).argmax(-1)

    def log_prob(self, outputs: Tensor, mask: Tensor | None, action: Tensor) -> Tensor:
        return self.by_choice(outputs, mask).log_softmax(-1).gather(-1, action[..., None]).sum((-2, -1))

    def entropy(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        log_probs = self.by_choice(outputs, mask).log_softmax(-1)
        return -(log_probs.exp() * log_probs).sum((-2, -1))

    def spread(self, action: Tensor, best: Tensor) -> Tensor:
        return (action != best).float().mean(-1)

    def by_choice(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        """[..., width] -> [..., choice, value], with `IMPOSSIBLE` for the values that are forbidden or do not exist."""
        if mask is not None:
            outputs = torch.where(mask, outputs, IMPOSSIBLE)
        if len(self.index) == 1:
            return outputs[..., None, :]
        return torch.where(self.exists, outputs[..., self.index], IMPOSSIBLE)


def _gumbel(uniform: Tensor) -> Tensor:
    return -(-uniform.clamp(1e-20, 1 - 1e-7).log()).log()


class Normal(Distribution):
    """Independent Gaussians, whose spread is learnt but does not depend on the observation."""

    def __init__(self, size: int, std: float, copies: int) -> None:
        super().__init__()
        self.size, self.width, self.copies = size, size, copies
        self.log_std = nn.Parameter(torch.full((copies * size,), math.log(std)))

    def complete(self, outputs: Tensor, agent: Tensor | None) -> Tensor:
        log_std = self.log_std if self.copies == 1 else own(self.log_std.view(self.copies, -1), agent)
        return torch.cat([outputs, log_std.expand_as(outputs)], -1)

    def sample(self, outputs: Tensor, mask: Tensor | None, noise: Tensor | None = None) -> Tensor:
        mean, log_std = outputs.chunk(2, -1)
        if noise is None:
            noise = torch.randn(mean.shape, dtype=mean.dtype, device=mean.device)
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

    def log_prob(self, outputs: Tensor, mask: Tensor | None, action: Tensor) -> Tensor:
        return super().log_prob(outputs, mask, action) - log_tanh_slope(action)

    def entropy(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        """An unbiased estimate from one draw: there is no closed form."""
        return super().entropy(outputs, mask) + log_tanh_slope(self.sample(outputs, mask))

    def encoded(self, action: Tensor) -> Tensor:
        return action.tanh()


class Beta(Distribution):
    """Independent Betas on [0, 1] with both concentrations above 1 (Chou et al. 2017)."""

    takes_noise = False

    def __init__(self, size: int) -> None:
        super().__init__()
        self.width = 2 * size

    def sample(self, outputs: Tensor, mask: Tensor | None, noise: Tensor | None = None) -> Tensor:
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

    def encoded(self, action: Tensor) -> Tensor:
        return 2 * action - 1

    def _concentrations(self, outputs: Tensor) -> tuple[Tensor, ...]:
        return (1 + functional.softplus(outputs)).chunk(2, -1)


class Joint(Distribution):
    """An action that has both choices and amounts, which are drawn independently. Its indices are floats."""

    def __init__(self, choices: Categorical, amounts: Distribution) -> None:
        super().__init__()
        self.choices, self.amounts = choices, amounts
        self.width, self.takes_noise = choices.width + amounts.width, amounts.takes_noise

    def complete(self, outputs: Tensor, agent: Tensor | None) -> Tensor:
        logits, others = self._split_outputs(outputs)
        return torch.cat([logits, self.amounts.complete(others, agent)], -1)

    def sample(self, outputs: Tensor, mask: Tensor | None, noise: Tensor | None = None) -> Tensor:
        logits, others = self._split_outputs(outputs)
        of_choices, of_amounts = (None, None) if noise is None else self._split_outputs(noise)
        return _joined(self.choices.sample(logits, mask, of_choices), self.amounts.sample(others, None, of_amounts))

    def best(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        logits, others = self._split_outputs(outputs)
        return _joined(self.choices.best(logits, mask), self.amounts.best(others, None))

    def log_prob(self, outputs: Tensor, mask: Tensor | None, action: Tensor) -> Tensor:
        (logits, others), (indices, amounts) = self._split_outputs(outputs), self._split_action(action)
        return self.choices.log_prob(logits, mask, indices) + self.amounts.log_prob(others, None, amounts)

    def entropy(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        logits, others = self._split_outputs(outputs)
        return self.choices.entropy(logits, mask) + self.amounts.entropy(others, None)

    def encoded(self, action: Tensor) -> Tensor:
        indices, amounts = self._split_action(action)
        return _joined(indices, self.amounts.encoded(amounts))

    def spread(self, action: Tensor, best: Tensor) -> Tensor:
        (indices, amounts), (best_indices, best_amounts) = self._split_action(action), self._split_action(best)
        return (self.choices.spread(indices, best_indices) + self.amounts.spread(amounts, best_amounts)) / 2

    def _split_outputs(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        return outputs[..., : self.choices.width], outputs[..., self.choices.width :]

    def _split_action(self, action: Tensor) -> tuple[Tensor, Tensor]:
        count = len(self.choices.index)
        return action[..., :count].long(), action[..., count:]


def distribution_for(tree: ActionTree, kind: str, std: float, copies: int = 1) -> Distribution:
    """`kind` and `std` are those of the amounts. With `copies`, that many agents each learn their own spread."""
    if not tree.amounts:
        return Categorical(tree.choices)
    if kind != "normal" and not tree.bounded.all():
        raise BadInput(f"tanh_normal and beta need finite action bounds, not {tree.space}. Use normal.")
    gaussian = TanhNormal if kind == "tanh_normal" else Normal
    amounts = Beta(tree.amounts) if kind == "beta" else gaussian(tree.amounts, std, copies)
    return Joint(Categorical(tree.choices), amounts) if tree.choices else amounts


def gaussian_log_prob(distance: Tensor, log_std: Tensor) -> Tensor:
    """The log-density of a point `distance` standard deviations from the mean, summed over the last axis."""
    return -(distance.square() / 2 + log_std + _HALF_LOG_2_PI).sum(-1)


def log_tanh_slope(x: Tensor) -> Tensor:
    """log(1 - tanh(x) ** 2), summed over the last axis, in a form that does not overflow."""
    return (2 * (math.log(2) - x - functional.softplus(-2 * x))).sum(-1)


def _joined(indices: Tensor, amounts: Tensor) -> Tensor:
    return torch.cat([indices.to(amounts.dtype), amounts], -1)


def _log_beta(a: Tensor, b: Tensor) -> Tensor:
    return a.lgamma() + b.lgamma() - (a + b).lgamma()

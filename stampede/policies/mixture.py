"""A Box policy that can copy logged actions with several modes, such as passing an obstacle on either side.

For each element of the action it learns the mean, and a few centres around it. A logged value pulls the nearest centre
toward itself (Rupprecht et al. 2017), and a centre's probability is the share of the values to which it is nearest.
The centres depend on the earlier elements (Uria et al. 2013), so that the elements of an action come from one mode.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from stampede.arrays import Arrays
from stampede.envs.spec import Spec
from stampede.losses import pick
from stampede.networks.config import ModelConfig
from stampede.networks.distributions import gaussian_log_prob
from stampede.policies.base import Decision
from stampede.policies.squashed import SquashedPolicy
from stampede.tensors import Tensors

_FOR_CLONING = ("mixture.", "given.")
_CENTRES, _HIDDEN = 8, 64
_PULL_ON_ALL = 0.001  # how hard a value pulls the other centres, so that an unused centre still moves
_LOG_WIDTH_RANGE = (-7.0, 0.0)
_LEAST_SPREAD = 1e-4
_LEAST_SHARE = 0.04  # a centre with a smaller probability may lie between two modes, and is never the best value
# A centre is the best value only if it is this many times as likely as the mean. With less, noisy actions that were
# clipped to a bound would pile up there and pass for a mode.
_MEAN_PREFERENCE = 5.0


class Mixture(NamedTuple):
    """The distribution of single elements of actions."""

    mean: Tensor  # [...]
    spread: Tensor  # [...], the mean distance from a value to the mean
    centres: Tensor  # [..., K]
    logits: Tensor  # [..., K]
    width: Tensor  # [...], the usual distance from a value to its nearest centre

    def best(self) -> Tensor:
        """The mean, unless the density is low there, as it is between two modes. Then the likeliest centre."""
        candidates, shares = torch.cat([self.mean[..., None], self.centres], -1), self.logits.softmax(-1)
        # A narrower kernel would see each centre as a mode of its own.
        bandwidth = 2 * self.width + self.spread / 5
        gaps = (candidates[..., None] - self.centres[..., None, :]) / bandwidth[..., None, None]
        density = (shares[..., None, :] * (-gaps.square() / 2).exp()).sum(-1)
        scores = torch.cat([_MEAN_PREFERENCE * density[..., :1], density[..., 1:] * (shares > _LEAST_SHARE)], -1)
        return pick(candidates, scores.argmax(-1))

    def sample(self) -> Tensor:
        return self.drawn_by(torch.rand_like(self.mean), torch.randn_like(self.mean))

    def drawn_by(self, uniform: Tensor, normal: Tensor) -> Tensor:
        index = (self.logits.softmax(-1).cumsum(-1)[..., :-1] < uniform[..., None]).sum(-1)
        return pick(self.centres, index) + self.width * normal

    def log_prob(self, value: Tensor) -> Tensor:
        distances = (value[..., None] - self.centres) / self.width[..., None]
        of_centres = gaussian_log_prob(distances[..., None], self.width.log()[..., None, None])
        return (self.logits.log_softmax(-1) + of_centres).logsumexp(-1)

    def loss(self, value: Tensor) -> Tensor:
        """The gradient for the logits is scaled by the width, or it would drown that of a mean with small errors."""
        squared, width = (self.centres - value[..., None]).square(), self.width.detach()
        least, nearest = squared.min(-1)
        distance = least.detach().sqrt()
        of_logits = -pick(self.logits.log_softmax(-1), nearest)
        of_width = self.width.log() * (width - distance) / (width + distance)
        return (least + _PULL_ON_ALL * squared.sum(-1)) / 2 + width * (of_logits + of_width - of_width.detach())


class MixtureHead(nn.Module):
    """Gives each element's mixture from the features, and from how far the earlier elements lie from their means."""

    def __init__(self, features: int, size: int) -> None:
        super().__init__()
        self.context = nn.Linear(features, _HIDDEN)
        self.of_element = nn.Parameter(0.3 * torch.randn(size, _HIDDEN))
        self.weight = nn.Parameter(torch.zeros(size, _HIDDEN, 2 * _CENTRES + 1))
        self.bias = nn.Parameter(torch.zeros(size, 2 * _CENTRES + 1))
        with torch.no_grad():  # the centres begin close together, as one mode around the mean
            self.bias[:, :_CENTRES] = torch.linspace(-0.5, 0.5, _CENTRES)

    def given(self, features: Tensor, mean: Tensor, spread: Tensor, action: Tensor) -> Mixture:
        """Each element's mixture, given the earlier elements of `action`. features [B, F], all else [B, d]."""
        added = ((action - mean) / spread).tanh()[..., None] * self.of_element
        hidden = (self.context(features)[:, None] + added.cumsum(1) - added).relu()
        return _mixture(mean, spread, torch.einsum("bdh,dho->bdo", hidden, self.weight) + self.bias)

    def loss(self, features: Tensor, mean: Tensor, spread: Tensor, action: Tensor) -> Tensor:
        """Half the squared error of the mean, plus the mixture's loss. [B, d] -> [B].

        A log-probability would be ruled by the actions that lie on their bounds, where tanh's inverse is infinite.
        The spread is fitted to the errors. That adds to the gradient, and not to the value of the loss.
        """
        squared = (mean - action).square()
        of_spread = (spread - squared.detach().sqrt()).square()
        of_mixture = self.given(features, mean.detach(), spread.detach(), action).loss(action)
        return ((squared + of_spread - of_spread.detach()) / 2 + of_mixture).sum(-1)

    def choose(self, features: Tensor, mean: Tensor, spread: Tensor, rule: Callable[[Mixture], Tensor]) -> Tensor:
        """The action, [B, d], whose elements `rule` chooses one after another."""
        context, values = self.context(features), []
        for index in range(len(self.bias)):
            outputs = context.relu() @ self.weight[index] + self.bias[index]
            mixture = _mixture(mean[:, index], spread[:, index], outputs)
            values.append(value := rule(mixture).clamp(-1, 1))
            context = context + ((value - mixture.mean) / mixture.spread).tanh()[:, None] * self.of_element[index]
        return torch.stack(values, -1)

    def draw(self, features: Tensor, mean: Tensor, spread: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The action that standard normal `noise` [B, 2 * d] gives, and its log-prob."""
        log_probs: list[Tensor] = []  # of the elements that have been drawn

        def draw_next(mixture: Mixture) -> Tensor:
            for_centre, for_offset = noise[:, len(log_probs) :: len(self.bias)].unbind(-1)
            log_probs.append(mixture.log_prob(value := mixture.drawn_by(torch.special.ndtr(for_centre), for_offset)))
            return value

        return self.choose(features, mean, spread, draw_next), torch.stack(log_probs).sum(0)


class MixturePolicy(SquashedPolicy):
    """Without `mixture` it is a `SquashedPolicy` of the mean action, so SAC and CQL can start from it."""

    def __init__(self, spec: Spec, model: ModelConfig, normalize: bool) -> None:
        super().__init__(spec, model, normalize)
        self.mixture, self.draw_size = MixtureHead(self.torso.width, self.size), 2 * self.size

    def sample(self, obs: Tensors, memory: Tensor | None, rank: Tensor) -> Decision:
        features, mean, spread = self._summary(obs)
        action = self.mixture.choose(features, mean, spread, Mixture.sample)
        return Decision({"action": action}, {"action_spread": (action - mean).abs().mean(-1)}, None)

    def mode(self, obs: Tensors, memory: Tensor | None) -> tuple[Tensor, Tensor | None]:
        return self.mixture.choose(*self._summary(obs), Mixture.best), None

    def draw(self, obs: Tensors, memory: Tensor | None, noise: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        action, log_prob = self.mixture.draw(*self._summary(obs), noise)
        return action, log_prob - self.log_radius, None

    def cloning_loss(self, obs: Tensors, action: Tensor, bf16: bool = False) -> Tensor:
        return self.mixture.loss(*self._summary(obs, bf16), action)

    def _summary(self, obs: Tensors, bf16: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        features = self.torso(self.observations(obs), None, bf16)[0]
        return features, *mean_and_spread(self.head, features)


def mean_and_spread(head: nn.Module, features: Tensor) -> tuple[Tensor, Tensor]:
    """The mean action, and the mean distance of the logged actions from it."""
    mean, log_std = head(features).chunk(2, -1)[0], head(features.detach()).chunk(2, -1)[1]
    return mean.tanh(), log_std.exp() + _LEAST_SPREAD


def fitted_weights(earlier: Arrays, own: Arrays) -> Arrays:
    """An `earlier` policy's weights for a warm start, with the heads that serve cloning exactly if `own` has them."""
    added = {name: array for name, array in own.items() if name.startswith(_FOR_CLONING)}
    return added | {name: array for name, array in earlier.items() if name in own or not name.startswith(_FOR_CLONING)}


def _mixture(mean: Tensor, spread: Tensor, outputs: Tensor) -> Mixture:
    offsets, logits, width = outputs.split([_CENTRES, _CENTRES, 1], -1)
    least, most = _LOG_WIDTH_RANGE
    log_width = least + (most - least) * width[..., 0].sigmoid()
    return Mixture(mean, spread, mean[..., None] + spread[..., None] * offsets, logits, log_width.exp())

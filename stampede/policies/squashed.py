"""The continuous policy of soft actor-critic methods: tanh of a Gaussian whose spread depends on the observation."""

import torch
from torch import Tensor, nn

from stampede.envs.spec import Spec
from stampede.errors import BadInput
from stampede.networks.config import ModelConfig
from stampede.networks.distributions import gaussian_log_prob, log_tanh_slope
from stampede.networks.precision import in_bf16
from stampede.networks.torso import Torso
from stampede.policies.base import Decision, ModelPolicy
from stampede.policies.noise import Noise
from stampede.tensors import Tensors

_LOG_STD_RANGE = (-5.0, 2.0)
_EDGE = 1e-6  # a logged action on its bound is scored this far inside it


class SquashedPolicy(ModelPolicy):
    """For Box actions. Where an amount's lower bound is 0, the lowest `zero_margin` of tanh's range gives that bound.

    Tanh alone never reaches it, so the policy would pay an order's fixed cost at every step.
    """

    def __init__(
        self, spec: Spec, model: ModelConfig, normalize: bool, noise: Noise | None = None, zero_margin: float = 0
    ) -> None:
        super().__init__(spec, model, normalize)
        if spec.choices:
            raise BadInput(f"A SquashedPolicy needs Box actions, but the action space is {spec.actions}.")
        if not self.action_tree.bounded.all():
            raise BadInput(
                f"Only PPO takes infinite action bounds, and the action space is {spec.actions}. Give that Box finite "
                "bounds or, in an rsl_rl environment, set clip_actions to 1."
            )
        self.size, self.torso = self.action_tree.amounts, Torso(spec, model)
        self.head = nn.Linear(self.torso.width, 2 * self.size)
        self.noise, self.draw_size = noise or Noise(), self.size
        self.exploration_size = self.noise.carried_size(self.size)
        margin = zero_margin * (torch.tensor(self.action_tree.low) == 0).float()
        self.margin = nn.Buffer(margin, persistent=False) if margin.any() else None
        self.log_radius -= float((1 - margin).log().sum())

    def forward(self, obs: Tensors, bf16: bool = False) -> tuple[Tensor, Tensor]:
        """The Gaussian's mean and log standard deviation, [..., d] each."""
        return self._gaussian(self.torso(self.observations(obs), None, bf16)[0])

    def after_encoder(self, encoded: Tensor, bf16: bool = False) -> tuple[Tensor, Tensor]:
        """The same from the encoder's features, [..., F]."""
        with in_bf16(encoded.device, bf16):
            features = self.torso.layers(encoded.flatten(0, -2))
        return self._gaussian(features.float().unflatten(0, encoded.shape[:-1]))

    def sample(self, obs: Tensors, memory: Tensor | None, rank: Tensor) -> Decision:
        mean, log_std = self(obs)
        carried = self.noise.moved_on(self.exploration(obs), obs["step"], rank) if self.exploration_size else None
        noise = torch.randn_like(mean) if carried is None else carried[:, : self.size]
        action, _ = draw(mean, log_std, noise)
        if self.noise.random_steps:
            action = torch.where(self.noise.acts_alone(rank, self.clock.env_steps)[:, None], noise.tanh(), action)
        spread = {"action_spread": (action - mean.tanh()).abs().mean(-1)}
        return Decision({"action": self.stretched(action)}, spread, None, carried)

    def mode(self, obs: Tensors, memory: Tensor | None) -> tuple[Tensor, Tensor | None]:
        return self.stretched(self(obs)[0].tanh()), None

    def stretched(self, squashed: Tensor) -> Tensor:
        """The encoded action for tanh's result."""
        return squashed if self.margin is None else ((squashed - self.margin) / (1 - self.margin)).clamp(min=-1)

    def draw(self, obs: Tensors, memory: Tensor | None, noise: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        mean, log_std = self(obs)
        action, log_prob = draw(mean, log_std, noise)
        return self.stretched(action), log_prob - self.log_radius, None

    def cloning_loss(self, obs: Tensors, action: Tensor, bf16: bool = False) -> Tensor:
        return (self.stretched(self(obs, bf16)[0].tanh()) - action).square().sum(-1)

    def _gaussian(self, features: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self.head(features).chunk(2, -1)
        return mean, log_std.clamp(*_LOG_STD_RANGE)


def draw(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The action that standard normal `noise` [..., d] gives, and its log-prob [...]; both differentiable."""
    unsquashed = mean + log_std.exp() * noise
    return unsquashed.tanh(), gaussian_log_prob(noise, log_std) - log_tanh_slope(unsquashed)


def log_prob_of(action: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    """The log-prob [...] of an encoded `action` [..., d]."""
    unsquashed = action.clamp(_EDGE - 1, 1 - _EDGE).atanh()
    return gaussian_log_prob((unsquashed - mean) / log_std.exp(), log_std) - log_tanh_slope(unsquashed)

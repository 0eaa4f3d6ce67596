"""The continuous policy of soft actor-critic methods: tanh of a Gaussian whose spread depends on the observation."""

import torch
from gymnasium import spaces
from torch import Tensor, nn

from stampede.envs.spec import Spec
from stampede.errors import BadInput
from stampede.networks.config import ModelConfig
from stampede.networks.distributions import Bounds, gaussian_log_prob, log_tanh_slope
from stampede.networks.normalizer import ObservationNormalizer
from stampede.networks.torso import Torso
from stampede.policies.base import Decision, Policy
from stampede.tensors import Tensors

_LOG_STD_RANGE = (-5.0, 2.0)
_EDGE = 1e-6  # a logged action on its bound is scored this far inside it


class SquashedPolicy(Policy):
    """Actions are stored flat, with the bounds at -1 and 1. Exploration noise is correlated, or else `held`, for up to
    `noise_steps`.
    """

    def __init__(
        self, spec: Spec, model: ModelConfig, normalize: bool, noise_steps: int = 1, held: bool = False
    ) -> None:
        super().__init__(spec)
        assert isinstance(spec.actions, spaces.Box)
        self.model = model
        self.bounds = Bounds(spec.actions, model.input_version)
        if not self.bounds.finite:
            raise BadInput(
                f"Only PPO takes infinite action bounds, and the action space is {spec.actions}. Give that Box finite "
                "bounds or, in an rsl_rl environment, set clip_actions to 1."
            )
        self.observations = ObservationNormalizer(spec, normalize, model)
        self.torso = Torso(spec, model)
        self.head = nn.Linear(self.torso.width, 2 * self.bounds.size)
        self.noise_steps, self.held = noise_steps, held
        self.exploration_size = (self.bounds.size + held) * (noise_steps > 1)

    def forward(self, obs: Tensors, bf16: bool = False) -> tuple[Tensor, Tensor]:
        """The Gaussian's mean and log standard deviation, [..., d] each."""
        mean, log_std = self.head(self.torso(self.observations(obs), None, bf16)[0]).chunk(2, -1)
        return mean, log_std.clamp(*_LOG_STD_RANGE)

    def sample(self, obs: Tensors, memory: Tensor | None, rank: Tensor) -> Decision:
        mean, log_std = self(obs)
        if not self.exploration_size:
            noise = torch.randn_like(mean)
        elif self.held:
            noise = self.held_noise(obs, self.noise_steps)
        else:
            noise = self.correlated_noise(obs, rank, self.noise_steps)
        action, _ = draw(mean, log_std, noise[:, : self.bounds.size])
        spread = {"action_spread": (action - mean.tanh()).abs().mean(-1)}
        return Decision({"action": action}, spread, None, noise if self.exploration_size else None)

    def mode(self, obs: Tensors, memory: Tensor | None) -> tuple[Tensor, Tensor | None]:
        return self(obs)[0].tanh(), None

    def command(self, action: Tensor) -> Tensor:
        return self.bounds(action)

    def calibrate(self, rows: Tensors) -> None:
        self.observations.calibrate(rows)

    def cloning_loss(self, obs: Tensors, action: Tensor, bf16: bool = False) -> Tensor:
        """Half the squared distance from the best action to each `action`. [B, d] -> [B].

        The log-probability would be ruled by the actions that lie on their bounds, where tanh's inverse is infinite.
        The standard deviation is fitted to the errors, only so that the policy can go on to explore. That adds to the
        gradient, and not to the value of the loss.
        """
        features = self.torso(self.observations(obs), None, bf16)[0]
        mean, log_std = self.head(features).chunk(2, -1)[0], self.head(features.detach()).chunk(2, -1)[1]
        squared = (mean.tanh() - action).square()
        spread = (log_std.exp() - squared.detach().sqrt()).square()
        return (squared + spread - spread.detach()).sum(-1) / 2


def draw(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The action that standard normal `noise` [..., d] gives, and its log-prob [...]; both differentiable."""
    unsquashed = mean + log_std.exp() * noise
    return unsquashed.tanh(), gaussian_log_prob(noise, log_std) - log_tanh_slope(unsquashed)


def log_prob_of(action: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    unsquashed = action.clamp(_EDGE - 1, 1 - _EDGE).atanh()
    return gaussian_log_prob((unsquashed - mean) / log_std.exp(), log_std) - log_tanh_slope(unsquashed)

"""Soft actor-critic with a tuned entropy weight (Haarnoja et al. 2018), for Box actions."""

import dataclasses
import math
from dataclasses import dataclass
from typing import cast

import torch
from gymnasium import spaces
from torch import Tensor, nn

from stampede import losses
from stampede.algorithms.base import AlgorithmConfig, Tools, Update, check_single_agent_without_memory
from stampede.algorithms.target import Target
from stampede.envs.spec import Spec, policy_inputs
from stampede.errors import BadInput
from stampede.networks.config import ModelConfig
from stampede.networks.critics import TwinCritics
from stampede.networks.rewards import reward_scaler
from stampede.optim import Adam, step_together
from stampede.policies import squashed
from stampede.policies.base import Policy
from stampede.policies.squashed import SquashedPolicy
from stampede.replay.sampler import Slices
from stampede.settings import Unused, setting
from stampede.tensors import Tensors


@dataclass
class Config(AlgorithmConfig):
    """Soft actor-critic."""

    gamma: float = setting(0.99, "Discount.", low=0, high=1)
    n_step: int = setting(1, "Rewards summed before bootstrapping.", low=1, high=1000)
    target_tau: float = setting(0.005, "How far the target critics move with each update.", above=0, high=1)
    initial_alpha: float = setting(0.1, "The entropy's weight at the start.", above=0)
    target_entropy: float | None = setting(None, "`null` is minus half the number of action dimensions.")
    noise_steps: int = setting(
        1, "The longest correlation time of exploration noise, in steps; 1 is white noise.", low=1, high=10_000
    )
    critic_width: int = setting(1, "The critics' layers are this many times as wide as `model.hidden`.", low=1, high=16)
    layer_norm: bool = setting(True, "Normalise the critics' hidden layers, against diverging values.")
    normalize_observations: bool = setting(True, "Standardise vectors and grids by running statistics.")
    normalize_rewards: bool = setting(True, "Centre and scale rewards by their running statistics.")

    def policy(self, spec: Spec, model: ModelConfig) -> SquashedPolicy:
        if not isinstance(spec.actions, spaces.Box):
            raise BadInput(f"SAC needs Box actions, but the action space is {spec.actions}. Use DQN or PPO.")
        check_single_agent_without_memory("SAC", spec, model)
        if model.input_version == 1:
            raise BadInput("SAC needs model.input_version 2 or later.")
        policy = SquashedPolicy(spec, model, self.normalize_observations, self.noise_steps)
        with torch.no_grad():  # it explores evenly at first, however large the observations are
            policy.head.weight.mul_(0.01)
            policy.head.bias.zero_()
        return policy

    def experience(self, model: ModelConfig) -> Slices:
        return Slices.n_step(self.n_step)

    def build(self, policy: Policy, tools: Tools) -> "SAC":
        assert isinstance(policy, SquashedPolicy)
        return SAC(self, policy, tools)

    def unused_settings(self, spec: Spec, model: ModelConfig) -> Unused:
        return {"model.distribution": "it is PPO's"}


class SAC(nn.Module):
    """All three losses are computed from the same weights, and each reaches only its own parameters."""

    def __init__(self, config: Config, policy: SquashedPolicy, tools: Tools) -> None:
        super().__init__()
        self.config, self.policy, self.bf16 = config, policy, tools.bf16
        device, self.size = policy.clock.progress.device, policy.bounds.size
        wider = dataclasses.replace(policy.model, hidden=[config.critic_width * each for each in policy.model.hidden])
        self.critics = TwinCritics(policy.spec, wider, self.size, config.layer_norm).to(device)
        self.log_alpha = nn.Parameter(torch.full((1,), math.log(config.initial_alpha), device=device))
        self.rewards = reward_scaler(config.normalize_rewards, policy.spec, policy.model).to(device)

        groups = self.critics.parameters(), policy.parameters(), [self.log_alpha]
        optimizers = [Adam(parameters, tools.optimizer, policy.clock, tools.speedups) for parameters in groups]
        self.optimizer, self.policy_optimizer, self.alpha_optimizer = optimizers
        self.target = Target(self.critics, self.optimizer, 1, config.target_tau, tools.speedups)
        self._normalize, self._loss = tools.speedups.compile(self.rewards.normalize), tools.speedups.compile(self.loss)
        self._step = step_together(optimizers, tools.speedups)

    def update(self, batch: Tensors) -> Update:
        batch, scale = self._normalize(batch)
        noise = torch.randn(len(batch["weight"]), 2, self.size, device=self.log_alpha.device)
        loss, errors, metrics = self._loss(batch, noise)
        finite, grad_norm, lr = self._step(loss)
        self.target.follow(finite)
        return Update(metrics | scale | {"grad_norm": grad_norm, "lr": lr}, finite, errors)

    def loss(self, batch: Tensors, noise: Tensor) -> tuple[Tensor, Tensor, Tensors]:
        return losses.weighted_total(*self.losses(batch, noise), batch["weight"])

    def losses(self, batch: Tensors, noise: Tensor) -> tuple[Tensors, Tensors]:
        """Each loss for each sample, [B], by what it trains; and diagnostics. `noise` [B, 2, d] is for s and for s'."""
        config, alpha, bf16 = self.config, self.log_alpha.detach().exp(), self.bf16
        mean, log_std = self.policy(batch, bf16)  # at s and at s' in one pass
        action, log_prob = squashed.draw(mean, log_std, noise)
        normalized = self.policy.observations(batch)
        obs, next_obs = policy_inputs(normalized, 0), policy_inputs(normalized, 1)
        with torch.no_grad():
            target_critics = cast(TwinCritics, self.target.network)
            next_q = target_critics(target_critics.features(next_obs, bf16), action[:, 1:], bf16=bf16)[..., 0]
            target = losses.soft_target(batch, next_q, -alpha * log_prob[:, 1], config.gamma, config.n_step)

        features = self.critics.features(obs, bf16)
        q = self.critics(features, batch["action"][:, :1], bf16=bf16)[..., 0]  # [2, B]
        q_policy = self.critics(features, action[:, :1], frozen=True, bf16=bf16).amin(0)[:, 0]
        entropy = -log_prob[:, 0]
        target_entropy = -self.size / 2 if config.target_entropy is None else config.target_entropy
        terms = {
            "critic": (q - target).square().sum(0),
            "policy": -alpha * entropy - q_policy,
            "alpha": losses.alpha_loss(self.log_alpha, entropy, target_entropy),
        }
        diagnostics = {
            "q": q,
            "q_policy": q_policy,
            "entropy": entropy,
            "alpha": alpha,
            "td_error": (q - target).abs().mean(0),
        }
        return terms, diagnostics

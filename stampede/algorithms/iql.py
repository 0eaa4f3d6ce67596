"""Implicit Q-learning (Kostrikov et al. 2022).

It never asks for the value of an action that the data lacks. A state's value is an upper expectile of its logged
actions' values, and the policy copies the logged actions, each weighted by how much better than that it is.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, cast

import torch
from torch import Tensor, nn

from stampede import losses
from stampede.algorithms.base import UNUSED_OFFLINE, AlgorithmConfig, Tools, Update
from stampede.algorithms.bc import cloning_policy
from stampede.algorithms.target import Target
from stampede.envs.spec import Spec, policy_inputs
from stampede.networks.actions import ActionFeatures
from stampede.networks.config import ModelConfig
from stampede.networks.critics import TwinCritics
from stampede.networks.rewards import reward_scaler
from stampede.networks.torso import Torso
from stampede.optim import Adam, step_together
from stampede.policies.base import ModelPolicy, Policy
from stampede.replay.sampler import Slices
from stampede.settings import Unused, setting
from stampede.tensors import Tensors

_LARGEST_WEIGHT = 100
_PRIOR_PRECISION = 30  # of a Gaussian prior on the networks' weights


@dataclass
class Config(AlgorithmConfig):
    """Implicit Q-learning."""

    needs_dataset: ClassVar = True

    gamma: float = setting(0.99, "Discount.", low=0, high=1)
    expectile: float = setting(
        0.7,
        "At 0.5, values are those of the logged behaviour. Above that, they favour its better actions.",
        low=0.5,
        high=1,
    )
    beta: float = setting(3.0, "An action's weight is exp(beta * advantage); 0 is behaviour cloning.", low=0)
    normalize_advantages: bool = setting(True, "Measure advantages in their own spread, so that `beta` has no unit.")
    target_tau: float = setting(0.005, "How far the target critics move with each update.", above=0, high=1)
    layer_norm: bool = setting(True, "Normalise the critics' hidden layers, against diverging values.")
    normalize_observations: bool = setting(True, "Standardise vectors and grids by the dataset's statistics.")
    normalize_rewards: bool = setting(True, "Centre and scale rewards by their running statistics.")

    def policy(self, spec: Spec, model: ModelConfig) -> Policy:
        return cloning_policy("IQL", spec, model, self.normalize_observations)

    def experience(self, model: ModelConfig) -> Slices:
        return Slices.n_step(1)

    def build(self, policy: Policy, tools: Tools) -> "IQL":
        assert isinstance(policy, ModelPolicy)
        return policy.model.part(IQL)(self, policy, tools)

    def unused_settings(self, spec: Spec, model: ModelConfig) -> Unused:
        return UNUSED_OFFLINE


class IQL(nn.Module):
    """All three losses are computed from the same weights, and each reaches only its own parameters."""

    def __init__(self, config: Config, policy: ModelPolicy, tools: Tools) -> None:
        super().__init__()
        self.config, self.policy, self.bf16 = config, policy, tools.bf16
        spec, device = policy.spec, policy.clock.progress.device
        self.of_action = ActionFeatures(spec, policy.model).to(device)
        self.critics = TwinCritics(spec, policy.model, self.of_action.width, config.layer_norm).to(device)
        torso = Torso(spec, policy.model)
        self.value = nn.ModuleDict({"torso": torso, "head": nn.Linear(torso.width, 1)}).to(device)
        self.rewards = reward_scaler(config.normalize_rewards, spec, policy.model, config.gamma).to(device)

        groups = self.critics.parameters(), self.value.parameters(), policy.parameters()
        optimizers = [Adam(parameters, tools.optimizer, policy.clock, tools.speedups) for parameters in groups]
        self.optimizer, self.value_optimizer, self.policy_optimizer = optimizers
        self.target = Target(self.critics, self.optimizer, 1, config.target_tau, tools.speedups)
        self._normalize, self._loss = tools.speedups.compile(self.rewards.normalize), tools.speedups.compile(self.loss)
        self._step = step_together(optimizers, tools.speedups)

    def update(self, batch: Tensors) -> Update:
        batch, scale = self._normalize(batch)
        loss, errors, metrics = self._loss(batch)
        finite, grad_norm, lr = self._step(loss)
        self.target.follow(finite)
        return Update(metrics | scale | {"grad_norm": grad_norm, "lr": lr}, finite, errors)

    def loss(self, batch: Tensors) -> tuple[Tensor, Tensor, Tensors]:
        terms, diagnostics = self.losses(batch)
        loss, errors, metrics = losses.weighted_total(terms, diagnostics, batch["weight"])
        return loss + self.weight_penalty(terms), errors, metrics

    def losses(self, batch: Tensors) -> tuple[Tensors, Tensors]:
        """Each loss for each sample, [B], by what it trains; and diagnostics."""
        config, bf16, logged = self.config, self.bf16, batch["action"][:, 0]
        obs = policy_inputs(normalized := self.policy.observations(batch), 0)
        action = self.of_action(obs, logged)[:, None]
        value, next_value = self.value["head"](self.value["torso"](normalized, None, bf16)[0])[..., 0].unbind(1)
        with torch.no_grad():
            target_critics = cast(TwinCritics, self.target.network)
            target_q = target_critics(target_critics.features(obs, bf16), action, bf16=bf16)[..., 0].amin(0)
            target = losses.soft_target(batch, next_value[None], 0.0, config.gamma, 1)
            advantage = target_q - value
            unit = self.spread(advantage) + 1e-6 if config.normalize_advantages else 1
            weight = (config.beta * advantage / unit).clamp(max=math.log(_LARGEST_WEIGHT)).exp()

        q = self.critics(self.critics.features(obs, bf16), action, bf16=bf16)[..., 0]  # [2, B]
        terms = {
            "critic": (q - target).square().sum(0),
            "value": losses.expectile_loss(target_q - value, config.expectile),
            "policy": weight * self.policy.cloning_loss(policy_inputs(batch, 0), logged, bf16),
        }
        return terms, {"q": q, "advantage_weight": weight, "td_error": (q - target).abs().mean(0)}

    def spread(self, advantage: Tensor) -> Tensor:
        """The standard deviation, in which a glitch counts only as much as a large ordinary advantage."""
        largest = advantage.abs().topk(min(len(advantage), 2 + len(advantage) // 256)).values[-1]
        return advantage.clamp(-2 * largest, 2 * largest).std(correction=0)

    def weight_penalty(self, terms: Tensors) -> Tensor | float:
        """Keeps the value and the policy from learning small logs by heart, which would make the policy a mere copy.

        As in ridge regression, the penalty grows with the error that is left, and shrinks with the number of steps.
        """
        moments = next(iter(self.policy.observations.by_key.values()), None)
        if moments is None:
            return 0
        total = sum(
            terms[name].mean().detach() * weight.square().sum()
            for name, network in (("value", self.value), ("policy", self.policy))
            for path, weight in network.named_parameters()
            if weight.ndim > 1 and "encoder" not in path  # an encoder may be pretrained
        )
        return _PRIOR_PRECISION * total / moments.count.float().clamp(min=1)

"""Behaviour cloning: the policy copies the data's actions, whatever they earned."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from gymnasium import spaces
from torch import Tensor, nn

from stampede.algorithms.base import UNUSED_OFFLINE, AlgorithmConfig, Tools, Update, check_single_agent_without_memory
from stampede.envs.spec import Spec, policy_inputs
from stampede.networks.config import ModelConfig
from stampede.optim import Adam
from stampede.policies.autoregressive import AutoregressivePolicy
from stampede.policies.base import ModelPolicy, Policy
from stampede.policies.categorical import CategoricalPolicy
from stampede.policies.mixture import MixturePolicy
from stampede.replay.sampler import Slices
from stampede.settings import Unused, setting
from stampede.tensors import Tensors


@dataclass
class Config(AlgorithmConfig):
    """Behaviour cloning."""

    needs_dataset: ClassVar = True

    normalize_observations: bool = setting(True, "Standardise vectors and grids by the dataset's statistics.")

    def policy(self, spec: Spec, model: ModelConfig) -> Policy:
        return cloning_policy("Behaviour cloning", spec, model, self.normalize_observations)

    def experience(self, model: ModelConfig) -> Slices:
        return Slices.n_step(1)

    def build(self, policy: Policy, tools: Tools) -> "BC":
        assert isinstance(policy, ModelPolicy)
        return BC(policy, tools)

    def unused_settings(self, spec: Spec, model: ModelConfig) -> Unused:
        return UNUSED_OFFLINE


class BC(nn.Module):
    def __init__(self, policy: ModelPolicy, tools: Tools) -> None:
        super().__init__()
        self.policy, self.bf16 = policy, tools.bf16
        self.optimizer = Adam(policy.parameters(), tools.optimizer, policy.clock, tools.speedups)
        self._loss = tools.speedups.compile(self.loss)

    def update(self, batch: Tensors) -> Update:
        loss = self._loss(batch)
        finite, grad_norm, lr = self.optimizer.step(loss)
        return Update(
            {"loss": loss.detach(), "grad_norm": grad_norm, "lr": lr}, finite, torch.ones_like(batch["weight"])
        )

    def loss(self, batch: Tensors) -> Tensor:
        return self.policy.cloning_loss(policy_inputs(batch, 0), batch["action"][:, 0], self.bf16).mean()


def cloning_policy(name: str, spec: Spec, model: ModelConfig, normalize: bool) -> ModelPolicy:
    """A policy that has a `cloning_loss`. `name` is the algorithm's, for messages."""
    check_single_agent_without_memory(name, spec, model)
    spec = spec.with_critic("own")
    if isinstance(spec.actions, spaces.Box):
        return model.part(MixturePolicy)(spec, model, normalize)
    if isinstance(spec.actions, spaces.Discrete):
        return CategoricalPolicy(spec, model, normalize)
    return AutoregressivePolicy(spec, model, normalize)

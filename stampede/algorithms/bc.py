"""Behaviour cloning: the policy copies the data's actions, whatever they earned."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from stampede.algorithms.base import AlgorithmConfig, Tools, Update
from stampede.envs.spec import Spec, is_policy_input
from stampede.networks.config import ModelConfig
from stampede.optim import Adam
from stampede.policies.base import Policy
from stampede.policies.categorical import CategoricalPolicy, cloning_policy
from stampede.policies.squashed import SquashedPolicy
from stampede.replay.sampler import Slices
from stampede.settings import Unused, setting
from stampede.tensors import Tensors


@dataclass
class Config(AlgorithmConfig):
    """Behaviour cloning, for Discrete or Box actions."""

    needs_dataset: ClassVar = True

    normalize_observations: bool = setting(True, "Standardise vectors and grids by the dataset's statistics.")

    def policy(self, spec: Spec, model: ModelConfig) -> Policy:
        return cloning_policy("Behaviour cloning", spec, model, self.normalize_observations)

    def experience(self, model: ModelConfig) -> Slices:
        return Slices.n_step(1)

    def build(self, policy: Policy, tools: Tools) -> "BC":
        assert isinstance(policy, CategoricalPolicy | SquashedPolicy)
        return BC(policy, tools)

    def unused_settings(self, spec: Spec, model: ModelConfig) -> Unused:
        return {"model.distribution": "it is PPO's"}


class BC(nn.Module):
    def __init__(self, policy: CategoricalPolicy | SquashedPolicy, tools: Tools) -> None:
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
        obs = {key: value[:, 0] for key, value in batch.items() if is_policy_input(key)}
        return self.policy.cloning_loss(obs, batch["action"][:, 0], self.bf16).mean()

"""Munchausen DQN (Vieillard et al. 2020): soft Q-learning that also rewards an action for being likely."""

from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from stampede import losses
from stampede.algorithms.base import AlgorithmConfig, Tools, Update
from stampede.algorithms.target import Target
from stampede.envs.spec import MASK, Spec, is_policy_input
from stampede.errors import BadInput
from stampede.networks.config import ModelConfig
from stampede.optim import Adam
from stampede.policies.base import Policy
from stampede.policies.q import EpsilonConfig, QPolicy, only_legal
from stampede.replay.sampler import Slices
from stampede.settings import setting
from stampede.tensors import Tensors


@dataclass
class Config(AlgorithmConfig):
    """Munchausen DQN, for Discrete actions."""

    gamma: float = setting(0.99, "Discount.", low=0, high=1)
    temperature: float = setting(0.03, "Of the softmax over action values.", above=0)
    bonus: float = setting(0.9, "Weight of an action's log-probability in its reward.", low=0, high=1)
    target_every: int = setting(500, "Updates between copies to the target network.", low=1)
    epsilon: EpsilonConfig = field(default_factory=EpsilonConfig)

    def policy(self, spec: Spec, model: ModelConfig) -> QPolicy:
        if model.memory != "none":
            raise BadInput("Munchausen DQN learns from single steps, so it needs model.memory=none.")
        return QPolicy(spec, model, dueling=True, epsilon=self.epsilon)

    def experience(self, model: ModelConfig) -> Slices:
        return Slices(length=1)

    def build(self, policy: Policy, tools: Tools) -> "Munchausen":
        assert isinstance(policy, QPolicy)
        return Munchausen(self, policy, tools)

    def skip_early_exploration(self, given: Collection[str]) -> None:
        self.epsilon.skip_annealing(given)


class Munchausen(nn.Module):
    def __init__(self, config: Config, policy: QPolicy, tools: Tools) -> None:
        super().__init__()
        self.config, self.policy = config, policy
        self.optimizer = Adam(policy.parameters(), tools.optimizer, policy.clock, tools.speedups)
        self.target = Target(policy.network, self.optimizer, config.target_every, 1.0, tools.speedups)
        self._loss = tools.speedups.compile(self.loss)

    def update(self, batch: Tensors) -> Update:
        loss, errors = self._loss(batch)
        finite, grad_norm, _ = self.optimizer.step(loss)
        self.target.follow(finite)
        return Update({"loss": loss.detach(), "grad_norm": grad_norm}, finite, errors)

    def loss(self, batch: Tensors) -> tuple[Tensor, Tensor]:
        """The loss, and each slice's error. Observations are [B, 2, ...]: before the step, and after it."""
        config, obs = self.config, {key: value for key, value in batch.items() if is_policy_input(key)}
        action, reward, terminated = (batch[key][:, 0] for key in ("action", "reward", "terminated"))
        with torch.no_grad():
            values = only_legal(self.target.network(obs, None)[0], obs.get(MASK))
            soft_value = config.temperature * (values / config.temperature).logsumexp(-1)
            regret = (losses.pick(values[:, 0], action) - soft_value[:, 0]).clamp(min=-1)  # temperature * log-prob
            target = reward + config.bonus * regret + config.gamma * torch.where(terminated, 0, soft_value[:, 1])
        error = losses.pick(self.policy.network(obs, None)[0][:, 0], action) - target
        return (batch["weight"] * error.square()).mean() / 2, error.detach().abs()

"""How algorithms learn in runs with `model.input_version` 1 and 2."""

from typing import Any

import torch
from torch import Tensor

from stampede.algorithms import dqn
from stampede.algorithms.iql import IQL
from stampede.algorithms.ppo import PPO
from stampede.networks.config import ModelConfig
from stampede.networks.rewards.returns import RunningReturns
from stampede.networks.rewards.steps import Steps
from stampede.policies.squashed import SquashedPolicy
from stampede.tensors import Tensors


def dqn_standardises_v2(config: dqn.Config, model: ModelConfig) -> bool:
    """By default, a user's own update that extends DQN gets raw observations."""
    if config.normalize_observations is None and type(config).build is not dqn.Config.build:
        return False
    return dqn.standardises(config, model)


class UncentredPPO(PPO):
    """Divides rewards by the spread of discounted returns, whose statistics are in the policy.

    If the policy also has the logarithms of `reward_sizes`, that spread is at least a quarter of their geometric mean.
    """

    def add_reward_statistics(self, lanes: int, device: torch.device) -> None:
        self.running = RunningReturns(self.config.gamma, lanes).to(device)

    def scaled_rewards(self, rows: Tensors, timed_out: Tensor) -> tuple[Tensors, Tensors]:
        policy: Any = self.policy
        reward, real = rows["reward"], ~rows["final"]
        returns = self.running(Steps.of_rollout(rows, timed_out, ids=torch.zeros_like(reward)))
        policy.returns.add(returns.flatten(), real.flatten())
        square = policy.returns.variance + policy.returns.mean.square() / 100
        if hasattr(policy, "reward_sizes"):
            paid = real & (reward != 0)
            policy.reward_sizes.add(torch.where(paid, reward.abs().log(), 0).flatten(), paid.flatten())
            square = square.clamp(min=(policy.reward_sizes.mean.exp() / 4) ** 2)
        return {"reward": (reward * torch.where(square > 0, square, 1).rsqrt()).float()}, {}


class MeanCloningPolicy(SquashedPolicy):
    """Copies only the mean of the logged actions, and their distance from it."""

    def cloning_loss(self, obs: Tensors, action: Tensor, bf16: bool = False) -> Tensor:
        features = self.torso(self.observations(obs), None, bf16)[0]
        mean, log_std = self.head(features).chunk(2, -1)[0], self.head(features.detach()).chunk(2, -1)[1]
        squared = (mean.tanh() - action).square()
        spread = (log_std.exp() - squared.detach().sqrt()).square()
        return (squared + spread - spread.detach()).sum(-1) / 2


class PlainIQL(IQL):
    """Outliers count in full in the spread of advantages, and weights have no penalty."""

    def spread(self, advantage: Tensor) -> Tensor:
        return advantage.std(correction=0)

    def weight_penalty(self, terms: Tensors) -> float:
        return 0

"""How algorithms learn in runs with `model.input_version` 1 and 2."""

from torch import Tensor

from stampede.algorithms import dqn
from stampede.algorithms.iql import IQL
from stampede.networks.config import ModelConfig
from stampede.policies.squashed import SquashedPolicy
from stampede.tensors import Tensors


def dqn_standardises_v2(config: dqn.Config, model: ModelConfig) -> bool:
    """By default, a user's own update that extends DQN gets raw observations."""
    if config.normalize_observations is None and type(config).build is not dqn.Config.build:
        return False
    return dqn.standardises(config, model)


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

"""A stochastic policy with a value function."""

import math

import torch
from torch import Tensor, nn

from actors.envs.spec import MASK, Spec
from actors.networks.distributions import distribution_for
from actors.networks.normalizer import Moments, ObservationNormalizer
from actors.networks.torso import ModelConfig, Torso
from actors.policies.base import Decision, Policy
from actors.tensors import Tensors


class ActorCritic(Policy):
    """Unless `shared`, actor and critic have a torso each, and the recurrent state is theirs side by side."""

    def __init__(self, spec: Spec, model: ModelConfig, shared: bool, normalize: bool, std: float) -> None:
        super().__init__(spec)
        self.observations = ObservationNormalizer(spec, normalize)
        self.returns = Moments(())  # of discounted returns, by whose spread the learner divides rewards
        self.distribution = distribution_for(spec.actions, model.distribution, std)
        self.torso = Torso(spec, model)
        self.critic_torso = None if shared else Torso(spec, model)
        self.actor = nn.Linear(self.torso.width, self.distribution.width)
        self.critic = nn.Linear(self.torso.width, 1)
        self.memory_size = self.torso.memory_size * (1 if shared else 2)

        # Orthogonal weights, and a policy that starts out nearly uniform (Engstrom et al. 2020).
        for torso in filter(None, (self.torso, self.critic_torso)):
            _initialise(torso.layers if model.encoder else nn.ModuleList([torso.encoder, torso.layers]), math.sqrt(2))
        _initialise(self.actor, 0.01)
        _initialise(self.critic, 1)

    def forward(self, seen: Tensors, memory: Tensor | None, bf16: bool = False) -> tuple[Tensor, Tensor, Tensor | None]:
        """The distribution's inputs, the value, and the next recurrent state."""
        seen = self.observations(seen)
        if self.critic_torso is None:
            features, memory = self.torso(seen, memory, bf16)
            return self.actor(features), self.critic(features).squeeze(-1), memory
        own, critics = (None, None) if memory is None else memory.chunk(2, -1)
        features, own = self.torso(seen, own, bf16)
        critic_features, critics = self.critic_torso(seen, critics, bf16)
        memory = None if own is None else torch.cat([own, critics], -1)
        return self.actor(features), self.critic(critic_features).squeeze(-1), memory

    def explore(self, seen: Tensors, memory: Tensor | None, rank: Tensor) -> Decision:
        outputs, memory = self._actor_outputs(seen, memory)
        action = self.distribution.sample(outputs, seen.get(MASK))
        log_prob = self.distribution.log_prob(outputs, seen.get(MASK), action)
        spread = self.distribution.spread(action, self.distribution.best(outputs, seen.get(MASK)))
        return Decision({"action": action, "log_prob": log_prob}, {"action_spread": spread}, memory)

    def exploit(self, seen: Tensors, memory: Tensor | None) -> tuple[Tensor, Tensor | None]:
        outputs, memory = self._actor_outputs(seen, memory)
        return self.distribution.best(outputs, seen.get(MASK)), memory

    def command(self, action: Tensor) -> Tensor:
        return self.distribution.command(action)

    def _actor_outputs(self, seen: Tensors, memory: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The learner computes the values, so the critic only runs here to keep its memory going."""
        if memory is None:
            return self.actor(self.torso(self.observations(seen), None)[0]), None
        outputs, _, memory = self(seen, memory)
        return outputs, memory


def _initialise(module: nn.Module, gain: float) -> None:
    for layer in module.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d | nn.Conv3d):
            nn.init.orthogonal_(layer.weight, gain)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)

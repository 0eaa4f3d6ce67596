"""A stochastic policy with a value function."""

import dataclasses
import math
from typing import ClassVar

import torch
from torch import Tensor, nn

from stampede.envs.spec import AGENT, MASK, Spec
from stampede.networks.config import ModelConfig
from stampede.networks.distributions import IMPOSSIBLE, Categorical, distribution_for
from stampede.networks.moments import Moments
from stampede.networks.per_agent import Head, OwnOutputs
from stampede.networks.sets import ActionHead
from stampede.networks.torso import Torso, torso_for
from stampede.policies.base import Decision, ModelPolicy
from stampede.policies.noise import correlated_noise
from stampede.tensors import Tensors

# Exploration noise becomes white after this share of the budget, or after this many steps if that is sooner.
_CORRELATED_SHARE = 0.1
_MOST_CORRELATED_STEPS = 1_000_000


class ActorCritic(ModelPolicy):
    """Unless `shared`, actor and critic have a torso each, and the recurrent state holds both of theirs.

    A critic that sees more than the actor has no memory, so that actors never need what only it sees.
    """

    critic_prefixes: ClassVar[tuple[str, ...]] = ("critic.", "critic_torso.", "returns.", "reward_sizes.")

    def __init__(
        self, spec: Spec, model: ModelConfig, shared: bool, normalize: bool, std: float, noise_steps: int = 1
    ) -> None:
        super().__init__(spec, model, normalize)
        central, copies = bool(spec.state_parts), model.copies(spec)
        for name in model.policy_statistics:
            self.add_module(name, Moments(()))
        self.distribution = distribution_for(self.action_tree, model.distribution, std, copies)
        self.noise_steps, self.draw_size, self.has_value = noise_steps, self.distribution.width, not central
        if noise_steps > 1 and self.distribution.takes_noise:
            self.exploration_size = self.distribution.width
        self.torso = torso_for(spec, model)
        for_critic = dataclasses.replace(model, memory="none") if central else model
        self.critic_torso = None if shared else torso_for(spec, for_critic, central)
        self.actor = ActionHead(spec, model, self.torso.width, self.distribution.width)
        self.own_outputs = OwnOutputs(spec)
        self.critic = Head((self.critic_torso or self.torso).width, 1, copies)
        self.critic_memory = 0 if self.critic_torso is None else self.critic_torso.memory_size
        self.memory_size = self.torso.memory_size + self.critic_memory

        # Orthogonal weights, and a policy that starts out nearly uniform (Engstrom et al. 2020).
        for torso in (module for module in self.modules() if isinstance(module, Torso)):
            _initialise(torso.layers if model.encoder else nn.ModuleList([torso.encoder, torso.layers]), math.sqrt(2))
        _initialise(self.actor, 0.01)
        for scores in self.actor.scores:
            _initialise(scores.get_submodule("hidden"), math.sqrt(2))
        _initialise(self.critic, 0)  # or the policy would follow the critic's noise until a reward is found

    def forward(self, obs: Tensors, memory: Tensor | None, bf16: bool = False) -> tuple[Tensor, Tensor, Tensor | None]:
        """The distribution's inputs, the value, and the next recurrent state."""
        obs = self.observations(obs)
        own, critics = memory.chunk(2, -1) if memory is not None and self.critic_memory else (memory, None)
        features, memory = self.torso(obs, own, bf16)
        critic_features, critics = self.critic_torso(obs, critics, bf16) if self.critic_torso else (features, None)
        if memory is not None and critics is not None:
            memory = torch.cat([memory, critics], -1)
        return self._head(features, obs), self.critic(critic_features, obs.get(AGENT)).squeeze(-1), memory

    @property
    def separate(self) -> bool:
        """Whether `value` and `actor_outputs` have no work in common."""
        return self.critic_torso is not None and not self.critic_memory

    def value(self, obs: Tensors, memory: Tensor | None, bf16: bool = False) -> Tensor:
        """Runs the actor's torso only where the critic shares it."""
        if self.critic_torso is None or self.critic_memory:
            return self(obs, memory, bf16)[1]
        return self.critic(self.critic_torso(self.observations(obs), None, bf16)[0], obs.get(AGENT)).squeeze(-1)

    def actor_outputs(self, obs: Tensors, memory: Tensor | None, bf16: bool = False) -> tuple[Tensor, Tensor | None]:
        """The distribution's inputs and the next recurrent state. The critic runs only if it has memory."""
        if self.critic_memory:
            outputs, _, memory = self(obs, memory, bf16)
            return outputs, memory
        features, memory = self.torso(obs := self.observations(obs), memory, bf16)
        return self._head(features, obs), memory

    def sample(self, obs: Tensors, memory: Tensor | None, rank: Tensor) -> Decision:
        outputs, memory = self.actor_outputs(obs, memory)
        noise = self._early_noise(obs, rank) if self.exploration_size else None
        action = self.distribution.sample(outputs, obs.get(MASK), noise)
        log_prob = self.distribution.log_prob(outputs, obs.get(MASK), action)
        spread = self.distribution.spread(action, self.distribution.best(outputs, obs.get(MASK)))
        return Decision({"action": action, "log_prob": log_prob}, {"action_spread": spread}, memory, noise)

    def mode(self, obs: Tensors, memory: Tensor | None) -> tuple[Tensor, Tensor | None]:
        outputs, memory = self.actor_outputs(obs, memory)
        return self.distribution.best(outputs, obs.get(MASK)), memory

    def draw(self, obs: Tensors, memory: Tensor | None, noise: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        outputs, memory = self.actor_outputs(obs, memory)
        action = self.distribution.sample(outputs, obs.get(MASK), noise)
        widening = math.log(2) * self.action_tree.amounts * (self.model.distribution == "beta")  # from [0, 1]
        log_slope = widening + self.log_radius + self.action_decoder.log_growth(action)
        return action, self.distribution.log_prob(outputs, obs.get(MASK), action) - log_slope, memory

    def state_value(self, obs: Tensors, memory: Tensor | None) -> Tensor:
        return self.value(obs, memory)

    def command(self, action: Tensor) -> Tensor:
        return super().command(self.distribution.encoded(action))

    def cloning_loss(self, obs: Tensors, action: Tensor, bf16: bool = False) -> Tensor:
        """Minus the log-probability of the choices, plus the squared error of the amounts, whose spread stays."""
        outputs, mask, choices = self.actor_outputs(obs, None, bf16)[0], self.spec.allowed(obs), self.spec.choices
        action, count = action.reshape(len(action), -1), len(choices)
        loss = (self.distribution.encoded(self.distribution.best(outputs, mask)) - action)[:, count:].square().sum(-1)
        if choices:
            loss = loss - Categorical(choices).log_prob(outputs[:, : sum(choices)], mask, action[:, :count].long())
        return loss

    def _early_noise(self, obs: Tensors, rank: Tensor) -> Tensor:
        """Correlated noise finds distant rewards, but biases the policy gradient. So it soon becomes white."""
        spent = torch.maximum(self.clock.progress / _CORRELATED_SHARE, self.clock.env_steps / _MOST_CORRELATED_STEPS)
        return correlated_noise(self.exploration(obs), obs["step"], rank, self.noise_steps ** (1 - spent).clamp(min=0))

    def _head(self, features: Tensor, obs: Tensors) -> Tensor:
        agent, outputs = obs.get(AGENT), self.actor.outputs(features, obs)
        if self.actor.scores and (allowed := self.spec.allowed(obs)) is not None:  # so that no caller need know of sets
            forbidden = nn.functional.pad(~allowed, (0, outputs.shape[-1] - allowed.shape[-1]))
            outputs = outputs.masked_fill(forbidden, IMPOSSIBLE)
        return self.own_outputs(self.distribution.complete(outputs, agent), agent)


def _initialise(module: nn.Module, gain: float) -> None:
    for layer in module.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d | nn.Conv3d):
            nn.init.orthogonal_(layer.weight, gain)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)

"""Epsilon-greedy play over a Q-network."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass

import torch
from gymnasium import spaces
from torch import Tensor, nn

from stampede.envs.spec import Spec
from stampede.errors import BadInput
from stampede.networks.config import ModelConfig
from stampede.networks.distributions import Categorical
from stampede.networks.quantiles import QuantileLayer
from stampede.networks.sets import ActionHead
from stampede.networks.torso import torso_for
from stampede.policies.base import Decision, ModelPolicy
from stampede.settings import Unused, setting
from stampede.tensors import Tensors


@dataclass
class EpsilonConfig:
    """The share of random actions."""

    kind: str = setting(
        "anneal",
        "`anneal` goes from `start` to `end`. `ladder` goes from `start` to a different end in each "
        "environment, `base ** (1 + spread * rank)` with ranks from 0 to 1, as in Ape-X.",
        choices=("anneal", "ladder"),
    )
    start: float = setting(1.0, "Epsilon at the first step.", low=0, high=1)
    end: float = setting(0.05, "Epsilon from `steps` on.", low=0, high=1)
    steps: int = setting(100_000, "Environment steps from start to end; 0 starts at the end.", low=0)
    base: float = setting(0.4, "The ladder's highest epsilon.", low=0, high=1)
    spread: float = setting(7.0, "The ladder's exponent.", low=0)
    longest_repeat: int = setting(
        1, "A random action is repeated for k steps or more with probability 1/k, up to this many.", low=1, high=10_000
    )

    def unused_settings(self) -> Unused:
        names = ("end",) if self.kind == "ladder" else ("base", "spread")
        return {f"algorithm.epsilon.{name}": f"algorithm.epsilon.kind is {self.kind}" for name in names}

    def skip_annealing(self, given: Collection[str]) -> None:
        if "algorithm.epsilon.start" not in given and "algorithm.epsilon.steps" not in given:
            self.steps = 0


class QNetwork(nn.Module):
    """Action values, optionally as a state value plus centred advantages (Wang et al. 2016).

    An action with several choices has a head for each, and its value is the mean of theirs (Seyde et al. 2023).
    With `quantiles` it is an implicit quantile network, whose last hidden layer follows the quantile's embedding.
    """

    def __init__(self, spec: Spec, model: ModelConfig, dueling: bool, quantiles: int | None = None) -> None:
        super().__init__()
        self.spec, self.dueling = spec, dueling
        self.torso = torso_for(spec, dataclasses.replace(model, hidden=model.hidden[:-1]) if quantiles else model)
        self.quantile_layer = QuantileLayer(self.torso.width, model, quantiles) if quantiles else None
        width = (self.quantile_layer or self.torso).width
        self.head = ActionHead(spec, model, width, dueling + sum(spec.choices), first=dueling)

    def forward(self, obs: Tensors, memory: Tensor | None, bf16: bool = False) -> tuple[Tensor, Tensor | None]:
        features, memory = self.torso(obs, memory, bf16)
        if self.quantile_layer is None:
            return self._values(features, obs), memory
        return self._values(self.quantile_layer(features, None, bf16), obs).mean(-2), memory

    def quantiles(self, obs: Tensors, fractions: Tensor, bf16: bool = False) -> Tensor:
        """The return's quantiles at `fractions` [..., N], as [..., N, A]."""
        assert self.quantile_layer is not None
        return self._values(self.quantile_layer(self.torso(obs, None, bf16)[0], fractions, bf16), obs)

    def _values(self, features: Tensor, obs: Tensors) -> Tensor:
        q = self.head.outputs(features, obs)
        if not self.dueling:
            return q
        value, advantage = q[..., :1], q[..., 1:]
        if self.head.scores and (allowed := self.spec.allowed(obs)) is not None:  # padding must not move the mean
            allowed = allowed[..., None, :] if self.quantile_layer else allowed
            mean = (advantage * allowed).sum(-1, keepdim=True) / allowed.sum(-1, keepdim=True).clamp(min=1)
            return value + advantage - mean
        return value + advantage - advantage.mean(-1, keepdim=True)


class QPolicy(ModelPolicy):
    """`network` takes observations that have been through `observations`."""

    evaluation_rank = 1  # the ladder's lowest epsilon

    def __init__(
        self,
        spec: Spec,
        model: ModelConfig,
        dueling: bool,
        epsilon: EpsilonConfig,
        normalize: bool = False,
        quantiles: int | None = None,
    ) -> None:
        super().__init__(spec, model, normalize)
        if self.action_tree.amounts:
            raise BadInput(
                f"DQN needs discrete actions, but the action space is {spec.actions}. Use PPO, or SAC for a Box."
            )
        self.schedule, self._choices = epsilon, Categorical(spec.choices)
        self.network = QNetwork(spec, model, dueling, quantiles)
        self.memory_size, self.has_value = self.network.torso.memory_size, True
        # It carries a held action, and for how many more steps.
        self.exploration_size = (len(spec.choices) + 1) * (epsilon.longest_repeat > 1)
        self._mean_repeat = sum(1 / steps for steps in range(1, epsilon.longest_repeat + 1))

    def sample(self, obs: Tensors, memory: Tensor | None, rank: Tensor) -> Decision:
        q, memory = self.network(self.observations(obs), memory)
        best, greedy = self.by_choice(q, obs).max(-1)  # [B, choice]
        # One draw, since a compiler may reorder two. Its first columns say whether to explore, and for how long.
        first = 2 if self.exploration_size else 1
        chance = torch.rand(len(q), first + q.shape[-1], device=q.device)
        random = self.by_choice(chance[:, first:], obs).argmax(-1)
        epsilon, carried = self.epsilon(rank), None
        explores = chance[:, 0] < epsilon
        if self.exploration_size:
            explores, random, carried = self._repeat(obs, chance, epsilon, random)
        action = self._stored(torch.where(explores[:, None], random, greedy))
        return Decision({"action": action}, {"epsilon": epsilon, "q": best.mean(-1)}, memory, carried)

    def mode(self, obs: Tensors, memory: Tensor | None) -> tuple[Tensor, Tensor | None]:
        q, memory = self.network(self.observations(obs), memory)
        return self._stored(self.by_choice(q, obs).argmax(-1)), memory

    def by_choice(self, values: Tensor, obs: Tensors | None = None) -> Tensor:
        """[..., A] -> [..., choice, value]. Values that `obs` forbids, or that do not exist, are very low."""
        return self._choices.by_choice(values, None if obs is None else self.spec.allowed(obs))

    def state_value(self, obs: Tensors, memory: Tensor | None) -> Tensor:
        return self.by_choice(self.network(self.observations(obs), memory)[0], obs).amax(-1).mean(-1)

    def cloning_loss(self, obs: Tensors, action: Tensor, bf16: bool = False) -> Tensor:
        """Takes the values for logits."""
        q = self.network(self.observations(obs), None, bf16)[0]
        return -self._choices.log_prob(q, self.spec.allowed(obs), action.reshape(len(action), -1))

    def epsilon(self, rank: Tensor) -> Tensor:
        schedule = self.schedule
        ladder = schedule.kind == "ladder"
        end = schedule.base ** (1 + schedule.spread * rank) if ladder else torch.full_like(rank, schedule.end)
        if schedule.steps == 0:
            return end
        left = (1 - self.clock.env_steps / schedule.steps).clamp(min=0)
        return end + (schedule.start - end) * left

    def _stored(self, action: Tensor) -> Tensor:
        return action[..., 0] if isinstance(self.spec.actions, spaces.Discrete) else action

    def _repeat(self, obs: Tensors, chance: Tensor, epsilon: Tensor, random: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Temporally extended exploration (Dabney et al. 2021). Epsilon stays the share of random actions."""
        carried = self.exploration(obs).long().expand(len(chance), -1)
        held, left = carried[:, :-1], carried[:, -1]
        legal = self.by_choice(chance.new_zeros(len(chance), self._choices.width), obs) == 0
        goes_on = (left > 0) & legal.gather(-1, held[..., None]).flatten(1).all(1)
        begins = chance[:, 0] < epsilon / (epsilon + self._mean_repeat * (1 - epsilon))
        length = (1 / chance[:, 1]).clamp(max=self.schedule.longest_repeat).long()
        action, left = torch.where(goes_on[:, None], held, random), torch.where(goes_on, left, begins * length) - 1
        return goes_on | begins, action, torch.cat([action, left[:, None]], -1).float()


def only_legal(scores: Tensor, mask: Tensor | None) -> Tensor:
    """`scores`, with minus infinity for the actions that `mask` forbids."""
    return scores if mask is None else torch.where(mask, scores, -torch.inf)

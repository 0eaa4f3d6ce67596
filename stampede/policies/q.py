"""Epsilon-greedy play over a Q-network."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass

import torch
from gymnasium import spaces
from torch import Tensor, nn

from stampede.envs.spec import AGENT, MASK, Spec
from stampede.errors import BadInput
from stampede.networks.config import ModelConfig
from stampede.networks.per_agent import Head
from stampede.networks.quantiles import QuantileLayer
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

    With `quantiles` it is an implicit quantile network, whose last hidden layer follows the quantile's embedding.
    """

    def __init__(self, spec: Spec, model: ModelConfig, dueling: bool, quantiles: int | None = None) -> None:
        super().__init__()
        self.dueling = dueling
        self.torso = torso_for(spec, dataclasses.replace(model, hidden=model.hidden[:-1]) if quantiles else model)
        self.quantile_layer = QuantileLayer(self.torso.width, model, quantiles) if quantiles else None
        self.head = Head((self.quantile_layer or self.torso).width, spec.choices[0] + dueling, model.copies(spec))

    def forward(self, obs: Tensors, memory: Tensor | None, bf16: bool = False) -> tuple[Tensor, Tensor | None]:
        features, memory = self.torso(obs, memory, bf16)
        if self.quantile_layer is None:
            return self._values(features, obs.get(AGENT)), memory
        return self._values(self.quantile_layer(features, None, bf16), None).mean(-2), memory

    def quantiles(self, obs: Tensors, fractions: Tensor, bf16: bool = False) -> Tensor:
        """The return's quantiles at `fractions` [..., N], as [..., N, A]."""
        assert self.quantile_layer is not None
        return self._values(self.quantile_layer(self.torso(obs, None, bf16)[0], fractions, bf16), None)

    def _values(self, features: Tensor, agent: Tensor | None) -> Tensor:
        q = self.head(features, agent)
        if self.dueling:
            value, advantage = q[..., :1], q[..., 1:]
            q = value + advantage - advantage.mean(-1, keepdim=True)
        return q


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
        if not isinstance(spec.actions, spaces.Discrete):
            raise BadInput(
                f"DQN needs Discrete actions, but the action space is {spec.actions}. Use PPO, or SAC for a Box."
            )
        self.schedule = epsilon
        self.network = QNetwork(spec, model, dueling, quantiles)
        self.memory_size, self.has_value = self.network.torso.memory_size, True
        self.exploration_size = 2 * (epsilon.longest_repeat > 1)  # a held action, and for how many more steps
        self._mean_repeat = sum(1 / steps for steps in range(1, epsilon.longest_repeat + 1))

    def sample(self, obs: Tensors, memory: Tensor | None, rank: Tensor) -> Decision:
        q, memory = self.network(self.observations(obs), memory)
        best, greedy = only_legal(q, obs.get(MASK)).max(-1)
        chance = torch.rand(len(q), 1 + q.shape[-1], device=q.device)  # column 0: whether to explore
        random = only_legal(chance[:, 1:], obs.get(MASK)).argmax(-1)
        epsilon, carried = self.epsilon(rank), None
        explores = chance[:, 0] < epsilon
        if self.exploration_size:
            explores, random, carried = self._repeat(obs, chance[:, 0], epsilon, random)
        action = torch.where(explores, random, greedy)
        return Decision({"action": action}, {"epsilon": epsilon, "q": best}, memory, carried)

    def mode(self, obs: Tensors, memory: Tensor | None) -> tuple[Tensor, Tensor | None]:
        q, memory = self.network(self.observations(obs), memory)
        return only_legal(q, obs.get(MASK)).argmax(-1), memory

    def state_value(self, obs: Tensors, memory: Tensor | None) -> Tensor:
        return only_legal(self.network(self.observations(obs), memory)[0], obs.get(MASK)).amax(-1)

    def cloning_loss(self, obs: Tensors, action: Tensor, bf16: bool = False) -> Tensor:
        """Takes the values for logits."""
        q = only_legal(self.network(self.observations(obs), None, bf16)[0], obs.get(MASK))
        return nn.functional.cross_entropy(q, action, reduction="none")

    def epsilon(self, rank: Tensor) -> Tensor:
        schedule = self.schedule
        ladder = schedule.kind == "ladder"
        end = schedule.base ** (1 + schedule.spread * rank) if ladder else torch.full_like(rank, schedule.end)
        if schedule.steps == 0:
            return end
        left = (1 - self.clock.env_steps / schedule.steps).clamp(min=0)
        return end + (schedule.start - end) * left

    def _repeat(self, obs: Tensors, chance: Tensor, epsilon: Tensor, random: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Temporally extended exploration (Dabney et al. 2021). Epsilon stays the share of random actions."""
        held, left = self.exploration(obs).long().unbind(-1)
        goes_on = (left > 0) & obs[MASK].gather(-1, held[:, None])[:, 0] if MASK in obs else left > 0
        begins = chance < epsilon / (epsilon + self._mean_repeat * (1 - epsilon))
        length = (1 / torch.rand_like(chance)).clamp(max=self.schedule.longest_repeat).long()
        action, left = torch.where(goes_on, held, random), torch.where(goes_on, left, begins * length) - 1
        return goes_on | begins, action, torch.stack([action, left], -1).float()


def only_legal(scores: Tensor, mask: Tensor | None) -> Tensor:
    """`scores`, with minus infinity for the actions that `mask` forbids."""
    return scores if mask is None else torch.where(mask, scores, -torch.inf)

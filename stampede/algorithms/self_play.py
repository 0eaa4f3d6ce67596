"""PPO against the present policy and a pool of earlier ones (Bansal et al. 2018).

Against itself alone, a policy forgets how to beat what it no longer plays, and can go round in circles. So in a share
of the games it takes only one seat, and an earlier policy takes the others. That opponent travels to the actors inside
the policy's weights, and the whole pool is in the learner's checkpoint.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from stampede.algorithms import ppo
from stampede.algorithms.base import Tools
from stampede.arrays import select
from stampede.envs.spec import AGENT, Spec
from stampede.errors import BadInput
from stampede.networks.config import ModelConfig
from stampede.policies.actor_critic import ActorCritic
from stampede.policies.base import Decision, Policy
from stampede.replay.rollout import RolloutBuffer
from stampede.settings import setting
from stampede.tensors import Tensors


class WithOpponent(ActorCritic):
    """In the environments whose rank is in the highest `share`, `sample` lets the `opponent` take all seats but one."""

    critic_prefixes = (*ActorCritic.critic_prefixes, "opponent.")
    share = 0.0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.opponent = ActorCritic(*args, **kwargs).requires_grad_(False)

    def sample(self, obs: Tensors, memory: Tensor | None, rank: Tensor) -> Decision:
        own, theirs = super().sample(obs, memory, rank), self.opponent.sample(obs, memory, rank)
        # Those environments are split evenly among the seats that the present policy can take.
        seat = ((1 - rank) * (self.spec.agents / max(self.share, 1e-9))).floor()
        by_opponent = (seat < self.spec.agents) & (seat != obs[AGENT]) & (rank > 0) & (self.share > 0)
        action = select(by_opponent, theirs.stored["action"], own.stored["action"])
        memory = None if own.memory is None else select(by_opponent, theirs.memory, own.memory)
        return own._replace(stored=own.stored | {"action": action, "by_opponent": by_opponent}, memory=memory)


@dataclass
class Config(ppo.Config):
    """Self-play, for agents that play against each other. It has PPO's settings, and these."""

    pool: int = setting(16, "Earlier policies that are kept, drawn evenly from the whole run.", low=1, high=256)
    pool_share: float = setting(0.25, "The share of the games that are against the pool.", low=0, high=1)

    policy_class = WithOpponent

    def policy(self, spec: Spec, model: ModelConfig) -> ActorCritic:
        if spec.agents < 2:
            raise BadInput("Self-play needs a PettingZoo environment with two agents or more. For one agent, use ppo.")
        policy = super().policy(spec, model)
        assert isinstance(policy, WithOpponent)
        policy.share = self.pool_share
        return policy

    def build(self, policy: Policy, tools: Tools) -> "SelfPlay":
        assert isinstance(policy, WithOpponent)
        return SelfPlay(self, policy, tools)


class SelfPlay(ppo.PPO):
    policy: WithOpponent

    def __init__(self, config: Config, policy: WithOpponent, tools: Tools) -> None:
        super().__init__(config, policy, tools)
        self.pool = Pool(policy, config.pool)

    def prepare(self, rollout: RolloutBuffer) -> tuple[Tensors, Tensors]:
        rollout.rows["final"].logical_or_(rollout.rows["by_opponent"])  # so that nothing learns from those moves
        return super().prepare(rollout)

    def conclude(self, rollout: RolloutBuffer) -> None:
        super().conclude(rollout)
        self.pool.offer(self.policy)
        self.pool.draw_into(self.policy.opponent)


class Pool(nn.Module):
    """A uniform sample of the policies of all iterations so far, kept by reservoir sampling (Vitter 1985)."""

    def __init__(self, policy: WithOpponent, size: int) -> None:
        super().__init__()
        self.size, self.offered = size, nn.Buffer(policy.clock.env_steps.new_zeros(1))
        for name, tensor in policy.opponent.state_dict().items():
            self.register_buffer(name.replace(".", "/"), tensor.new_zeros(size, *tensor.shape))

    def offer(self, policy: WithOpponent) -> None:
        """The n-th policy takes a free slot, or else a random one with the probability size / n."""
        slot = torch.where(self.offered < self.size, self.offered, _random_below(self.offered + 1))
        taken, slot, present = slot < self.size, slot.clamp(max=self.size - 1), policy.state_dict()
        for name in policy.opponent.state_dict():
            kept = self.get_buffer(name.replace(".", "/"))
            kept.index_copy_(0, slot, select(taken, present[name][None], kept.index_select(0, slot)))
        self.offered.add_(1)

    def draw_into(self, opponent: ActorCritic) -> None:
        slot = _random_below(self.offered.clamp(max=self.size))
        for name, tensor in opponent.state_dict().items():
            tensor.copy_(self.get_buffer(name.replace(".", "/")).index_select(0, slot)[0])


def _random_below(end: Tensor) -> Tensor:
    return (torch.rand(1, dtype=torch.float64, device=end.device) * end).long()

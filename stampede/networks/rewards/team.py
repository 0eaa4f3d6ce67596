"""Scaling the rewards of a team, whose agents may be paid in different units."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from stampede.networks.per_agent import is_agent
from stampede.networks.rewards.scaler import RewardScaler, Scaler
from stampede.networks.rewards.steps import Steps
from stampede.tensors import Tensors

_APART, _TOGETHER = 1.0, 0.5  # the distances at which agents get their own statistics, and lose them again
_EVIDENCE = 10  # rewards that span the ordinary range, or as many smaller ones as have the same sum of squares


class TeamScaler(Scaler):
    """Agents that are paid alike share the statistics of the whole `team`. Otherwise they are `apart`, and each is
    scaled by its `own`, as if it played alone.

    Shared statistics know a rare reward as soon as any agents have had it, and they keep the agents of a shared network
    from learning different values for the same state.
    """

    def __init__(self, team: RewardScaler, own: RewardScaler) -> None:
        super().__init__()
        self.team, self.own, self.agents = team, own, own.columns
        self.apart = nn.Buffer(torch.zeros(1, dtype=torch.bool))

    def add(self, steps: Steps) -> None:
        steps = steps._replace(ids=steps.ids // self.agents)  # a glitch that all agents get is one glitch
        self.team.add(steps)
        self.own.add(self._for_each_agent(steps))
        distance, evidence = self._compare(steps.ids.amax() + 1)
        differs = torch.where(self.apart, distance > _TOGETHER, (distance > _APART) & (evidence >= _EVIDENCE))
        self.apart.copy_((differs & (self.own.moments.count > 0)).any())

    def scaled(self, steps: Steps) -> Tensors:
        own = self.own.scaled(self._for_each_agent(steps))
        if steps.agent is not None:
            own = {key: values.gather(-1, steps.agent[..., None].long())[..., 0] for key, values in own.items()}
        return {key: torch.where(self.apart, own[key], values) for key, values in self.team.scaled(steps).items()}

    def metrics(self) -> Tensors:
        """While the agents are apart, these are their means."""
        own = {"reward_offset": self.own.offset.mean(), "reward_scale": self.own.scale.mean()}
        return {key: torch.where(self.apart[0], own[key], value) for key, value in self.team.metrics().items()}

    def _for_each_agent(self, steps: Steps) -> Steps:
        """The steps with the agents in turn along the last axis. Those from replay count only for their own agent."""
        if steps.agent is None:
            return steps
        repeated = steps.map(lambda values: values[..., None].expand(*values.shape, self.agents))
        return repeated._replace(counted=repeated.counted & is_agent(steps.agent, self.agents))

    def _compare(self, played: Tensor) -> tuple[Tensor, Tensor]:
        """How far each agent's mean and deviation are from the team's, in the lesser deviation, and the evidence.

        An agent that has missed a rare reward by chance has little evidence. Replay draws a step many times, so no more
        steps count than each agent can have `played`.
        """
        own, team = self.own.moments, self.team.moments
        shift = own.mean - team.mean
        distance = shift.hypot(own.std - team.std) / own.std.minimum(team.std)
        square = team.variance.maximum(own.variance + shift.square())
        return distance, own.count.minimum(played) * square / self.own.width.maximum(self.team.width).double().square()


def for_agents(make: Callable[[int], RewardScaler], agents: int) -> Scaler:
    """`make` gives a scaler with so many columns."""
    return make(1) if agents == 1 else TeamScaler(make(1), make(agents))

"""A team whose agents have unequal spaces, as one `Spec`.

Its observation is a Dict with an entry for each agent, and so is its action unless all agents have the same actions.
An agent's network reads only that agent's entry, and only that agent's entry of its action is played.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from stampede.arrays import Batch
from stampede.envs.spec import MASK, OBSERVATION, Space, Spec, without_mask


def joined_spaces(agents: Sequence[str], own: Sequence[Spec]) -> tuple[Space, Space]:
    """The team's observation space and action space."""
    by_name = dict(zip(agents, own, strict=True))
    observations = spaces.Dict({name: without_mask(spec.observations) for name, spec in by_name.items()})
    if all(spec.actions == own[0].actions for spec in own):
        return observations, own[0].actions
    return observations, spaces.Dict({name: spec.actions for name, spec in by_name.items()})


def seen_by(spec: Spec, agent: int) -> Spec:
    """`spec` with only the observations that this agent's network reads."""
    if not (spec.team and spec.team.own):
        return spec
    own = {spec.team.agents[agent]: without_mask(spec.team.own[agent].observations)}
    return dataclasses.replace(spec, observations=spaces.Dict(own))


class Member:
    """The agent with that `index` in a team, and its place in the team's arrays. `spec` has the agent's own spaces."""

    def __init__(self, team: Spec, index: int) -> None:
        assert team.team
        self.name, self.spec = team.team.agents[index], team.team.own[index]
        prefix = f"{OBSERVATION}.{self.name}"
        self.keys = {part.key: part.key.replace(OBSERVATION, prefix, 1) for part in self.spec.parts}
        """The team's key for each of the agent's own."""
        self._is_entry = self.spec.actions != team.actions
        # The parts of a Dict are in the order of their keys.
        by_name = dict(zip(team.team.agents, team.team.own, strict=True))
        earlier = [spec for name, spec in by_name.items() if self._is_entry and name < self.name]
        first_flag = sum(sum(spec.choices) for spec in earlier)
        self.flags = slice(first_flag, first_flag + sum(self.spec.choices))
        """Where the team's mask has the agent's."""
        choices = np.arange(len(self.spec.choices)) + sum(len(spec.choices) for spec in earlier)
        amounts = np.arange(self.spec.action_tree.amounts) + sum(spec.action_tree.amounts for spec in earlier)
        self.elements: list[int] = [*choices.tolist(), *(amounts + len(team.choices)).tolist()]
        """Where the team's action has the agent's."""
        self.columns: list[int] = [*range(first_flag, self.flags.stop), *(amounts + sum(team.choices)).tolist()]
        """The same in an action whose choices are one-hot."""

    def views(self, rows: Mapping[str, Any]) -> Batch:
        """The agent's part of the team's `rows`, under its own keys."""
        mask = {MASK: rows[MASK][:, self.flags]} if self.spec.masked else {}
        return {own: rows[key] for own, key in self.keys.items()} | mask

    def command(self, commands: Any) -> Any:
        """The agent's own command in the team's, or a batch of them."""
        if not self._is_entry:
            return commands
        return commands[..., self.elements].reshape((*commands.shape[:-1], *self.spec.action_tree.shape))


def members_of(spec: Spec) -> list[Member]:
    """The agents of a team with unequal spaces. Any other spec has no members."""
    return [Member(spec, index) for index in range(len(spec.team.own))] if spec.team else []

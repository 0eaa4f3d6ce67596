"""What a policy sees and does, as flat named arrays."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gymnasium import spaces

from stampede.arrays import Batch, library_of
from stampede.envs.spaces.actions import ActionTree
from stampede.envs.spaces.columns import Columns
from stampede.envs.spaces.parts import OBSERVATION as OBSERVATION
from stampede.envs.spaces.parts import Part as Part
from stampede.envs.spaces.parts import Path, nested_like, parts_of
from stampede.envs.spaces.parts import Space as Space
from stampede.envs.spaces.parts import categories as categories
from stampede.envs.spaces.sets import MOST_ROWS, PRESENT, PaddedSequence, RowSet, replaced, sequences_in
from stampede.errors import BadInput, nearest

MASK = "action_mask"
AGENT = "agent"  # in a team, the index of the agent that a row belongs to
STATE = "state"  # what only a critic sees: the state of a whole team, or a simulator's privileged observations


@dataclass(frozen=True)
class Team:
    agents: tuple[str, ...]
    state: Space | None  # the space of the environment's `state()`, if it has one
    critic: str = "own"  # `state` or `observations` if rows also hold that state, or all agents' observations
    why_no_state: str = field(default="", compare=False)  # the error, if there is a `state()` but it fails
    turns: bool = False  # whether the agents move one at a time
    own: tuple["Spec", ...] = ()  # each agent's spaces, if they are unequal; see `stampede.envs.spaces.unequal`

    def __str__(self) -> str:
        return ", ".join(self.agents) + (f" in a state{list(self.state.shape or ())}" if self.state else "")


@dataclass
class Spec:
    """The spaces of an environment or of each agent in its team, its masks, and how many frames are seen at once.

    A policy acts on `parts`. A row stores `all_parts`: those, and any `state_parts` for a critic. For a single agent
    these are the `privileged` entries of its observation. A policy that learns from a table also has its `columns`.
    The parts are those of the `padded` space, in which each Sequence has as many rows as its entry in `sets` says.
    """

    observations: Space
    actions: Space
    masked: bool = False
    frames: int = 1
    team: Team | None = None
    privileged: Space | None = None
    columns: Columns | None = None
    costs: tuple[str, ...] = ()  # the keys of a step's info that have limits
    sets: tuple[RowSet, ...] = ()
    hindsight: int = 0  # if goals are relabelled, the most steps from a step to its new goal

    def __post_init__(self) -> None:
        observations, actions, team = self.observations, self.actions, self.team
        self.action_tree = ActionTree(actions)
        self.choices, self.agents = self.action_tree.choices, len(team.agents) if team else 1
        self.turns = bool(team and team.turns)
        self.mask_in_observation = isinstance(observations, spaces.Dict) and MASK in observations.spaces
        self.masked = self.masked or self.mask_in_observation
        limits = {each.flags: each.rows for each in self.sets}
        self.sequences = [
            PaddedSequence(part, limits.get(f"{part.key}.{PRESENT}", MOST_ROWS)) for part in sequences_in(observations)
        ]
        self.padded = replaced(observations, {each.part.path: each.space for each in self.sequences})
        roles = dict.fromkeys(limits, "flags") | {key: "rows" for each in self.sets for key in each.arrays}
        shown = _shown_parts(self.padded, OBSERVATION)
        self.parts = tuple(dataclasses.replace(part, in_set=roles.get(part.key, "")) for part in shown)
        self.state_parts = self._state_parts()
        self.all_parts = self.parts + self.state_parts
        self.observed_parts = self.parts if team else self.all_parts  # the parts that the environment's observation has

        if not self.parts:
            raise BadInput(f"The observation space {observations} holds nothing to observe.")
        if len({part.key for part in self.parts}) < len(self.parts):
            raise BadInput(f"Two entries of {observations} have the same dotted name. Rename one.")
        if self.masked and not self.choices:
            raise BadInput(f"An {MASK} needs an action with a discrete part, not {actions}.")

    def with_critic(self, critic: str) -> "Spec":
        """The spec for that `algorithm.critic`. If a team has no `state()`, all its observations stand in for it."""
        if self.team and critic == "state" and self.team.state is None and not self.team.why_no_state:
            critic = "observations"
        team = self.team and dataclasses.replace(self.team, critic=critic)
        return dataclasses.replace(self, team=team, privileged=None if critic == "own" else self.privileged)

    @property
    def input_width(self) -> int:
        """How many numbers the policy sees at once, with categories one-hot."""
        return self.frames * sum(part.width for part in self.parts)

    def is_sequence(self, rows: RowSet) -> bool:
        return any(rows.flags in each.keys for each in self.sequences)

    def present(self, rows: RowSet, obs: Batch) -> Any:
        """A set's flags in a batch of observations, [..., row]."""
        if rows.flags == MASK:
            first = self.action_tree.row_values[rows.choices[0]].start
            return obs[MASK][..., first : first + rows.rows]
        if rows.flags:
            return obs[rows.flags] != 0
        part = next(part for part in self.parts if part.key == rows.arrays[0])
        column = obs[part.key][(..., *[0] * (len(part.shape) - 1))]
        return library_of(column).ones_like(column) != 0

    def allowed(self, obs: Batch) -> Any:
        """The action mask for a batch of observations, or None if all is allowed. It forbids choosing an absent row.

        If that leaves a choice no value, as with an empty set, it keeps the first that the environment allows.
        """
        mask = obs.get(MASK)
        for rows, choice in [(each, choice) for each in self.sets if each.flags for choice in each.choices]:
            present, values = self.present(rows, obs), self.action_tree.row_values[choice][: rows.rows]
            if "step" in obs and present.ndim > obs["step"].ndim + 1:
                present = present[..., -1, :]  # of the newest frame
            xp, (begin, end) = library_of(present), self.action_tree.spans[choice]
            if mask is None:
                mask = xp.broadcast_to(xp.ones_like(present[..., :1]), (*present.shape[:-1], sum(self.choices)))
            own = mask[..., begin:end]
            kept = _and_at(own, values.start - begin, present[..., : len(values)])
            mask = _and_at(mask, begin, kept | (~kept.any(-1)[..., None] & (own.cumsum(-1) == 1)))
        return mask

    def stacked_shape(self, part: Part) -> tuple[int, ...]:
        """The shape in which the policy gets `part`: stacked frames come first, oldest to newest."""
        return (self.frames, *part.shape) if self.frames > 1 else part.shape

    def nest(self, parts: Mapping[str, Any]) -> Any:
        """An observation as the environment nests it, from its parts by key and from any mask that it holds."""
        by_path = {part.path: parts[part.key] for part in self.parts}

        def value_at(path: Path) -> Any:
            return self.action_tree.mask_at(parts[MASK], path[1:]) if path[:1] == (MASK,) else by_path.get(path)

        return nested_like(self.padded, value_at)

    def fits(self, trained: "Spec") -> bool:
        """Whether a policy for `trained` can act here. Observations may have other bounds, and agents another order."""
        critic = trained.team.critic if trained.team else "state" if trained.privileged else "own"
        ours, theirs = self.columns, trained.columns
        if ours and theirs and (ours.observations, ours.actions) != (theirs.observations, theirs.actions):
            return False
        return dataclasses.replace(self.with_critic(critic), sets=trained.sets)._outline() == trained._outline()

    def __str__(self) -> str:
        obs = ", ".join(map(self._describe, self.parts))
        who = f"{self.team}, each " if self.team else ""
        actions = str(self.actions)
        if columns := self.columns:
            named = (f"{name}{columns.categories.get(name, '')}" for name in columns.observations)
            obs = f"{', '.join(named):.300}"
            actions = f"{', '.join(columns.actions)} {columns.choices or actions!s:.300}"
        return f"{who}{obs} -> {'masked ' if self.masked else ''}{actions}"

    def _describe(self, part: Part) -> str:
        return f"{part.key} {part.space if part.categorical else f'{part.dtype}{list(self.stacked_shape(part))}'}"

    def _outline(self) -> tuple[Any, ...]:
        """All that must be equal for one spec to fit another."""
        parts = [(p.key, p.dtype.kind, self.stacked_shape(p), p.categorical and p.space) for p in self.all_parts]
        names = (
            (self.columns.categories, self.columns.choices, self.columns.part_choices) if self.columns else ({}, [], {})
        )
        return parts, self.actions, self.masked, self.team and (set(self.team.agents), self.turns), names

    def _state_parts(self) -> tuple[Part, ...]:
        if self.team is None:
            return state_parts(self.privileged) if self.privileged else ()
        if self.team.critic == "own":
            return ()
        if self.team.critic == "observations":
            return tuple(Part((place, *p.path), p.space, STATE) for place in range(self.agents) for p in self.parts)
        if self.team.state is None:
            raise BadInput(
                "algorithm.critic=state needs the environment's state(), and a state_space unless that gives one "
                f"array. Or set algorithm.critic=observations. Asking for the state ended in {self.team.why_no_state}"
            )
        return state_parts(self.team.state)


def with_keys(observations: Space, keys: Sequence[str], setting: str = "env.observation_keys") -> Space:
    """Only those `keys` of a Dict, and its action mask. With no keys, all of it."""
    if not keys:
        return observations
    if not isinstance(observations, spaces.Dict):
        raise BadInput(f"{setting} needs a Dict observation, but it is {observations}.")
    known = list(map(str, observations.spaces))
    if missing := [key for key in keys if key not in known]:
        key = missing[0]
        raise BadInput(f"{setting}: there is no key {key} among {', '.join(known)}.{nearest(key, known)}")
    return spaces.Dict([(key, space) for key, space in observations.spaces.items() if str(key) in (*keys, MASK)])


def split_keys(observations: Space, keys: Sequence[str], critic_keys: Sequence[str]) -> tuple[Space, Space | None]:
    """The space that the policy sees, and the space that only the critic sees."""
    if not critic_keys:
        return with_keys(observations, keys), None
    if both := set(keys) & set(critic_keys):
        raise BadInput(f"{min(both)} is in both env.observation_keys and env.critic_keys. The critic sees both lists.")
    privileged: Any = with_keys(observations, critic_keys, "env.critic_keys")
    own: Any = with_keys(observations, keys)
    return spaces.Dict([entry for entry in own.items() if str(entry[0]) not in critic_keys]), privileged


def state_parts(space: Space) -> tuple[Part, ...]:
    return _shown_parts(space, STATE)


def without_mask(observations: Space) -> Space:
    if not isinstance(observations, spaces.Dict):
        return observations
    return spaces.Dict([(key, space) for key, space in observations.spaces.items() if key != MASK])


def is_observation(key: str) -> bool:
    return key.partition(".")[0] in (OBSERVATION, STATE)


def is_policy_input(key: str) -> bool:
    """Whether `key` is among what a policy is shown."""
    return key in (MASK, AGENT, "step") or is_observation(key)


def policy_inputs(batch: Batch, time: int | slice) -> Batch:
    """What a policy is shown at that `time` of each slice."""
    return {key: value[:, time] for key, value in batch.items() if is_policy_input(key)}


def _and_at(mask: Any, start: int, flags: Any) -> Any:
    """`mask` with those of its values from `start` on cleared that `flags` clears."""
    end = start + flags.shape[-1]
    pieces = mask[..., :start], mask[..., start:end] & flags, mask[..., end:]
    return library_of(mask).concatenate([piece for piece in pieces if piece.shape[-1]], -1)


def _shown_parts(space: Space, root: str) -> tuple[Part, ...]:
    """The parts that a network is shown: not the action mask, and no array without elements."""
    return tuple(part for part in parts_of(without_mask(space), root) if part.size)

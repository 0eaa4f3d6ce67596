"""What a policy sees and does, as flat named arrays."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from stampede.arrays import Array, Batch
from stampede.envs.columns import Columns
from stampede.errors import BadInput, nearest

OBSERVATION = "observation"
MASK = "action_mask"
AGENT = "agent"  # in a team, the index of the agent that a row belongs to
STATE = "state"  # what only a critic sees: of the whole team, or of the simulator's inside

Space = spaces.Space[Any]
_SMALL = 255
_LEAVES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


@dataclass(frozen=True)
class Part:
    """One array of a possibly nested observation."""

    path: tuple[str | int, ...]
    space: Space
    root: str = OBSERVATION

    @cached_property
    def key(self) -> str:
        """`observation`, or `observation.arm.0` for `observation["arm"][0]`."""
        return ".".join(map(str, (self.root, *self.path)))

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(int, self.space.shape or ()))

    @cached_property
    def categorical(self) -> bool:
        return isinstance(self.space, spaces.Discrete | spaces.MultiDiscrete)

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """As stored. Bytes stay bytes, and categories are int64.

        Other numbers are float32, unless the space has a wider type and allows large values. Those are float64, so
        that a timestamp keeps its digits until it is centred.
        """
        if self.categorical:
            return np.dtype(np.int64)
        dtype = np.dtype(self.space.dtype)
        if dtype.itemsize == 1 or not isinstance(self.space, spaces.Box):
            return dtype
        small = (self.space.low >= -_SMALL).all() and (self.space.high <= _SMALL).all()
        return np.dtype(np.float32 if small or np.can_cast(dtype, np.float32) else np.float64)

    def pick(self, observation: Any) -> Any:
        for name in self.path:
            observation = observation[name]
        return observation


@dataclass(frozen=True)
class Team:
    agents: tuple[str, ...]
    state: Space | None  # of the environment's `state()`, if it has one
    critic: str = "own"  # whether rows also hold that `state`, or all agents' `observations`
    why_no_state: str = field(default="", compare=False)  # if there is a `state()`, but it fails

    def __str__(self) -> str:
        return ", ".join(self.agents) + (f" in a state{list(self.state.shape or ())}" if self.state else "")


class Spec:
    """The spaces of an environment or of each agent in its team, its masks, and how many frames are seen at once.

    A policy acts on `parts`. A row stores `all_parts`: those, and any `state_parts` for a critic. For a single agent
    these are the `privileged` entries of its observation. A policy that learns from a table also has its `columns`.
    """

    def __init__(
        self,
        observations: Space,
        actions: Space,
        masked: bool = False,
        frames: int = 1,
        team: Team | None = None,
        privileged: Space | None = None,
        columns: Columns | None = None,
    ) -> None:
        self.observations, self.privileged, self.columns = observations, privileged, columns
        self.actions = actions
        self.frames = frames
        self.mask_in_observation = isinstance(observations, spaces.Dict) and MASK in observations.spaces
        self.masked = masked or self.mask_in_observation
        self.team, self.agents = team, len(team.agents) if team else 1
        self.parts = tuple(_parts(observations, (), OBSERVATION))
        self.state_parts = self._state_parts()
        self.all_parts = self.parts + self.state_parts
        self.observed_parts = self.parts if team else self.all_parts  # that an observation holds

        if not self.parts:
            raise BadInput(f"The observation space {observations} holds nothing to observe.")
        if len({part.key for part in self.parts}) < len(self.parts):
            raise BadInput(f"Two entries of {observations} have the same dotted name. Rename one.")
        if not isinstance(actions, _LEAVES):
            raise BadInput(
                f"The action space is a {type(actions).__name__}, {actions}. "
                "Stampede takes Discrete, MultiDiscrete, MultiBinary and Box actions."
            )
        if 0 in (actions.shape or ()):
            raise BadInput(f"The action space {actions} has no elements, so there is nothing to decide.")
        if self.masked and not isinstance(actions, spaces.Discrete | spaces.MultiDiscrete):
            raise BadInput(f"An {MASK} needs Discrete or MultiDiscrete actions, not {actions}.")
        self.choices = () if isinstance(actions, spaces.Box) else tuple(categories(actions)[1].tolist())

    def with_critic(self, critic: str) -> "Spec":
        """PettingZoo makes `state()` optional. Without one, all agents' observations stand in for it."""
        if self.team and critic == "state" and self.team.state is None and not self.team.why_no_state:
            critic = "observations"
        team = self.team and dataclasses.replace(self.team, critic=critic)
        privileged = None if critic == "own" else self.privileged
        return Spec(self.observations, self.actions, self.masked, self.frames, team, privileged, self.columns)

    def with_columns(self, columns: Columns | None) -> "Spec":
        return Spec(self.observations, self.actions, self.masked, self.frames, self.team, self.privileged, columns)

    def with_spaces(self, observations: Space, actions: Space) -> "Spec":
        return Spec(observations, actions, self.masked, self.frames, self.team, self.privileged, self.columns)

    def stacked_shape(self, part: Part) -> tuple[int, ...]:
        """The shape in which the policy gets `part`: stacked frames come first, oldest to newest."""
        return (self.frames, *part.shape) if self.frames > 1 else part.shape

    def nest(self, parts: Mapping[str, Any]) -> Any:
        """The parts, given by key, put together like an observation. The mask is included if it is given."""

        def build(space: Space, key: str) -> Any:
            if key == f"{OBSERVATION}.{MASK}":
                mask, one_each = parts.get(MASK), isinstance(space, spaces.Tuple) and MASK in parts
                return tuple(np.split(parts[MASK], np.cumsum(self.choices)[:-1], axis=-1)) if one_each else mask
            if isinstance(space, spaces.Dict):
                inner = {name: build(entry, f"{key}.{name}") for name, entry in space.spaces.items()}
                return {name: value for name, value in inner.items() if value is not None}
            if isinstance(space, spaces.Tuple):
                return tuple(build(entry, f"{key}.{index}") for index, entry in enumerate(space.spaces))
            return parts.get(key)

        return build(self.observations, OBSERVATION)

    def fits(self, trained: "Spec") -> bool:
        """Whether `trained` can stand in for it. They may differ in a Box's bounds and in the order of agents."""
        critic = trained.team.critic if trained.team else "state" if trained.privileged else "own"
        if self.columns and trained.columns and self.columns.observations != trained.columns.observations:
            return False
        return self.with_critic(critic)._outline() == trained._outline()

    def __eq__(self, other: object) -> bool:
        fields = ("observations", "actions", "masked", "frames", "team", "privileged", "columns")
        return isinstance(other, Spec) and all(getattr(self, f) == getattr(other, f) for f in fields)

    def __str__(self) -> str:
        obs = ", ".join(map(self._describe, self.parts))
        who = f"{self.team}, each " if self.team else ""
        actions = str(self.actions)
        if columns := self.columns:
            named = (f"{name}{columns.categories.get(name, '')}" for name in columns.observations)
            obs, actions = (
                f"{', '.join(named):.300}",
                f"{', '.join(columns.actions)} {columns.choices or actions!s:.300}",
            )
        return f"{who}{obs} -> {'masked ' if self.masked else ''}{actions}"

    def _describe(self, part: Part) -> str:
        return f"{part.key} {part.space if part.categorical else f'{part.dtype}{list(self.stacked_shape(part))}'}"

    def _outline(self) -> tuple[Any, ...]:
        parts = [(p.key, p.dtype.kind, self.stacked_shape(p), p.categorical and p.space) for p in self.all_parts]
        names = (self.columns.categories, self.columns.choices) if self.columns else ({}, [])
        return parts, self.actions, self.masked, self.team and set(self.team.agents), names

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
    """What the policy sees, and what the critic sees beside that."""
    if not critic_keys:
        return with_keys(observations, keys), None
    if both := set(keys) & set(critic_keys):
        raise BadInput(f"{min(both)} is in both env.observation_keys and env.critic_keys. The critic sees both lists.")
    privileged: Any = with_keys(observations, critic_keys, "env.critic_keys")
    own: Any = with_keys(observations, keys)
    return spaces.Dict([entry for entry in own.items() if str(entry[0]) not in critic_keys]), privileged


def state_parts(space: Space) -> tuple[Part, ...]:
    return tuple(_parts(space, (), STATE))


def categories(space: Space) -> tuple[Array, Array]:
    """The first value and the number of values of each element of a discrete space, both flat."""
    if isinstance(space, spaces.Discrete):
        return np.array([space.start], np.int64), np.array([space.n], np.int64)
    if isinstance(space, spaces.MultiDiscrete):
        return space.start.ravel().astype(np.int64), space.nvec.ravel().astype(np.int64)
    count = int(np.prod(space.shape or ()))
    return np.zeros(count, np.int64), np.full(count, 2, np.int64)


def is_observation(key: str) -> bool:
    return key.partition(".")[0] in (OBSERVATION, STATE)


def is_policy_input(key: str) -> bool:
    """Whether `key` is among what a policy is shown."""
    return key in (MASK, AGENT, "step") or is_observation(key)


def policy_inputs(batch: Batch, time: int | slice) -> Batch:
    """What a policy is shown at that `time` of each slice."""
    return {key: value[:, time] for key, value in batch.items() if is_policy_input(key)}


def _parts(space: Space, path: tuple[str | int, ...], root: str) -> Iterator[Part]:
    if isinstance(space, spaces.Dict):
        # Sorted, so that a policy does not depend on the order in which the keys were written.
        for name in sorted(space.spaces, key=str):
            if not isinstance(name, str | int):  # or a saved policy could not name it
                raise BadInput(f"{Part(path, space, root).key} has the key {name!r}. A key must be a str or an int.")
            if (*path, name) != (MASK,):
                yield from _parts(space[name], (*path, name), root)
    elif isinstance(space, spaces.Tuple):
        for index, inner in enumerate(space.spaces):
            yield from _parts(inner, (*path, index), root)
    elif isinstance(space, _LEAVES):
        if 0 not in (space.shape or ()):  # an array without elements tells the policy nothing
            yield Part(path, space, root)
    else:
        raise BadInput(
            f"{Part(path, space, root).key} is a {type(space).__name__} space. Stampede takes Box, Discrete, "
            "MultiDiscrete and MultiBinary observations, and Dict or Tuple of these."
            + (" To leave it out, list the other keys in env.observation_keys." if path and root == OBSERVATION else "")
        )

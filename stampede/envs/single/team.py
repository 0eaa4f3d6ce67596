"""The adapter for PettingZoo's parallel environments. Each agent is a lane of its own, as if it played alone."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from stampede.arrays import Array, Arrays
from stampede.envs.config import EnvConfig
from stampede.envs.single.copies import Copy, blank_step
from stampede.envs.single.seeding import first_reset
from stampede.envs.spaces.unequal import joined_spaces, members_of
from stampede.envs.spec import MASK, Spec, Team, state_parts, with_keys
from stampede.envs.steps.costs import COST, costs_in
from stampede.envs.steps.info import SCORE
from stampede.envs.steps.observed import Misfit, scalar, store, write_observation
from stampede.errors import BadInput

ParallelEnv = Any  # PettingZoo is not imported: only its users have it


def is_team(env: object) -> bool:
    return hasattr(env, "possible_agents") and callable(getattr(env, "observation_space", None))


def probe_team(env: ParallelEnv, name: str, frames: int, keys: Sequence[str] = ()) -> Spec:
    turns, agents = hasattr(env, "agent_iter"), env.possible_agents
    if not (turns or getattr(env, "metadata", {}).get("is_parallelizable", True)):
        raise BadInput(f"{name} is a turn-based game in a parallel wrapper. Give the game itself, as from `env`.")
    if not len(agents):
        raise BadInput(f"{name} has no agents in `possible_agents`.")
    own = [Spec(with_keys(env.observation_space(agent), keys), env.action_space(agent)) for agent in agents]
    match first_reset(env, name):
        case _ if turns:
            infos = env.infos | {env.agent_selection: env.last()[4]}
        case (Mapping(), Mapping() as infos):
            pass
        case _:
            raise BadInput(f"{name}: reset() must return (observations, infos), as PettingZoo's does.")
    team = dataclasses.replace(_team_of(env), turns=turns)
    masked = [MASK in infos.get(agent, {}) for agent in agents]
    if all(spec == own[0] for spec in own):
        return Spec(own[0].observations, own[0].actions, own[0].masked or any(masked), frames, team)
    # An agent that has no turn yet, or has not come yet, cannot show whether its info will have a mask.
    shown = [env.agent_selection] if turns else env.agents
    masked = [
        mask or (any(masked) and agent not in shown and bool(spec.choices))
        for agent, spec, mask in zip(agents, own, masked, strict=True)
    ]
    own = [dataclasses.replace(s, masked=s.masked or mask, frames=frames) for s, mask in zip(own, masked, strict=True)]
    team = dataclasses.replace(team, own=tuple(own))
    return Spec(*joined_spaces(team.agents, own), any(spec.masked for spec in own), frames, team)


class TeamCopy(Copy):
    """An agent that has finished, or has not come yet, is `absent`. The episode is over once none of them plays."""

    def __init__(self, env: ParallelEnv, spec: Spec, config: EnvConfig, rows: Arrays) -> None:
        super().__init__(env, spec, config, rows)
        self._lanes = {agent: lane for lane, agent in enumerate(_in_order(env.possible_agents, spec))}
        self._members = members_of(spec)
        of_members = {key for member in self._members for key in member.keys.values()}
        self._blank = {key: row for key, row in blank_step(spec, spec.agents, config).items() if key not in of_members}

    def _begin(self, first: Any) -> None:
        observations, infos = first
        self._observe(observations, infos, ended=set())
        if self.rows["absent"].all():
            raise Misfit(0, "no agent plays")

    def _play(self, commands: Array) -> bool:
        env, lanes, rows, absent = self.env, self._lanes, self.rows, self.rows["absent"]
        playing = {agent: lane for agent, lane in lanes.items() if not absent[lane]}
        lingering = set(env.agents) - playing.keys()  # they have ended, but are still listed
        result = env.step({agent: self._action(lane, commands) for agent, lane in playing.items()})
        if len(result) != 5:
            raise Misfit(min(playing.values()), "step() must return five dictionaries, as PettingZoo's does")
        observations, rewards, terminated, truncated, infos = result
        self.infos = {lane: infos.get(agent) for agent, lane in playing.items()}
        ended = {agent for agent in lanes if terminated.get(agent) or truncated.get(agent)}
        self._observe(observations, infos, ended)
        for agent in lanes.keys() - playing.keys():
            lane = lanes[agent]
            if rewards.get(agent):
                raise Misfit(lane, "it is paid without having acted. Let it play, and not end, until it is paid")
            if agent in lingering and not absent[lane]:
                raise Misfit(lane, "it has ended, but seems to play on. Take it out of `agents` when it ends")
        for agent, lane in playing.items():
            if agent not in rewards:
                raise Misfit(lane, "its reward is missing")
            rows["reward"][lane] = reward = scalar(rewards[agent], lane)
            rows["score"][lane] = scalar(infos[SCORE].get(agent, 0), lane) if SCORE in infos else reward
            rows["terminated"][lane], rows["truncated"][lane] = terminated.get(agent), truncated.get(agent)
            if self.spec.costs:
                rows[COST][lane] = costs_in(infos.get(agent), self.spec.costs, lane)
            if absent[lane] and agent not in ended:
                raise Misfit(lane, "it left `agents` without being terminated or truncated")
            if agent not in observations and not rows["terminated"][lane]:
                raise Misfit(lane, "its last observation, which a truncated episode bootstraps from, is missing")
        return bool(absent.all())

    def _observe(self, observations: Any, infos: Any, ended: set[Any]) -> None:
        """Writes who plays now, what they see, and the state if the critic sees it."""
        present = set(map(self._lane_of, self.env.agents))
        self._clear()
        for agent, lane in self._lanes.items():
            self.rows["absent"][lane] = absent = lane not in present or agent in ended
            if agent in observations:
                self._write(lane, observations[agent], infos.get(agent, {}))
            elif not absent:
                raise Misfit(lane, "its observation is missing")
        self._write_state()

    def _lane_of(self, agent: Any) -> int:
        if agent not in self._lanes:
            raise Misfit(0, f"{agent} is among `agents` but not among `possible_agents`")
        return self._lanes[agent]

    def _action(self, lane: int, commands: Array) -> Any:
        if not self._members:
            return self.spec.action_tree.nest(commands[lane])
        return self._members[lane].spec.action_tree.nest(self._members[lane].command(commands[lane]))

    def _clear(self) -> None:
        for key, values in self._blank.items():
            self.rows[key][...] = values

    def _write(self, lane: int, observation: Any, info: Mapping[str, Any]) -> None:
        """With unequal spaces, an agent's entry goes to every lane, since blanks would spoil its statistics."""
        member = self._members[lane] if self._members else None
        spec, rows = (member.spec, member.views(self.rows)) if member else (self.spec, self.rows)
        if member and self.spec.masked:
            self.rows[MASK][lane] = True
        if spec.masked:
            rows[MASK][lane] = False
        write_observation(spec, rows, lane, observation, info)
        for key in member.keys if member else ():
            rows[key][:] = rows[key][lane]

    def _write_state(self) -> None:
        spec, rows = self.spec, self.rows
        if spec.team and spec.team.critic == "state":
            state = _state(self.env)
            for part in spec.state_parts:
                store(rows[part.key][0, ...], part.pick(state), part.key, 0)
                rows[part.key][1:] = rows[part.key][0]


def _in_order(agents: list[Any], spec: Spec) -> list[Any]:
    """The agents in the order in which the policy knows them. Another copy may list them differently."""
    assert spec.team
    names = list(spec.team.agents)
    if sorted(map(str, agents)) != sorted(names):
        raise BadInput(f"One copy of the environment has the agents {names}, and another {agents}.")
    return sorted(agents, key=lambda agent: names.index(str(agent)))


def _team_of(env: ParallelEnv) -> Team:
    agents = tuple(map(str, env.possible_agents))
    try:
        state = _state(env)
        space = env.state_space if _has_state_space(env) else spaces.Box(-np.inf, np.inf, state.shape)
        state_parts(space)
    except NotImplementedError:
        return Team(agents, None)
    except Exception as error:  # which only matters to a critic that asks for the state
        return Team(agents, None, why_no_state=f"{type(error).__name__}: {error}")
    return Team(agents, space)


def _state(env: ParallelEnv) -> Any:
    """Without a space, nothing says that it is a picture or holds categories, so it is a vector of numbers."""
    if not hasattr(env, "state"):
        raise NotImplementedError
    if (state := env.state()) is None or not (_has_state_space(env) or np.size(state)):
        raise ValueError(f"state() returned {state}")
    return state if _has_state_space(env) else np.asarray(state, np.float32).ravel()


def _has_state_space(env: ParallelEnv) -> bool:
    return isinstance(getattr(env, "state_space", None), spaces.Space)

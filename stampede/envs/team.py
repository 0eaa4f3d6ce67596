"""The adapter for PettingZoo's parallel environments. Each agent is a lane of its own, as if it played alone."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from stampede.arrays import Array, Arrays
from stampede.envs.config import EnvConfig
from stampede.envs.copies import Copy, blank_step
from stampede.envs.info import SCORE, Measures, mean_measures, measures_of
from stampede.envs.observed import Misfit, scalar, store, write_observation
from stampede.envs.seeding import first_reset
from stampede.envs.spec import MASK, Spec, Team, state_parts, with_keys
from stampede.errors import BadInput

ParallelEnv = Any  # PettingZoo is not imported: only its users have it


def is_team(env: object) -> bool:
    return hasattr(env, "possible_agents") and callable(getattr(env, "observation_space", None))


def probe_team(env: ParallelEnv, name: str, frames: int, keys: Sequence[str] = ()) -> Spec:
    if hasattr(env, "agent_iter") or not getattr(env, "metadata", {}).get("is_parallelizable", True):
        raise BadInput(f"{name} is turn-based (AEC). Stampede takes parallel environments, as from `parallel_env`.")
    if not len(env.possible_agents):
        raise BadInput(f"{name} has no agents in `possible_agents`.")
    first, *others = env.possible_agents
    for kind, space_of in (("observation", env.observation_space), ("action", env.action_space)):
        for agent in others:
            if space_of(agent) != space_of(first):
                raise BadInput(
                    f"All agents of {name} must have the same {kind} space, but {first} has {space_of(first)} "
                    f"and {agent} has {space_of(agent)}. Pad them with a wrapper."
                )
    observations = with_keys(env.observation_space(first), keys)
    Spec(observations, env.action_space(first))  # refuses a space before it is sampled from
    match first_reset(env, name):
        case (Mapping(), Mapping() as infos):
            masked = any(MASK in infos.get(agent, {}) for agent in env.agents)
            return Spec(observations, env.action_space(first), masked, frames, _team_of(env))
    raise BadInput(f"{name}: reset() must return (observations, infos), as PettingZoo's does.")


class TeamCopy(Copy):
    """An agent that has finished, or has not come yet, is `absent`. The episode is over once none of them plays."""

    def __init__(self, env: ParallelEnv, spec: Spec, config: EnvConfig, rows: Arrays) -> None:
        super().__init__(env, spec, config, rows)
        self._lanes = {agent: lane for lane, agent in enumerate(_in_order(env.possible_agents, spec))}
        self._blank = blank_step(spec, spec.agents, config)
        self._infos: list[Any] = []  # of the agents who took the latest step

    def measures(self) -> Measures:
        return mean_measures(map(measures_of, self._infos))

    def _show(self, observation: Any, info: Any) -> None:
        self._observe(observation, info, ended=set())
        if self.rows["absent"].all():
            raise Misfit(0, "no agent plays")

    def _play(self, commands: Array) -> bool:
        env, lanes, rows, absent = self.env, self._lanes, self.rows, self.rows["absent"]
        playing = {agent: lane for agent, lane in lanes.items() if not absent[lane]}
        lingering = set(env.agents) - playing.keys()  # they have ended, but are still listed
        result = env.step({agent: self.spec.action_tree.nest(commands[lane]) for agent, lane in playing.items()})
        if len(result) != 5:
            raise Misfit(min(playing.values()), "step() must return five dictionaries, as PettingZoo's does")
        observations, rewards, terminated, truncated, infos = result
        self._infos = [infos.get(agent) for agent in playing]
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
            if absent[lane] and agent not in ended:
                raise Misfit(lane, "it left `agents` without being terminated or truncated")
            if agent not in observations and not rows["terminated"][lane]:
                raise Misfit(lane, "its last observation, which a truncated episode bootstraps from, is missing")
        return bool(absent.all())

    def _observe(self, observations: Any, infos: Any, ended: set[Any]) -> None:
        """Writes who plays now, what they see, and the state if the critic sees it."""
        env, spec, rows = self.env, self.spec, self.rows
        if strangers := [agent for agent in env.agents if agent not in self._lanes]:
            raise Misfit(0, f"{strangers[0]} is among `agents` but not among `possible_agents`")
        for key, values in self._blank.items():
            rows[key][...] = values
        for agent, lane in self._lanes.items():
            rows["absent"][lane] = agent not in env.agents or agent in ended
            if agent in observations:
                write_observation(spec, rows, lane, observations[agent], infos.get(agent, {}))
            elif not rows["absent"][lane]:
                raise Misfit(lane, "its observation is missing")
        if spec.team and spec.team.critic == "state":
            state = _state(env)
            for part in spec.state_parts:
                store(rows[part.key][0, ...], part.pick(state), part.key, 0)
                rows[part.key][1:] = rows[part.key][0]


def _in_order(agents: list[Any], spec: Spec) -> list[Any]:
    """As the policy knows them. Another copy of the environment may list them differently."""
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

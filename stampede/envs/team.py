"""The adapter for PettingZoo's parallel environments. Each agent is a lane of its own, as if it played alone."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from stampede.arrays import Array, Arrays
from stampede.envs.calls import EnvCall
from stampede.envs.info import SCORE, Measures, mean_measures, measures_of
from stampede.envs.observed import Misfit, blank, scalar, store, write_observation
from stampede.envs.spec import MASK, Spec, Team, state_parts, with_keys
from stampede.envs.steppers import Seeder, TimeStep, first_reset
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


class TeamStepper:
    """Steps parallel environments in turn. An agent that has finished, or not yet come, is `absent`.

    An environment is reset, as a step of its own, once none of its agents plays.
    """

    def __init__(self, envs: list[ParallelEnv], spec: Spec, seeds_all: bool = False) -> None:
        self._envs, self._spec, self._seeder = envs, spec, Seeder(seeds_all)
        self._lanes = [
            {agent: index * spec.agents + place for place, agent in enumerate(_in_order(env.possible_agents, spec))}
            for index, env in enumerate(envs)
        ]
        self._infos: list[list[Any]] = [[]] * len(envs)  # of the agents who took each environment's latest step
        self.absent = np.ones(len(envs) * spec.agents, bool)

    def reset(self, seed: int, first: int = 0) -> Arrays:
        observed = blank(self._spec, len(self.absent))
        for index, env in enumerate(self._envs):
            self._observe(index, observed, *self._seeder.reset(env, seed, first + index))
        return observed

    def call(self, call: EnvCall) -> None:
        for env in self._envs:
            call.apply(env)

    def step(self, commands: Array) -> TimeStep:
        out, scores = TimeStep.blank(self._spec, len(self.absent)), {}
        for index, (env, lanes) in enumerate(zip(self._envs, self._lanes, strict=True)):
            playing = {agent: lane for agent, lane in lanes.items() if not self.absent[lane]}
            if not playing:
                self._observe(index, out.observed, *env.reset())
                continue
            lingering = set(env.agents) - playing.keys()  # they have ended, but are still listed
            result = env.step({agent: commands[lane] for agent, lane in playing.items()})
            if len(result) != 5:
                raise Misfit(min(playing.values()), "step() must return five dictionaries, as PettingZoo's does")
            observations, rewards, terminated, truncated, infos = result
            self._infos[index] = [infos.get(agent) for agent in playing]
            ended = {agent for agent in lanes if terminated.get(agent) or truncated.get(agent)}
            self._observe(index, out.observed, observations, infos, ended)
            for agent in lanes.keys() - playing.keys():
                lane = lanes[agent]
                if rewards.get(agent):
                    raise Misfit(lane, "it is paid without having acted. Let it play, and not end, until it is paid")
                if agent in lingering and not self.absent[lane]:
                    raise Misfit(lane, "it has ended, but seems to play on. Take it out of `agents` when it ends")
            for agent, lane in playing.items():
                if agent not in rewards:
                    raise Misfit(lane, "its reward is missing")
                out.reward[lane] = scalar(rewards[agent], lane)
                if SCORE in infos:
                    scores[lane] = scalar(infos[SCORE].get(agent, 0), lane)
                out.terminated[lane], out.truncated[lane] = terminated.get(agent), truncated.get(agent)
                if self.absent[lane] and agent not in ended:
                    raise Misfit(lane, "it left `agents` without being terminated or truncated")
                if agent not in observations and not out.terminated[lane]:
                    raise Misfit(lane, "its last observation, which a truncated episode bootstraps from, is missing")
        return out.with_scores(scores)

    def measures(self, env: int) -> Measures:
        return mean_measures(map(measures_of, self._infos[env]))

    @property
    def first_env(self) -> Any:
        return self._envs[0]

    def render(self) -> Any:
        return self._envs[0].render()

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _observe(self, index: int, observed: Arrays, observations: Any, infos: Any, ended: Any = None) -> None:
        """Notes who plays now. Without `ended`, the environment has just been reset."""
        env, lanes, spec = self._envs[index], self._lanes[index], self._spec
        own = slice(index * spec.agents, (index + 1) * spec.agents)
        if strangers := [agent for agent in env.agents if agent not in lanes]:
            raise Misfit(own.start, f"{strangers[0]} is among `agents` but not among `possible_agents`")
        for agent, lane in lanes.items():
            self.absent[lane] = agent not in env.agents or agent in (ended or ())
            if agent in observations:
                write_observation(spec, observed, lane, observations[agent], infos.get(agent, {}))
            elif not self.absent[lane]:
                raise Misfit(lane, "its observation is missing")
        if ended is None and self.absent[own].all():
            raise Misfit(own.start, "no agent plays")
        self._inform_critic(env, observed, own)

    def _inform_critic(self, env: ParallelEnv, observed: Arrays, own: slice) -> None:
        """Gives each of an environment's `own` lanes what a centralised critic sees."""
        spec = self._spec
        match spec.team and spec.team.critic:
            case "state":
                state = _state(env)
                for part in spec.state_parts:
                    store(observed[part.key][own.start, ...], part.pick(state), part.key, own.start)
                    observed[part.key][own] = observed[part.key][own.start]
            case "observations":
                everyone = [observed[part.key][own][place] for place in range(spec.agents) for part in spec.parts]
                for part, value in zip(spec.state_parts, everyone, strict=True):
                    observed[part.key][own] = value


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

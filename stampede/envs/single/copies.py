"""A batch of single environments, each of which writes its own rows of a step."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stampede.arrays import Array, Arrays
from stampede.envs.batch import EnvBatch
from stampede.envs.calls import EnvCall
from stampede.envs.config import EnvConfig
from stampede.envs.single.seeding import Seeder
from stampede.envs.spec import MASK, Spec
from stampede.envs.steps.costs import COST, costs_in
from stampede.envs.steps.goals import Hindsight, blank_hindsight
from stampede.envs.steps.info import LIVES, SCORE, Measures, mean_measures, measures_of
from stampede.envs.steps.observed import Misfit, blank, scalar, write_observation


def blank_step(spec: Spec, lanes: int, config: EnvConfig) -> Arrays:
    """Room for a step, as `stampede.envs.batch` describes it."""
    kinds: dict[str, type] = {"reward": np.float32, "score": np.float64, "terminated": bool, "truncated": bool}
    if spec.team:
        kinds |= {"absent": bool} | ({"ready": bool, "length": np.int32} if spec.turns else {})
    elif config.terminal_on_life_loss:
        kinds[LIVES] = np.float32
    costs = {COST: np.zeros((lanes, len(spec.costs)))} if spec.costs else {}
    optional = costs | blank_hindsight(spec, lanes)
    return blank(spec, lanes) | optional | {key: np.zeros(lanes, kind) for key, kind in kinds.items()}


class Copy(ABC):
    """One environment. `rows` are its lanes of a step, which it overwrites. It resets in a step of its own."""

    def __init__(self, env: Any, spec: Spec, config: EnvConfig, rows: Arrays) -> None:
        self.env, self.spec, self.rows = env, spec, rows
        self._seeder = Seeder(env, config.check_seeding)
        self.over = False
        self.infos: dict[int, Any] = {}  # of the lanes that took the latest step

    def reset(self, seed: int, episode: int) -> None:
        self.over = False
        self._begin(self._seeder.reset(seed, episode))

    def step(self, commands: Array) -> None:
        """`commands` has a row for each agent."""
        if self.over:
            self.over = False
            self._begin(self.env.reset())
        else:
            self.over = self._play(commands)

    def measures(self) -> Measures:
        """The numbers in the info of the latest step. For a team, each is the mean over the agents who took it."""
        each = [measures_of(info) for info in self.infos.values()]
        return each[0] if len(each) == 1 else mean_measures(each)

    @abstractmethod
    def _begin(self, first: Any) -> None:
        """Writes the first observation, given what the environment's `reset` has returned."""

    @abstractmethod
    def _play(self, commands: Array) -> bool:
        """Takes a step, writes it, and returns whether the episode is over."""


class GymnasiumCopy(Copy):
    def __init__(self, env: Any, spec: Spec, config: EnvConfig, rows: Arrays) -> None:
        super().__init__(env, spec, config, rows)
        self._hindsight = Hindsight(env, spec, rows) if spec.hindsight else None

    def _begin(self, first: Any) -> None:
        self._show(*first)
        if self._hindsight:
            self._hindsight.begin(first[0])

    def _play(self, commands: Array) -> bool:
        rows, result = self.rows, self.env.step(self.spec.action_tree.nest(commands[0]))
        if len(result) != 5 or not isinstance(result[4], dict | Mapping):
            raise Misfit(
                0, "step() must return (observation, reward, terminated, truncated, info), with a dict as info"
            )
        observation, reward, rows["terminated"][0], rows["truncated"][0], info = result
        rows["reward"][0] = reward = scalar(reward, 0)
        rows["score"][0] = scalar(info[SCORE], 0) if SCORE in info else reward
        if self.spec.costs:
            rows[COST][0] = costs_in(info, self.spec.costs, 0)
        self.infos[0] = info
        self._show(observation, info)
        if self._hindsight:
            self._hindsight.add(observation, reward, rows["terminated"][0], info)
        return bool(rows["terminated"][0] or rows["truncated"][0])

    def _show(self, observation: Any, info: Mapping[str, Any]) -> None:
        if self.spec.masked:
            self.rows[MASK][:] = False
        write_observation(self.spec, self.rows, 0, observation, info)
        if LIVES in self.rows:
            self.rows[LIVES][0] = info.get(LIVES, 0)


class Copies(EnvBatch):
    """Steps them in turn. Unlike Gymnasium's `SyncVectorEnv`, it merges no infos and knows which copy is at fault."""

    def __init__(self, kind: type[Copy], envs: Sequence[Any], spec: Spec, config: EnvConfig) -> None:
        self.env, self._spec = envs[0], spec
        self._step = blank_step(spec, len(envs) * spec.agents, config)
        self._lanes = [slice(index * spec.agents, (index + 1) * spec.agents) for index in range(len(envs))]
        self.copies = [
            kind(env, spec, config, {key: array[lanes] for key, array in self._step.items()})
            for env, lanes in zip(envs, self._lanes, strict=True)
        ]

    def reset(self, seed: int, first: int = 0) -> Arrays:
        for index, copy in enumerate(self.copies):
            try:
                copy.reset(seed, first + index)
            except Misfit as misfit:
                raise misfit.moved(self._lanes[index].start) from None
        return {key: array.copy() for key, array in self._step.items()}

    def step(self, commands: Array, acting: Array | None = None) -> Arrays:
        agents = self._spec.agents
        moving = None if acting is None else acting.reshape(-1, agents).any(1).repeat(agents)
        for copy, lanes in zip(self.copies, self._lanes, strict=True):
            if moving is None or moving[lanes.start]:
                try:
                    copy.step(commands[lanes])
                except Misfit as misfit:
                    raise misfit.moved(lanes.start) from None
        step = {key: array.copy() for key, array in self._step.items()}
        return step if moving is None else step | {"ready": moving & step.get("ready", True)}

    def measures(self, lanes: Array) -> Arrays:
        wanted = np.flatnonzero(lanes[:: self._spec.agents]).tolist()
        return by_lane({env: self.copies[env].measures() for env in wanted}, len(lanes), self._spec.agents)

    def info(self, lane: int) -> Any:
        env, agent = divmod(lane, self._spec.agents)
        return self.copies[env].infos.get(agent)

    def call(self, call: EnvCall) -> None:
        for copy in self.copies:
            call.apply(copy.env)

    def close(self) -> None:
        for copy in self.copies:
            copy.env.close()


def by_lane(by_env: Mapping[int, Measures], lanes: int, agents: int) -> Arrays:
    """Each measure of an environment goes to all its lanes."""
    columns: Arrays = {}
    for env, measures in by_env.items():
        for name, value in measures.items():
            if name not in columns:
                columns[name] = np.full(lanes, np.nan)
            columns[name][env * agents : (env + 1) * agents] = value
    return columns

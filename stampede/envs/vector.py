"""A batch of environments as a policy plays it: checked, stacked and counted.

The same code serves numpy and torch. For torch it reads nothing back and changes its tensors in place, so that a CUDA
graph can replay it.
"""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from stampede.arrays import Array, Batch, library_of, select, to_numpy
from stampede.envs.batch import FINAL, Totals
from stampede.envs.calls import EnvCall, NoSuchMethod
from stampede.envs.source import EnvSource, Source
from stampede.envs.spec import AGENT, STATE, Spec, is_policy_input
from stampede.envs.steps.checks import Checks, PrecisionCheck
from stampede.envs.steps.costs import COST
from stampede.envs.steps.goals import HINDSIGHT, REWARDS
from stampede.envs.steps.info import LIVES
from stampede.envs.steps.observed import Misfit, newest_frames, stack_frames
from stampede.envs.steps.statistics import Statistics
from stampede.errors import RunFailure

log = logging.getLogger(__name__)

_STATE = {"final": bool, "over": bool, "return": np.float64, "length": np.int32, LIVES: np.float32}
SUMS = "sums"
_FAULT = "fault: "
_NO_FINAL_OBSERVATIONS = (
    "%s gives no final observation when an episode is cut by its time limit, so such an episode bootstraps from the "
    'step before. A batch of Gymnasium or rsl_rl can give it as "final_obs" in its info or extras.'
)


class Episode(NamedTuple):
    env: int
    scores: list[float]  # of each agent
    length: int
    info: Mapping[str, float] = {}  # the numbers in the info of its last step
    costs: Mapping[str, float] = {}  # summed over its steps and agents

    @property
    def score(self) -> float:
        return sum(self.scores)


class Envs:
    """`count` environments, with a lane for each of their agents. Read `obs`, choose commands, and call `step`.

    `obs` holds each observation part, any action mask, and `step`, the number of steps taken in the lane's episode.
    `state` holds these for each lane:

        final            `obs` is an episode's last, or the agent is absent, so the next command is ignored
        over             the latest step has ended the environment's episode, for all its agents
        return, length   of that episode, or else of the running one so far
        lives            as the latest info had them
        sums             if there are limits: that episode's sums of the rewards that are learnt from, and of each cost

    `ready` is the mask of the lanes that wait for a command, or None if all do.
    """

    def __init__(self, source: Source, spec: Spec, count: int, seed: int, owner: str) -> None:
        self.source, self.spec, self.count, self.lanes = source, spec, count, count * spec.agents
        self.seconds_stepping = 0.0
        self._name = f"{source.name} in {owner}"
        self._calls: list[EnvCall] = []
        self._precision = None if source.config.legacy else PrecisionCheck(self._name)
        self.batch = source.make_batch(spec, count)
        self.on_host, self._array = self.batch.on_host, self.batch.array
        self._checks, self._agent = Checks(spec, self._array), self._array(np.arange(self.lanes) % spec.agents)
        self.statistics = Statistics(self._array(np.zeros(self.lanes)), spec.team.agents if spec.team else ())
        with contextlib.ExitStack() as unless_it_works:
            unless_it_works.callback(self.close)
            self.reset(seed)
            unless_it_works.pop_all()

    def reset(self, seed: int, first: int = 0) -> None:
        """The environments play the seed's episodes from number `first` on."""
        self.state: Batch = {}
        with self.explaining():
            step = self.batch.reset(seed, first)
        self._keys = [key for key in step if is_policy_input(key)]
        state = {key: self._array(np.zeros(self.lanes, kind)) for key, kind in _STATE.items()}
        if self.spec.costs:
            state[SUMS] = self._array(np.zeros((self.lanes, 1 + len(self.spec.costs))))
        if "absent" in step:
            state["final"], state["over"] = step["absent"], self._for_all_agents(step["absent"])
        observed = self._checks.with_legal_action({key: step[key] for key in self._keys}, state["final"])
        self._check(observed)
        obs = stack_frames(self.spec, self._with_team(observed), state["length"], previous={})
        self.obs: Batch = {key: library_of(values).asarray(values, copy=True) for key, values in obs.items()}
        self.state = state
        self.ready: Array | None = None
        self._paused: Array | None = None

    def step(self, commands: Any) -> Batch:
        """Sends the commands of the `acting` lanes, and returns the outcome for the lanes that are `ready` then."""
        outcome = self.advance(self.send(commands))
        self.count_measures()
        return outcome

    def send(self, commands: Any) -> Batch:
        """The part of a step that the batch takes. It returns a step as `stampede.envs.batch` describes it."""
        began = time.monotonic()
        with self.explaining():
            self.latest = self.batch.step(commands, self.acting)
        self.ready, self.seconds_stepping = self.latest.get("ready"), self.seconds_stepping + time.monotonic() - began
        return self.latest

    def advance(self, step: Batch) -> Batch:
        """Moves `obs` and `state` on by the batch's `step`. It returns the rest of the row that was acted on: `reward`,
        `terminated`, `truncated`, whether that row is `final`, and with `same_step` the final observations.

        A lane is `playing` if its command has counted. Its episode `begins` if the step before has ended one. This
        step is then the reset, or with `same_step` the new episode's first.
        """
        state, same_step, xp = self.state, self.batch.same_step, library_of(step["reward"])
        playing, begins = ~state["final"], state["over"]
        if "lost" in step:
            playing = playing & ~step["lost"]
        if "ready" in step:
            playing = playing & step["ready"]
        terminated, truncated = step["terminated"] & playing, step["truncated"] & playing
        reward, ended = xp.where(playing, step["reward"], 0), terminated | truncated
        final = xp.zeros_like(ended) if same_step else ended | step.get("absent", ended) | step.get("lost", ended)

        observed = self._checks.with_legal_action({key: step[key] for key in self._keys}, final)
        self._check(observed | {"reward": reward}, step.get("ready"))
        outcome = self._final_observations(step, truncated & ~terminated) if same_step else {}
        steps = xp.where(ended if same_step else ~playing, 0, self.obs["step"] + 1)
        # A turn-based game may pay an agent before its first move. That counts, though nothing can learn from it.
        paid = ~step.get("lost", xp.zeros_like(playing)) if self.spec.turns else playing
        after = {
            "final": final,
            "over": ended if same_step else self._for_all_agents(final),
            "return": xp.where(begins, 0, state["return"]) + xp.where(paid, step["score"], 0),
            "length": step["length"] if self.spec.turns else xp.where(begins, int(same_step), state["length"] + 1),
        }
        reward = reward.clip(-1, 1) if self.source.config.clip_reward else reward
        if COST in step:
            self._check({COST: (cost := xp.where(playing[:, None], step[COST], 0))})
            after[SUMS] = xp.where(begins[:, None], 0, state[SUMS]) + xp.concatenate([reward[:, None], cost], 1)
            outcome |= {COST: xp.asarray(cost, dtype=reward.dtype), SUMS: after[SUMS], "over": after["over"]}
        if self.spec.hindsight:
            outcome |= {key: step[key].copy() for key in HINDSIGHT}
            outcome[REWARDS] = outcome[REWARDS].clip(-1, 1) if self.source.config.clip_reward else outcome[REWARDS]
        if LIVES in step:
            terminated, after[LIVES] = terminated | (playing & (step[LIVES] < state[LIVES])), step[LIVES]
        self._move_to(stack_frames(self.spec, self._with_team(observed), steps, self.obs), after, step.get("ready"))

        self._count(step, playing)
        return outcome | {"reward": reward, "terminated": terminated, "truncated": truncated, "final": ~playing}

    def count_measures(self) -> None:
        """Adds the numbers in the last infos of the episodes that have just ended."""
        ended = self.ended
        if not self.on_host or ended.any():
            self.statistics.add_measures(self.batch.measures(ended), ended)

    @property
    def ended(self) -> Any:
        """The lanes whose environment has ended an episode in the latest step."""
        return self.state["over"] if self.ready is None else self.state["over"] & self.ready

    @property
    def acting(self) -> Array | None:
        """The lanes that the next commands are for, or None for all."""
        if self._paused is None:
            return self.ready
        return ~self._paused if self.ready is None else self.ready & ~self._paused

    def pause(self, envs: Array) -> None:
        """The environments in this mask need not move until the next `reset`."""
        if self.on_host and envs.any():
            self._paused = envs.repeat(self.spec.agents)

    def episodes(self, envs: Array) -> list[Episode]:
        """Those of the environments in this mask, which are `ready`: just ended, or as far as they have come."""
        if not envs.any():
            return []
        by_env = self.by_env
        returns, lengths = by_env(self.state["return"]), by_env(self.state["length"])
        measures = {name: by_env(values) for name, values in self.batch.measures(envs.repeat(self.spec.agents)).items()}
        costs = {key: by_env(values).sum(1) for key, values in self._costs().items()}
        return [
            Episode(env, returns[env].tolist(), int(lengths[env].max()), _finite_means(measures, env), _row(costs, env))
            for env in np.flatnonzero(envs).tolist()
        ]

    def by_env(self, values: Any) -> Array:
        """From [lane] to [environment, agent], on the host."""
        return to_numpy(values).reshape(self.count, -1)

    def start_review(self) -> Callable[[], int]:
        """The result waits for a device, raises for the faults that were counted on it, and returns the steps that
        have been played since the last review.
        """
        read = self.statistics.start_reading()

        def review() -> int:
            sums = read()
            for name, count in sums.items():
                if count and name.startswith(_FAULT):
                    raise RunFailure(f"In {count:,.0f} of the latest steps of {self._name}, {name[len(_FAULT) :]}.")
            if sums.get("lacks_final"):
                log.warning(_NO_FINAL_OBSERVATIONS, self.source.name)
            return int(sums.get("steps", 0))

        return review

    def take_totals(self) -> Totals:
        self.start_review()()
        return self.statistics.take_totals() | self.batch.take_totals()

    def call(self, call: EnvCall) -> bool:
        """Says whether the environments were replaced, and so need a `reset`.

        A vector class that Stampede has chosen lacks methods of the single environment, which then takes its place.
        """
        if not (isinstance(self.source, EnvSource) and self.source.batched):
            self.batch.call(call)
            return False
        try:
            self.batch.call(call)
        except NoSuchMethod:
            copies = (source := self.source.one_by_one()).make_batch(self.spec, self.count)
            for each in (*self._calls, call):
                copies.call(each)
            self.batch.close()
            self.source, self.batch = source, copies
            return True
        self._calls.append(call)
        return False

    def close(self) -> None:
        self.batch.close()

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Turns a `Misfit` into a failure that names the environment and its step."""
        try:
            yield
        except Misfit as misfit:
            raise self._failure(misfit) from None

    def _move_to(self, obs: Batch, state: Batch, ready: Any) -> None:
        """On the host, the arrays are replaced, so that the rows which a collector holds stay as they are."""
        if ready is not None:
            obs = {key: select(ready, values, self.obs[key]) for key, values in obs.items()}
            state = {key: select(ready, values, self.state[key]) for key, values in state.items()}
        if self.on_host:
            self.obs, self.state = obs, self.state | state
        else:
            for key, values in (obs | state).items():
                (self.obs if key in obs else self.state)[key].copy_(values)

    def _check(self, arrays: Batch, ready: Any = None) -> None:
        """On the host, a fault is raised at once. On a device it is counted, and `start_review` raises it."""
        if not self.on_host:
            for problem, passed in self._checks.passed(arrays):
                self.statistics.add(_FAULT + problem, ~passed.all(1))
            return
        with self.explaining():
            self._checks.require(arrays, ready)

    def _count(self, step: Batch, playing: Any) -> None:
        statistics, ended = self.statistics, self.ended
        statistics.add("steps", playing)
        if self.batch.lost_go_on:
            ended = ended & ~step["lost"]
        if not self.on_host or ended.any():
            statistics.add("train/return", self.state["return"], ended)
            statistics.add("train/length", self.state["length"], ended)
            for key, values in self._costs().items():  # a team's is the sum, not the mean, over its agents
                statistics.add(f"train/cost/{key}", values * self.spec.agents, ended)
        if self.on_host and self._precision and not self._precision.done:
            self._precision.add(step["score"][playing])

    def _costs(self) -> Batch:
        return {key: self.state[SUMS][:, place] for place, key in enumerate(self.spec.costs, 1)}

    def _final_observations(self, step: Batch, cut: Any) -> Batch:
        """Only an episode that was `cut` bootstraps from its final observation. For all others, and where it is not
        known, the observation that was acted on stands in.
        """
        known, acted_on = cut & ~step["lacks_final"], newest_frames(self.spec, self.obs)
        final = {key: select(known, step[FINAL + key], acted_on[key]) for key in self._keys}
        self._check(final := self._checks.with_legal_action(final, cut))
        self.statistics.add("lacks_final", cut & step["lacks_final"])
        return {FINAL + key: values for key, values in self._with_team(final).items()}

    def _with_team(self, observed: Batch) -> Batch:
        """Adds whose row each is and, for a critic that sees all agents' observations, those."""
        spec = self.spec
        if not spec.team:
            return observed
        observed = observed | {AGENT: self._agent}
        if spec.team.critic == "observations":
            own = [observed[part.key][place :: spec.agents] for place in range(spec.agents) for part in spec.parts]
            observed |= {part.key: self._to_lanes(values) for part, values in zip(spec.state_parts, own, strict=True)}
        return observed

    def _for_all_agents(self, flags: Any) -> Any:
        return self._to_lanes(flags.reshape(self.count, -1).all(1)) if self.spec.team else flags

    def _to_lanes(self, by_env: Any) -> Any:
        return library_of(by_env).stack([by_env] * self.spec.agents, 1).reshape(self.lanes, *by_env.shape[1:])

    def _failure(self, misfit: Misfit) -> RunFailure:
        env, place = divmod(misfit.lane, self.spec.agents)
        team = None if misfit.problem.startswith(STATE) else self.spec.team  # the state is no agent's own
        who = f", for {team.agents[place]}" if team else ""
        when = "reset"
        if self.state and (self.batch.same_step or not (over := self.by_env(self.state["over"])[env]).all()):
            lengths = self.by_env(self.state["length"])[env]
            when = f"step {int((lengths if self.batch.same_step else lengths[~over]).max()) + 1} of an episode"
        return RunFailure(f"Environment {env} of {self._name}{who}, at {when}: {misfit.problem}.")


def _row(columns: Mapping[str, Array], env: int) -> dict[str, float]:
    return {name: float(values[env]) for name, values in columns.items()}


def _finite_means(measures: Mapping[str, Array], env: int) -> dict[str, float]:
    finite = {name: values[env][np.isfinite(values[env])] for name, values in measures.items()}
    return {name: float(values.mean()) for name, values in finite.items() if len(values)}

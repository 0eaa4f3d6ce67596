"""A vector of environments whose output is checked, stacked and counted."""

import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from stampede.arrays import Array, Arrays
from stampede.envs.calls import EnvCall, NoSuchMethod
from stampede.envs.observed import Misfit, check_observed, stack_frames
from stampede.envs.source import EnvSource, Source
from stampede.envs.spec import STATE, Spec
from stampede.envs.steppers import LoopStepper, NativeStepper
from stampede.errors import RunFailure

_FIRST_STEPS, _LARGE_REWARD = 100, 1e4


class Episode(NamedTuple):
    env: int
    scores: list[float]  # of each agent
    length: int
    info: Mapping[str, float] = {}  # the numbers in the info of its last step

    @property
    def score(self) -> float:
        return sum(self.scores)


class Envs:
    """`count` environments, with a lane for each of their agents. Read `obs`, choose commands, call `step`.

    `obs` holds each observation part, the action mask if there is one, and `step`, the number of steps
    taken in the lane's episode so far. Where `final` is set it shows an ended episode's last observation, or
    an absent agent: the next command is ignored there, and the row is only good to bootstrap from.
    `score` is what the task itself paid for the latest step, before any scaling or clipping.
    """

    def __init__(self, source: Source, spec: Spec, count: int, seed: int, owner: str) -> None:
        self.count, self.lanes = count, count * spec.agents
        self.seconds_stepping = 0.0
        self._source, self._spec = source, spec
        self._calls: list[EnvCall] = []
        self._name = f"{source.name} in {owner}"
        self._clip_reward, self._counts_lives = source.config.clip_reward, source.config.terminal_on_life_loss
        self._first_rewards: list[Array] | None = None if source.config.legacy else []
        self._stepper = source.make_stepper(spec, count)
        self.reset(seed)

    def reset(self, seed: int, first: int = 0) -> None:
        """The environments play the seed's episodes from number `first` on."""
        self.over = np.zeros(self.count, bool)  # for all of an environment's agents
        self._scores, self._lengths = np.zeros((self.count, self._spec.agents)), np.zeros(self.count, int)
        self._episodes: list[Episode] = []
        self._lives = np.zeros(self.lanes)
        try:
            observed = self._stepper.reset(seed, first)
            self.final = self._stepper.absent.copy()
            check_observed(self._spec, observed, self.final)
        except Misfit as misfit:
            raise self._failure(misfit, resetting=True) from None
        self.obs: Arrays = stack_frames(self._spec, observed, np.zeros(self.lanes, np.int32), previous={})

    def step(self, commands: Array) -> Arrays:
        """What came of the commands: `reward`, `terminated`, `truncated`, and which rows were `final`."""
        began, was_final = time.monotonic(), self.final
        step = np.where(was_final, 0, self.obs["step"] + 1)
        try:
            stepped = self._stepper.step(commands.astype(self._spec.actions.dtype))
            observed, paid, terminated, truncated, lives, score = stepped
            self.final = terminated | truncated | self._stepper.absent
            reward = paid.astype(np.float32)
            check_observed(self._spec, observed | {"reward": reward}, self.final)
        except Misfit as misfit:
            raise self._failure(misfit) from None
        if self._first_rewards is not None:
            self._check_precision(self._first_rewards, paid[~was_final])
        self.obs = stack_frames(self._spec, observed, step, self.obs)
        self.score = paid if score is None else score
        self._keep_score(self.score)
        if self._counts_lives and lives is not None:
            terminated, self._lives = terminated | ((lives < self._lives) & ~was_final), lives
        if self._clip_reward:
            reward = reward.clip(-1, 1)
        self.seconds_stepping += time.monotonic() - began
        return {"reward": reward, "terminated": terminated, "truncated": truncated, "final": was_final}

    def pause(self, envs: Array) -> None:
        """What these do is of no interest until the next `reset`. Those that are stepped one by one are spared."""
        if isinstance(self._stepper, LoopStepper):
            self._stepper.paused = envs

    def episode(self, env: int) -> Episode:
        """As far as it has come."""
        return Episode(env, self._scores[env].tolist(), int(self._lengths[env]), self._stepper.measures(env))

    def take_episodes(self) -> list[Episode]:
        """The episodes that have ended since the last call, with unclipped scores."""
        episodes, self._episodes = self._episodes, []
        return episodes

    def call(self, call: EnvCall) -> bool:
        """Says whether the environments were replaced, and so need a `reset`.

        A vector class that Stampede has chosen lacks methods of the single environment, which then takes its place.
        """
        try:
            self._stepper.call(call)
        except NoSuchMethod:
            if not (isinstance(self._stepper, NativeStepper) and isinstance(self._source, EnvSource)):
                raise
            singles = self._source.one_by_one().make_stepper(self._spec, self.count)
            for each in (*self._calls, call):
                singles.call(each)
            self._stepper.close()
            self._stepper = singles
            return True
        self._calls += [call] * isinstance(self._stepper, NativeStepper)
        return False

    @property
    def first_env(self) -> Any:
        return self._stepper.first_env

    def render(self) -> Any:
        """What the first environment renders."""
        return self._stepper.render()

    def close(self) -> None:
        self._stepper.close()

    def _check_precision(self, first: list[Array], paid: Array) -> None:
        """Refuses a constant so large that float32, in which rewards are stored, would lose their differences."""
        first.append(paid)
        if len(first) < _FIRST_STEPS:
            return
        rewards, self._first_rewards = np.concatenate(first), None
        size, width = np.abs(rewards).max(initial=0), np.ptp(rewards) if len(rewards) else 0
        if size > _LARGE_REWARD and size * 1e-13 < width < size * 1e-6:  # less is the rounding of float64 itself
            raise RunFailure(
                f"The rewards of {self._name} stay near {rewards[0]:.6g} and differ by only {width:.2g}, which float32 "
                "cannot hold. Subtract that constant from them."
            )

    def _keep_score(self, score: Array) -> None:
        self._scores = np.where(self.over[:, None], 0, self._scores + score.reshape(self.count, -1))
        self._lengths = np.where(self.over, 0, self._lengths + 1)
        was_over, self.over = self.over, np.asarray(self.final.reshape(self.count, -1).all(axis=1))
        self._episodes += map(self.episode, np.flatnonzero(self.over & ~was_over).tolist())

    def _failure(self, misfit: Misfit, resetting: bool = False) -> RunFailure:
        env, place = divmod(misfit.lane, self._spec.agents)
        team = None if misfit.problem.startswith(STATE) else self._spec.team  # the state is no agent's own
        who = f", for {team.agents[place]}" if team else ""
        when = "reset" if resetting or self.over[env] else f"step {self._lengths[env] + 1} of an episode"
        return RunFailure(f"Environment {env} of {self._name}{who}, at {when}: {misfit.problem}.")

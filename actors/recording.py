"""Whole episodes of a trained policy, with noise if wanted."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from stampede.actors.collector import Collector
from stampede.actors.inference import InferencePolicy
from stampede.arrays import Array, Arrays, Batch, select, to_numpy
from stampede.envs.batch import FINAL
from stampede.envs.steps.observed import newest_frames
from stampede.envs.vector import Envs
from stampede.policies.base import Policy
from stampede.seeds import derive_seed, seed_globals


class Recorded(NamedTuple):
    obs: Arrays  # one row more than the others
    action: Array  # as the environment got it
    reward: Array
    terminated: Array
    truncated: Array

    def cut(self, steps: int) -> "Recorded":
        """At most `steps` long, and truncated unless it terminated."""
        obs = {key: values[: steps + 1] for key, values in self.obs.items()}
        action, reward, terminated, truncated = (values[:steps].copy() for values in self[1:])
        truncated[-1] |= not terminated[-1]
        return Recorded(obs, action, reward, terminated, truncated)


def record_episodes(
    envs: Envs, policy: Policy, epsilons: Sequence[float], noise: float, max_steps: int, seed: int, wanted: int
) -> Iterator[Recorded]:
    """Yields whole episodes up to the `wanted` steps. The one that goes beyond those, and any after it, may be cut.

    They take turns through `epsilons`, their share of uniformly random actions. They come in rounds of one from each
    environment, so that stopping early favours no length.
    """
    rng = np.random.default_rng(derive_seed(seed, "recording noise"))
    seed_globals(derive_seed(seed, "recording draws"))
    inference = InferencePolicy.greedy(policy, envs.count)
    for played in itertools.count(step=envs.count):
        inference.memory.zero_()
        envs.reset(derive_seed(seed, "recording", played))
        epsilon = np.take(epsilons, range(played, played + envs.count), mode="wrap")
        act = functools.partial(_act_with_noise, inference, epsilon, noise, rng)
        recorder = _Recorder(envs)
        collector = Collector([envs], act, recorder)
        while recorder.playing.any() and len(recorder.steps) < max_steps:
            envs.pause(~recorder.playing)
            collector.step()
            recorder.playing &= recorder.lengths.cumsum() <= wanted
        envs.start_review()()
        wanted -= recorder.lengths.sum()
        yield from recorder.episodes()


class _Recorder:
    """The writer for one episode of each environment."""

    def __init__(self, envs: Envs) -> None:
        self._envs, self.steps = envs, list[Arrays]()
        self.playing, self.lengths = np.ones(envs.count, bool), np.zeros(envs.count, int)
        self._obs = [_on_host(newest_frames(envs.spec, envs.obs))]

    def begin_rows(self, group: int, rows: Batch, acting: Array | None) -> None:
        self.steps.append({"action": rows["given"]})

    def end_rows(self, group: int, outcome: Batch, ready: Array | None) -> None:
        envs = self._envs
        obs, step, ended = _on_host(newest_frames(envs.spec, envs.obs)), _on_host(envs.latest), to_numpy(envs.ended)
        for key in obs if envs.batch.same_step else ():  # which already shows the next episode
            final = select(step["lacks_final"], self._obs[-1][key], step.get(FINAL + key, obs[key]))
            obs[key] = select(ended, final, obs[key])
        self._obs.append(obs)
        self.steps[-1] |= _on_host({key: outcome[key] for key in ("terminated", "truncated")})
        self.steps[-1]["reward"] = step["score"].astype(np.float32)
        self.lengths += self.playing
        self.playing &= ~ended

    def episodes(self) -> Iterator[Recorded]:
        obs = {key: np.stack([row[key] for row in self._obs], 1) for key in self._obs[0] if key != "step"}
        columns = [np.stack([step[key] for step in self.steps], 1) for key in Recorded._fields[1:]]
        for env, length in enumerate(self.lengths):
            own = {key: values[env] for key, values in obs.items()}
            yield Recorded(own, *(column[env] for column in columns)).cut(length)


def _on_host(batch: Batch) -> Arrays:
    return {key: to_numpy(values).copy() for key, values in batch.items()}


def _act_with_noise(
    inference: InferencePolicy, epsilon: Array, noise: float, rng: np.random.Generator, obs: Batch, *_: Any
) -> Callable[[], Arrays]:
    obs, tree = _on_host(obs), inference.policy.spec.action_tree
    commands = inference.act(obs)()["command"]
    commands = tree.add_noise(commands, noise, rng) if noise else commands.astype(tree.dtype)
    if epsilon.any():
        allowed = inference.policy.spec.allowed(obs)
        commands = select(rng.random(len(epsilon)) < epsilon, tree.sample(len(epsilon), rng, allowed), commands)
    return lambda: {"command": commands, "given": commands}

"""Whole episodes of a trained policy, with noise if wanted."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from stampede.actors.inference import InferencePolicy
from stampede.actors.rollout import rollout
from stampede.arrays import Array, Arrays
from stampede.envs.spec import MASK, Spec, categories
from stampede.envs.vector import Envs
from stampede.policies.base import Policy
from stampede.replay.chunks import newest_frames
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
    envs: Envs, policy: Policy, epsilons: Sequence[float], noise: float, max_steps: int, seed: int
) -> Iterator[Recorded]:
    """Endless. Episodes take turns through `epsilons`, their share of uniformly random actions.

    They come in rounds of one from each environment, so that stopping early favours no length.
    """
    rng, spec = np.random.default_rng(derive_seed(seed, "recording noise")), policy.spec
    seed_globals(derive_seed(seed, "recording draws"))
    for played in itertools.count(step=envs.count):
        envs.reset(derive_seed(seed, "recording", played))
        epsilon = np.take(epsilons, range(played, played + envs.count), mode="wrap")
        act = functools.partial(_act_with_noise, InferencePolicy.greedy(policy, envs.count), epsilon, noise, rng)
        playing, lengths = np.ones(envs.count, bool), np.zeros(envs.count, int)
        obs = [newest_frames(spec, envs.obs)]
        steps: list[Arrays] = []
        for _, _, decided, outcome in rollout([envs], act, max_steps):
            steps.append(outcome | {"action": decided["command"], "reward": envs.score.astype(np.float32)})
            obs.append(newest_frames(spec, envs.obs))
            lengths += playing
            playing &= ~envs.final
            if not playing.any():
                break
        all_obs = {key: np.stack([row[key] for row in obs], 1) for key in obs[0] if key != "step"}
        columns = [np.stack([step[key] for step in steps], 1) for key in Recorded._fields[1:]]
        for env, length in enumerate(lengths):
            own = {key: values[env] for key, values in all_obs.items()}
            yield Recorded(own, *(column[env] for column in columns)).cut(length)


def _act_with_noise(
    inference: InferencePolicy, epsilon: Array, noise: float, rng: np.random.Generator, obs: Arrays, group: int
) -> Callable[[], Arrays]:
    best = inference.act(obs, group)
    return lambda: {"command": _disturbed(inference.policy.spec, best()["command"], obs.get(MASK), epsilon, noise, rng)}


def _disturbed(
    spec: Spec, commands: Array, mask: Array | None, epsilon: Array, noise: float, rng: np.random.Generator
) -> Array:
    space: Any = spec.actions
    random: Any
    if not (noise or epsilon.any()):
        return commands.astype(space.dtype)
    if isinstance(space, spaces.Box):
        low, high = space.low.astype(float), space.high.astype(float)
        commands = (commands + noise * (high - low) / 2 * rng.standard_normal(commands.shape)).clip(low, high)
        if np.issubdtype(space.dtype, np.floating):
            random = rng.uniform(low, high, commands.shape)
        else:
            commands, random = commands.round(), rng.integers(low, high, commands.shape, endpoint=True)
    else:
        chances = (1 + rng.random((len(commands), sum(spec.choices)))) * (1 if mask is None else mask)
        choices = [part.argmax(1) for part in np.split(chances, np.cumsum(spec.choices)[:-1], axis=1)]
        random = (np.stack(choices, 1) + categories(space)[0]).reshape(commands.shape)
    explores = (rng.random(len(commands)) < epsilon).reshape(-1, *[1] * (commands.ndim - 1))
    return np.where(explores, random, commands).astype(space.dtype)

"""Finding the observations and rewards whose unit or level differs from that of an earlier run."""

import contextlib
import copy
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stampede.actors.inference import InferencePolicy
from stampede.arrays import to_numpy
from stampede.capture.graph import Speedups
from stampede.envs.source import Source
from stampede.envs.steps.observed import newest_frames
from stampede.envs.vector import Envs
from stampede.learner.statistics import normalizers_of
from stampede.networks.normalizer import ObservationNormalizer
from stampede.policies.base import Policy
from stampede.seeds import own_random_state, seed_globals
from stampede.tensors import Tensors, to_device

_ENVS, _FEWEST_STEPS, _MOST_STEPS = 4, 100, 1000  # the steps are counted for each environment


class Tolerance(NamedTuple):
    """How far a feature's statistics may lie from the earlier ones."""

    shift: float  # of the mean, in standard deviations
    wider: float  # the factor by which the standard deviation may grow
    narrower: float  # the factor by which it may shrink


# A trained policy visits other states than its whole run did, so only a large difference proves a change.
CERTAIN, POSSIBLE = Tolerance(4, 5, 30), Tolerance(0.5, 1.5, 1.5)


class Played(NamedTuple):
    rows: Tensors  # [time, lane, ...]
    mean_return: float


def play_episodes(
    source: Source, policy: Policy, budget: int | None, report: Callable[[str, int, int], None]
) -> Played:
    """`policy` explores until a few environments have each finished an episode.

    Long episodes are cut, so that they take about a tenth of the run's `budget` of steps at the most.
    """
    spec, rows = policy.spec, []
    source, count = source.for_a_trial(_ENVS)
    watched = np.arange(count) < _ENVS  # of a larger batch
    most = int(np.clip((budget or np.inf) / 10 / _ENVS, _FEWEST_STEPS, _MOST_STEPS))
    with own_random_state():
        seed_globals(0)
        rank = torch.ones(1, count * spec.agents)
        acting = InferencePolicy(copy.deepcopy(policy), rank, torch.device("cpu"), Speedups("actors"))
        with contextlib.closing(Envs(source, spec, count, 0, "the warm start")) as envs:
            ended, episodes = ~watched, []
            for step in range(most):
                obs = {key: to_numpy(values).copy() for key, values in envs.obs.items()}
                outcome = envs.step(acting.act(obs)()["command"])
                row = newest_frames(spec, obs) | outcome
                rows.append({key: to_numpy(values[: _ENVS * spec.agents]).copy() for key, values in row.items()})
                episodes += envs.episodes(over := watched & envs.by_env(envs.ended)[:, 0])
                ended |= over
                report("trying the earlier policy", step, most)
                if step >= _FEWEST_STEPS and ended.all():
                    break
            envs.start_review()()
            episodes += envs.episodes(~ended)
    stacked = to_device({key: np.stack([row[key] for row in rows]) for key in rows[0]}, "cpu")
    return Played(stacked, float(np.mean([episode.score for episode in episodes])))


def has_changed(mean: Tensor, std: Tensor, new_mean: Tensor, new_std: Tensor, tolerance: Tolerance) -> Tensor:
    shifted = (new_mean - mean).abs() > tolerance.shift * std
    return shifted | (new_std > tolerance.wider * std) | (new_std < std / tolerance.narrower)


def refit(policy: Policy, measured: list[ObservationNormalizer], tolerance: Tolerance) -> set[str]:
    """Gives each feature that has changed its `measured` statistics. Returns the parts that had such a feature.

    A feature that has not varied in the few episodes that were measured keeps its spread.
    """
    parts = set()
    for inherited, own in zip(normalizers_of(policy), measured, strict=True):
        for (key, before), now in zip(inherited.by_key.items(), own.by_key.values(), strict=True):
            std = torch.where(now.varied, now.std, before.std)
            changed = has_changed(before.mean, before.std, now.mean, std, tolerance) & (now.count > 0)
            before.mean.copy_(torch.where(changed, now.mean, before.mean))
            before.variance.copy_(torch.where(changed, std.square(), before.variance))
            parts |= {key} if changed.any() else set()
    return parts

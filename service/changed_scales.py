"""Finding the observations and rewards whose unit or level differs from that of an earlier run."""

import contextlib
import copy
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from stampede.actors.inference import InferencePolicy
from stampede.capture.graph import Speedups
from stampede.envs.source import Source
from stampede.envs.vector import Envs
from stampede.networks.moments import Moments
from stampede.policies.base import Policy
from stampede.replay.chunks import newest_frames
from stampede.seeds import own_random_state, seed_globals
from stampede.tensors import Tensors, to_device

_ENVS, _FEWEST_STEPS, _MOST_STEPS = 4, 100, 1000  # the steps are those of each environment
# A trained policy visits other states than its whole run did, so only a large difference shows a change.
_SHIFTED, _WIDER, _NARROWER = 4, 5, 30


def play_episodes(
    source: Source, policy: Policy, budget: int | None, report: Callable[[str, int, int], None]
) -> Tensors:
    """Rows [time, lane, ...] in which `policy` explores, until a few environments have each finished an episode.

    Long episodes are cut, so that they take about a tenth of the run's `budget` of steps at the most.
    """
    spec, rows = policy.spec, []
    most = int(np.clip((budget or np.inf) / 10 / _ENVS, _FEWEST_STEPS, _MOST_STEPS))
    with own_random_state():
        seed_globals(0)
        rank = torch.ones(1, _ENVS * spec.agents)
        acting = InferencePolicy(copy.deepcopy(policy), rank, torch.device("cpu"), Speedups("actors"))
        with contextlib.closing(Envs(source, spec, _ENVS, 0, "the warm start")) as envs:
            ended = np.zeros(_ENVS, bool)
            for step in range(most):
                obs = envs.obs
                rows.append(newest_frames(spec, obs) | envs.step(acting.act(obs)()["command"]))
                ended |= envs.over
                report("trying the earlier policy", step, most)
                if step >= _FEWEST_STEPS and ended.all():
                    break
    return to_device({key: np.stack([row[key] for row in rows]) for key in rows[0]}, "cpu")


def has_changed(mean: Tensor, variance: Tensor, now: Moments) -> Tensor:
    """For each feature, whether it no longer fits the earlier `mean` and `variance`."""
    std = variance.sqrt()
    return ((now.mean - mean).abs() > _SHIFTED * std) | (now.std > _WIDER * std) | (now.std < std / _NARROWER)


def follow_changes(moments: Moments, now: Moments) -> bool:
    """Gives each feature that has changed its new statistics, and says whether there was any.

    A feature that has not varied in the few episodes of `now` keeps its spread, and moves only if it lies elsewhere.
    """
    now.variance.copy_(torch.where(now.varied, now.variance, moments.variance))
    changed = has_changed(moments.mean, moments.variance, now)
    moments.mean.copy_(torch.where(changed, now.mean, moments.mean))
    moments.variance.copy_(torch.where(changed, now.variance, moments.variance))
    return bool(changed.any())

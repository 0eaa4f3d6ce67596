"""The checks of the user's encoder and environment, before a run starts."""

import contextlib
import itertools
import logging
import time
from collections.abc import Collection

import numpy as np
import torch

from stampede.actors.video import Camera
from stampede.arrays import to_numpy
from stampede.envs.batched.source import source_for
from stampede.envs.config import EnvConfig
from stampede.envs.source import Source
from stampede.envs.spec import Spec
from stampede.envs.steps.costs import COST
from stampede.envs.trials.random_play import seen_in
from stampede.envs.trials.repeatable import (
    check_hash_seed_of_older_run,
    check_seeding,
    is_repeatable,
    why_not_repeatable,
)
from stampede.envs.vector import Envs
from stampede.errors import BadInput, nearest
from stampede.learner.statistics import normalizers_of
from stampede.networks.user_encoder import check_user_encoder
from stampede.policies.base import Policy
from stampede.seeds import own_random_state
from stampede.service.config.schema import Config
from stampede.service.launchers.embedded import address_to_join
from stampede.service.training.inspector import Inspector
from stampede.service.training.task import Task

log = logging.getLogger(__name__)

_STEPS_FOR_COSTS, _SECONDS_FOR_COSTS = 5000, 60  # in which each limit's key must occur


def values_from_script(env: EnvConfig, imported: Collection[str]) -> list[str]:
    """Those that the script has changed in the simulator's files, of which it had `imported` some before the run."""
    if not env.name or env.external:
        return []
    source = source_for(env)
    if set(source.used_code().modules).isdisjoint(imported):
        return []
    return source.changed_values(source.makers) or []


def keep_off_ray(config: Config, changed: list[str]) -> None:
    """Ray's processes import the simulator anew, so they would lack the `changed` values."""
    cause = f"{changed[0]} is not as its file sets it, and Ray's processes would import that file anew."
    remedy = "Pass the value in env.kwargs, or set env.check_values=false if it does not matter."
    if address_to_join():
        raise BadInput(f"{cause} {remedy}")
    log.warning(f"{cause} So this run uses run.backend=local, and does not store the value. {remedy}")
    config.run.backend = "local"


def check_task(config: Config, task: Task, inspector: Inspector, resumed: bool) -> None:
    if (default := torch.get_default_dtype()) != torch.float32:
        raise BadInput(
            f"Your code has called torch.set_default_dtype({default}), but the networks need float32 as the default. "
            "Give your own tensors a dtype instead."
        )
    if config.model.encoder:
        check_user_encoder(task.policy.spec, config.model.encoder, config.model.encoder_kwargs)
    if not task.source or config.env.external:
        return
    if resumed:
        check_hash_seed_of_older_run(task.source, task.policy.spec.with_critic("own"), inspector.run)
    else:
        _check_new_environment(config, task.source, task.policy, inspector)
    if config.eval.video_seconds is not None:
        filmed = task.source if config.env.vector_factory else task.eval_source or task.source
        inspector.run(_check_camera, filmed, task.policy.spec)


def _check_new_environment(config: Config, source: Source, policy: Policy, inspector: Inspector) -> None:
    spec = policy.spec.with_critic("own")
    if spec.costs:
        inspector.run(_check_costs, source, spec)
    if config.env.check_seeding:
        check_seeding(source, spec, inspector.run)
    if config.run.lockstep and not inspector.run(is_repeatable, source, spec):
        raise BadInput(f"run.lockstep cannot repeat this run, because {why_not_repeatable(source)}")
    normalizer = next((name for (name, _), of in source.adjustments.removed.items() if of == "observations"), None)
    if normalizer and not normalizers_of(policy) and any(part.dtype.kind == "f" for part in spec.parts):
        raise BadInput(
            f"{normalizer}'s statistics would not be saved with the policy, and this run keeps none of its own. Set "
            "algorithm.normalize_observations=true, or remove that wrapper."
        )


def _check_costs(source: Source, spec: Spec) -> None:
    """A step that lacks a key costs nothing, so a misspelt key would seem to keep any limit."""
    (source, count), seen, deadline = source.for_a_trial(1), set[str](), time.monotonic() + _SECONDS_FOR_COSTS
    with own_random_state(), contextlib.closing(envs := Envs(source, spec, count, 0, "the check of constraints")):
        rng, everyone = np.random.Generator(np.random.PCG64(0)), envs.batch.array(np.ones(envs.lanes, bool))
        for _ in range(_STEPS_FOR_COSTS):
            commands = spec.action_tree.sample(envs.lanes, rng, spec.allowed(seen_in(envs.obs)))
            paid = abs(to_numpy(envs.step(commands)[COST])).sum(0)
            seen |= {*envs.batch.measures(everyone), *itertools.compress(spec.costs, paid.tolist())}
            if seen >= set(spec.costs) or time.monotonic() > deadline:
                break
    if missing := [key for key in spec.costs if key not in seen]:
        raise BadInput(
            f"constraints.{missing[0]}: in random play, no step of {source.name} had {missing[0]} in its info, which "
            f"had {', '.join(sorted(seen)) or 'no numbers'}.{nearest(missing[0], seen)} If that cost is rare, give it "
            "in every step, as 0 where there is none."
        )


def _check_camera(source: Source, spec: Spec) -> None:
    source, count = source.for_a_trial(1)
    Camera(source, spec, count).envs.close()

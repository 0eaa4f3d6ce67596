"""Settings that the user gave, and that have no effect in this run."""

import logging
from collections import defaultdict
from collections.abc import Collection
from dataclasses import fields

from stampede.envs.suites import control_suite
from stampede.service.training.plan import Plan
from stampede.settings import Unused, unused_if

log = logging.getLogger(__name__)


def warn_of_unused_settings(plan: Plan, given: Collection[str]) -> None:
    """Warns of the `given` keys that have no effect, once for each reason."""
    unused, by_reason = _unused(plan), defaultdict(list)
    for key in given:
        reasons = (why for name, why in unused.items() if key == name or (name.endswith(".") and key.startswith(name)))
        if reason := next(reasons, None):
            by_reason[reason].append(key)
    for reason, keys in by_reason.items():
        log.warning(f"{', '.join(keys)} {'has' if len(keys) == 1 else 'have'} no effect here, because {reason}.")


def _unused(plan: Plan) -> Unused:
    config, model = plan.config, plan.config.model
    on_gpu = ("learner.compile", "learner.autotune", "learner.bf16", "learner.tf32")
    of_play = ("capacity", "warmup", "samples_per_insert", "slack", "alpha", "beta", "beta_end")
    of_evaluation = [
        f"eval.{key.name}" for key in fields(config.eval) if key.name != "every_seconds" or not plan.sample
    ]
    return (
        plan.learner.experience.unused_settings
        | config.algorithm.unused_settings(plan.spec, model)
        | unused_if(
            bool(config.replay.hindsight) and not plan.spec.hindsight, "no goals are relabelled", "replay.hindsight"
        )
        | unused_if(not plan.dataset, "there is no dataset.path", "dataset.")
        | unused_if(not plan.source, "there is no environment to evaluate in", *of_evaluation)
        | unused_if(
            not config.actors.count,
            "the run learns from data alone",
            *("actors.", "run.steps", "eval.every_steps", "dataset.share", "checkpoint.replay", "algorithm.epsilon."),
            *(f"replay.{name}" for name in of_play),
        )
        | unused_if(
            plan.colocated,
            "the learner plays a batch from env.vector_factory itself",
            *("actors.count", "actors.device", "actors.overlap", "algorithm.max_lag", "learner.publish_every"),
            *("replay.slack", "replay.mirror"),
        )
        | unused_if(
            bool(plan.source and plan.source.batched),
            "the environment's own vector class is used",
            "env.atari_preprocessing",
        )
        | unused_if(
            not control_suite.task_in(config.env.id or ""), "the task is not one of DeepMind Control", "env.pixels"
        )
        | unused_if(not config.env.external, "env.external is not set", "env.host", "env.port")
        | unused_if(
            bool(config.env.external), "clients play the episodes", "eval.envs", "eval.device", "env.check_seeding"
        )
        | unused_if(model.memory == "none", "model.memory is none", "model.memory_size")
        | unused_if(bool(config.actors.total_envs), "actors.total_envs is set", "actors.envs")
        | unused_if(bool(config.actors.total_chunk), "actors.total_chunk is set", "actors.chunk")
        | unused_if(
            bool(config.eval.every_steps and config.actors.count), "eval.every_steps is set", "eval.every_seconds"
        )
        | unused_if(model.image_encoder != "impala", "model.image_encoder is not impala", "model.impala_width")
        | unused_if(not plan.spec.team, "the environment is not a team", "model.agents")
        | unused_if(bool(plan.spec.team and plan.spec.team.own), "the agents' spaces are unequal", "model.agents")
        | unused_if(config.learner.device == "cpu", "the learner runs on a CPU", *on_gpu)
        | unused_if(config.actors.device == "cpu", "the actors run on a CPU", "actors.compile")
        | unused_if(
            config.run.backend == "local" and not config.actors.processes,
            "the local backend replaces no role",
            "faults.",
        )
    )

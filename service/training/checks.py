"""The checks of the user's encoder and environment that need the run's policy."""

from stampede.actors.video import Camera
from stampede.envs.batched.source import for_a_trial
from stampede.envs.repeatable import check_hash_seed_of_older_run, check_seeding, is_repeatable, why_not_repeatable
from stampede.envs.source import Source
from stampede.envs.spec import Spec
from stampede.errors import BadInput
from stampede.learner.statistics import normalizers_of
from stampede.networks.user_encoder import check_user_encoder
from stampede.policies.base import Policy
from stampede.service.config.schema import Config
from stampede.service.training.inspector import Inspector
from stampede.service.training.task import Task


def check_task(config: Config, task: Task, inspector: Inspector, resumed: bool) -> None:
    if config.model.encoder:
        check_user_encoder(task.policy.spec, config.model.encoder, config.model.encoder_kwargs)
    if not task.source:
        return
    if resumed:
        check_hash_seed_of_older_run(task.source, inspector.run)
    else:
        _check_new_environment(config, task.source, task.policy, inspector)
    if config.eval.video_seconds is not None:
        filmed = task.source if config.env.vector_factory else task.eval_source or task.source
        inspector.run(_check_camera, filmed, task.policy.spec)


def _check_new_environment(config: Config, source: Source, policy: Policy, inspector: Inspector) -> None:
    spec = policy.spec.with_critic("own")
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


def _check_camera(source: Source, spec: Spec) -> None:
    source, count = for_a_trial(source, 1)
    Camera(source, spec, count).envs.close()

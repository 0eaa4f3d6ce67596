"""One start of a run, from a checked config to its summary."""

import contextlib
import functools
import logging
import time
from collections.abc import Collection, Sequence

from stampede.actors.video import Camera
from stampede.envs.repeatable import check_hash_seed_of_older_run, check_seeding, is_repeatable, why_not_repeatable
from stampede.envs.source import Source
from stampede.errors import BadInput
from stampede.importing import import_extra
from stampede.learner.saved import Counters
from stampede.learner.statistics import normalizers_of
from stampede.networks.user_encoder import check_user_encoder
from stampede.policies.base import Policy
from stampede.seeds import hash_seed
from stampede.service.callbacks import Callback, Callbacks, callbacks_of
from stampede.service.config.load import Request
from stampede.service.config.schema import Config
from stampede.service.dashboard.display import Display
from stampede.service.dashboard.introduction import introduction
from stampede.service.dashboard.monitor import Monitor
from stampede.service.files.checkpoint_manager import CheckpointManager
from stampede.service.files.folder import CONFIG, ON_END_OWED, RunFolder, Summary
from stampede.service.files.identity import Identity
from stampede.service.files.policy_file import PolicyFile
from stampede.service.files.stored import stored_request
from stampede.service.launchers.base import Backend
from stampede.service.launchers.local import LocalBackend
from stampede.service.objective import Objective
from stampede.service.supervision.group import WorkerGroup
from stampede.service.supervision.supervisor import Supervisor
from stampede.service.training.ending import Ending, end_again, write_run_files
from stampede.service.training.placement import missing_for_a_start
from stampede.service.training.plan import plan_run
from stampede.service.training.rescue import Rescue
from stampede.service.training.resume import already_finished, as_stored
from stampede.service.training.signals import stop_requests
from stampede.service.training.task import Task, inspect_task
from stampede.service.training.unused import warn_of_unused_settings
from stampede.service.training.warm_start import WarmStart
from stampede.service.training.watchdog import Watchdog

log = logging.getLogger(__name__)

_OF_UPDATES = ("optimizer.", "learner.", "replay.")


def run_request(request: Request, resume: str | None = None, callbacks: Sequence[Callback] = ()) -> Summary:
    """`resume` is None for a new run, or the checkpoint to go on from: `latest` or `best`."""
    if resume not in (None, "best", "latest"):
        raise BadInput(f"A run resumes from best or latest, not from {resume!r}.")
    request = request if resume else as_stored(request)
    config = request.config()
    return run_training(config, resume or False, request.given(config), callbacks, request.chosen(config))


def run_training(
    config: Config,
    resume: bool | str = False,
    given: Collection[str] = (),
    callbacks: Sequence[Callback] = (),
    chosen: Collection[str] = (),
) -> Summary:
    """`given` are the keys that the user set, and `chosen` are those of them that no preset put into a saved config."""
    began, start_from = time.monotonic(), "best" if resume == "best" else "latest"
    with contextlib.ExitStack() as stack:
        display = stack.enter_context(Display())
        if config.run.backend == "local":
            display.make_way_for_debuggers()
        with Watchdog(config.run.patience, "The start"):
            objective, callbacks = Objective(config.eval), callbacks_of(config, callbacks)
            folder, identity = _open(config, bool(resume), stack)
            summary = already_finished(folder, config) if folder and identity and start_from == "latest" else None
            owes_on_end = folder and summary and folder.exists(ON_END_OWED)
        if folder and summary:
            log.info(f"The run has already reached {summary.reason}. To go on, raise that or set it to null.")
            if owes_on_end:
                end_again(Callbacks(callbacks, config, folder, True, given=given), folder, summary)
            return summary

        with Watchdog(config.run.patience, "The start") as watchdog:
            warm_start = _warm_start(config, given, folder if identity else None)
            task = _inspect(config, identity, warm_start, display, watchdog)
        backend = _backend(config, stack)
        with Watchdog(config.run.patience, "The start"):
            plan = plan_run(config, task, backend.resources)
            folder = folder or RunFolder.new(config.name)
            earlier_config = folder.read(CONFIG) if identity else None
            if identity is None:
                stack.enter_context(folder.locked())
                folder.check_free()  # another run may have been quicker
                identity = Identity.new(config, task)
            checkpoints = CheckpointManager(folder, config.checkpoint, plan.spec, objective, start_from)
            hooks, first = (
                Callbacks(callbacks, plan.config, folder, bool(identity.starts), start_from, given),
                checkpoints.saved,
            )
            stop = stack.enter_context(stop_requests())
            describe_run = functools.partial(write_run_files, config=config, identity=identity, source=task.source)
            describe_run(folder)
            if not identity.starts and (task.dataset or warm_start):
                task.learnt.write(folder)
            if copied := checkpoints.secure_start(any(key.startswith(_OF_UPDATES) for key in given)):
                hooks.save(checkpoints.writer, which=copied)
            log.info("\n".join([*introduction(plan, identity.starts, first), f"Folder: {folder.name}"]))
            warn_of_unused_settings(plan, chosen)
            counters = first.counters if first else Counters()
            monitor = Monitor(plan, identity.id, folder, checkpoints.writer, display, counters, began, hooks.on_metrics)

        rescue = Rescue(folder, describe_run, checkpoints, hooks, stop)
        with Ending(config, folder, earlier_config, checkpoints, monitor, hooks, stop, rescue) as ending:
            hooks.on_start(monitor.progress)
            launcher = stack.enter_context(backend.start())
            group = WorkerGroup(plan, launcher, checkpoints, display, identity.starts, hooks.calls)
            ending.status, ending.reason = Supervisor(plan.config, group, checkpoints, monitor, stop, hooks).run()
        return ending.summary


def _open(config: Config, resume: bool, stack: contextlib.ExitStack) -> tuple[RunFolder | None, Identity | None]:
    """The folder, if the config names one. If the run there is to go on, it is locked and has an identity."""
    folder = RunFolder(config.run.dir) if config.run.dir else None
    if config.run.resume and not folder:
        raise BadInput("run.resume needs a run.dir to look in.")
    if folder and folder.exists(CONFIG) and (resume or (config.run.resume and not folder.never_began)):
        stack.enter_context(folder.locked())
        identity = Identity.next_start(folder)
        identity.check_config(config, stored_request(folder).config())
        return folder, identity
    if folder:
        folder.check_free()
    return folder, None


def _warm_start(config: Config, given: Collection[str], resumed: RunFolder | None) -> WarmStart | None:
    """A run that has a checkpoint of its own no longer needs the one that it started from."""
    if not config.run.init_from or (resumed and resumed.exists(PolicyFile.name("latest"))):
        return None
    warm_start = WarmStart(config.run.init_from)
    if not resumed:
        warm_start.inherit(config, given)
    warm_start.drop_unfit_critics(config)
    return warm_start


def _backend(config: Config, stack: contextlib.ExitStack) -> Backend:
    if config.run.backend == "local":
        return LocalBackend(config.run.patience)
    from stampede.service.launchers.on_ray import RayBackend  # a local run never imports Ray

    backend = RayBackend(stack, {"PYTHONHASHSEED": hash_seed() or "0"} if config.run.lockstep else None)
    offline = config.dataset.path and config.dataset.offline_updates is None
    actors = 0 if offline or config.env.vector_factory else config.actors.count or 1
    needs_gpu = "cuda" in (config.learner.device, config.actors.device, config.eval.device)
    backend.wait_for_nodes(functools.partial(missing_for_a_start, actors, needs_gpu), config.run.patience)
    return backend


def _inspect(
    config: Config, identity: Identity | None, warm_start: WarmStart | None, display: Display, watchdog: Watchdog
) -> Task:
    def count(what: str, done: int, total: int) -> None:
        watchdog.feed()
        display.count(what, done, total)

    if config.run.tensorboard:
        import_extra("tensorboard", "tensorboard")
    task = inspect_task(config, count, identity.trained_on if identity else None, warm_start)
    if identity:
        identity.check_data(task)
    if config.model.encoder:
        check_user_encoder(task.policy.spec, config.model.encoder, config.model.encoder_kwargs)
    if task.source and identity:
        check_hash_seed_of_older_run(task.source)
    elif task.source:
        _check_environment(config, task.source, task.policy)
    if task.source and config.eval.video_seconds is not None:
        Camera(task.eval_source or task.source, task.policy.spec).envs.close()
    return task


def _check_environment(config: Config, source: Source, policy: Policy) -> None:
    """Before a new run."""
    spec = policy.spec.with_critic("own")
    if config.env.check_seeding:
        check_seeding(source, spec)
    if config.run.lockstep and not is_repeatable(source, spec):
        raise BadInput(f"run.lockstep cannot repeat this run, because {why_not_repeatable(source)}")
    normalizer = next((name for (name, _), of in source.adjustments.removed.items() if of == "observations"), None)
    if normalizer and not normalizers_of(policy) and any(part.dtype.kind == "f" for part in spec.parts):
        raise BadInput(
            f"{normalizer}'s statistics would not be saved with the policy, and this run keeps none of its own. Set "
            "algorithm.normalize_observations=true, or remove that wrapper."
        )

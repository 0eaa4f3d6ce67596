"""One start of a run, from a checked config to its summary."""

import contextlib
import time
from collections.abc import Collection

from stampede.actors.video import Camera
from stampede.envs.repeatable import is_repeatable
from stampede.errors import BadInput, RunFailure
from stampede.learner.saved import Counters
from stampede.networks.user_encoder import check_user_encoder
from stampede.service.config.load import Request, to_yaml
from stampede.service.config.schema import Config
from stampede.service.dashboard.display import Display
from stampede.service.dashboard.introduction import introduction
from stampede.service.dashboard.monitor import Monitor
from stampede.service.files.checkpoint_manager import CheckpointManager
from stampede.service.files.folder import CONFIG, SUMMARY, RunFolder, Summary
from stampede.service.files.identity import Identity
from stampede.service.files.stored import stored_request
from stampede.service.launchers.base import Backend
from stampede.service.launchers.local import LocalBackend
from stampede.service.plan import Plan, plan_run
from stampede.service.resume import already_finished, as_stored
from stampede.service.signals import stop_requests
from stampede.service.supervision.group import WorkerGroup
from stampede.service.supervision.supervisor import Supervisor
from stampede.service.task import Task, inspect_task
from stampede.service.unused import unused_settings
from stampede.service.watchdog import Watchdog

_SECONDS_TO_WRITE = 10


def run_request(request: Request, resume: bool = False, from_best: bool = False) -> Summary:
    request = request if resume else as_stored(request)
    config = request.config()
    return run_training(config, resume, request.given(config), from_best)


def run_training(config: Config, resume: bool = False, given: Collection[str] = (), from_best: bool = False) -> Summary:
    """`given` are the keys that the user set."""
    began, patience = time.monotonic(), config.run.patience
    with contextlib.ExitStack() as stack:
        display = stack.enter_context(Display())
        with Watchdog(patience, "The start") as watchdog:
            folder, identity = _open(config, resume, stack)
            if folder and identity and not from_best and (summary := already_finished(folder, config)):
                display.say(f"The run has already reached {summary.reason}. To go on, raise that or set it to null.")
                return summary
            task = _inspect(config, identity, display, watchdog)
            backend = _backend(config, stack, display)
            plan = plan_run(config, task, backend.resources)
            folder = folder or RunFolder.new(config.name)
            earlier_config = folder.read(CONFIG) if identity else None
            if identity is None:
                stack.enter_context(folder.locked())
                folder.check_free()  # another run may have been quicker
                identity = Identity.new(config, task)
            checkpoints = CheckpointManager(folder, config.checkpoint, plan.spec, display.say, from_best)
            first = checkpoints.saved
            stop = stack.enter_context(stop_requests())
            _move_in(folder, config, identity)
            display.say("\n".join([*introduction(plan, identity.starts, first), f"Folder: {folder.name}"]))
            for warning in unused_settings(plan, given):
                display.say(warning)
            counters = first.counters if first else Counters()
            monitor = Monitor(plan, identity.id, folder, checkpoints.writer, display, counters, began)

        ending = "failed", "an unexpected exit"
        try:
            group = WorkerGroup(plan, stack.enter_context(backend.start()), checkpoints, display, identity.starts)
            ending = Supervisor(plan.config, group, checkpoints, monitor, stop).run()
        except KeyboardInterrupt:
            ending = "stopped", stop.signal or "SIGINT"
        except Exception as error:
            ending = "failed", str(error)
            if earlier_config and checkpoints.saved is first:  # the new settings may be the cause
                checkpoints.writer.write(CONFIG, lambda: folder.write(CONFIG, earlier_config))
                display.say(f"Nothing was trained, so {CONFIG} keeps the settings from before this resume.")
            raise
        finally:
            with contextlib.suppress(RunFailure):
                checkpoints.writer.wait(_SECONDS_TO_WRITE)
            summary = monitor.write_summary(*ending, checkpoints.best_return_on_disk)
            try:
                monitor.close(summary, patience)
                checkpoints.close(patience)
                if summary.best_eval_return != checkpoints.best_return_on_disk:  # its last try has changed that
                    summary = monitor.write_summary(*ending, checkpoints.best_return_on_disk)
                    checkpoints.close(patience)
            finally:
                if checkpoints.unwritten:
                    display.say(_rescue(folder, plan, identity, checkpoints, config))
        return summary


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


def _backend(config: Config, stack: contextlib.ExitStack, display: Display) -> Backend:
    if config.run.backend == "local":
        display.make_way_for_debuggers()
        return LocalBackend()
    from stampede.service.launchers.on_ray import RayBackend  # a local run never imports Ray

    return RayBackend(stack)


def _inspect(config: Config, identity: Identity | None, display: Display, watchdog: Watchdog) -> Task:
    def count(what: str, done: int, total: int) -> None:
        watchdog.feed()
        display.count(what, done, total)

    task = inspect_task(config, count, identity.trained_on if identity else None)
    if identity:
        identity.check_data(task)
    if config.model.encoder:
        check_user_encoder(task.policy.spec, config.model.encoder, config.model.encoder_kwargs)
    if task.source and config.run.lockstep and not is_repeatable(task.source, task.policy.spec):
        task.source.notices.append(
            f"Warning: run.lockstep cannot repeat this run, because two copies of {task.source.name} with one seed "
            "play differently. Draw its random numbers from self.np_random, or seed its generator in reset()."
        )
    if task.source and config.eval.video_seconds is not None:
        Camera(task.source, task.policy.spec).envs.close()
    return task


def _move_in(folder: RunFolder, config: Config, identity: Identity) -> None:
    """config.yaml makes it a run's folder, so it comes after run.json."""
    try:
        identity.write(folder)
        folder.remove(SUMMARY)
        folder.write(CONFIG, to_yaml(config).encode())
    except OSError as error:
        raise BadInput(f"Cannot write to {folder.name}: {error}") from None


def _rescue(folder: RunFolder, plan: Plan, identity: Identity, checkpoints: CheckpointManager, config: Config) -> str:
    """Puts what the run's folder would not take into one on this machine, and returns what to tell the user."""
    try:
        with Watchdog(_SECONDS_TO_WRITE, "Writing"):
            refuge = RunFolder(folder.cache / f"rescued-{identity.id}-{identity.starts}")
            _move_in(refuge, config, identity)
            copy = CheckpointManager(refuge, config.checkpoint, plan.spec, lambda _: None)
            checkpoints.copy_to(copy)
            copy.close(_SECONDS_TO_WRITE)
    except (BadInput, RunFailure) as error:
        return f"The newest weights could not be saved on this machine either: {error}"
    if copy.unwritten:
        return f"The newest weights could not be saved in {refuge.name} either."
    return f"The newest weights did not reach {folder.name}. They are in {refuge.name}, which opens as any run does."

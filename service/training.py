"""One start of a run, from a checked config to its summary."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Collection, Iterator

from stampede.actors.video import Camera
from stampede.errors import BadInput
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
from stampede.service.plan import plan_run
from stampede.service.resume import already_finished, as_stored
from stampede.service.supervision.group import WorkerGroup
from stampede.service.supervision.supervisor import Supervisor
from stampede.service.task import Task, inspect_task
from stampede.service.unused import unused_settings


def run_request(request: Request, resume: bool = False) -> Summary:
    request = request if resume else as_stored(request)
    config = request.config()
    return run_training(config, resume, request.given(config))


def run_training(config: Config, resume: bool = False, given: Collection[str] = ()) -> Summary:
    """`given` are the keys that the user set."""
    began = time.monotonic()
    with contextlib.ExitStack() as stack:
        display = stack.enter_context(Display())
        folder, identity = RunFolder(config.run.dir) if config.run.dir else None, None
        if config.run.resume and not folder:
            raise BadInput("run.resume needs a run.dir to look in.")
        if folder and folder.exists(CONFIG) and (resume or (config.run.resume and not folder.never_began)):
            stack.enter_context(folder.locked())
            identity = Identity.next_start(folder)
            identity.check_config(config, stored_request(folder).config())
            if summary := already_finished(folder, config):
                display.say(f"The run has already reached {summary.reason}. To go on, raise that or set it to null.")
                return summary
        elif folder:
            folder.check_free()

        task = _inspect(config, identity, display)
        backend = _backend(config, stack, display)
        plan = plan_run(config, task, backend.resources)
        folder = folder or RunFolder.new(config.name)
        if identity is None:
            stack.enter_context(folder.locked())
            folder.check_free()  # another run may have been quicker
            identity = Identity.new(config, task)
        checkpoints = CheckpointManager(folder, config.checkpoint, plan.spec, display.say)
        _move_in(folder, config, identity)
        counters = checkpoints.saved.counters if checkpoints.saved else Counters()
        display.say("\n".join([*introduction(plan, identity.starts, checkpoints.saved), f"Folder: {folder.name}"]))
        for warning in unused_settings(plan, given):
            display.say(warning)

        monitor = Monitor(plan, identity.id, folder, checkpoints.writer, display, counters, began)
        ending = "failed", "an unexpected exit"
        try:
            group = WorkerGroup(plan, stack.enter_context(backend.start()), checkpoints, display, identity.starts)
            supervisor = Supervisor(plan.config, group, checkpoints, monitor)
            with _signals_go_to(supervisor.interrupt):  # after Ray has set its own handler
                ending = supervisor.run()
        except KeyboardInterrupt:
            ending = "stopped", "SIGINT"
        except Exception as error:
            ending = "failed", str(error)
            raise
        finally:
            summary = monitor.write_summary(*ending, checkpoints.best_return)
            monitor.close(summary, config.run.patience)
            checkpoints.close(config.run.patience)
        return summary


def _backend(config: Config, stack: contextlib.ExitStack, display: Display) -> Backend:
    if config.run.backend == "local":
        display.make_way_for_debuggers()
        return LocalBackend()
    from stampede.service.launchers.on_ray import RayBackend  # a local run never imports Ray

    return RayBackend(stack)


def _inspect(config: Config, identity: Identity | None, display: Display) -> Task:
    task = inspect_task(config, display.count, identity.trained_on if identity else None)
    if identity:
        identity.check_data(task)
    if config.model.encoder:
        check_user_encoder(task.policy.spec, config.model.encoder)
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


@contextlib.contextmanager
def _signals_go_to(interrupt: Callable[[str], None]) -> Iterator[None]:
    """The first Ctrl-C or SIGTERM asks for a clean stop. A second one does not wait for it."""

    def first(number: int, _: object) -> None:
        interrupt(signal.Signals(number).name)
        signal.signal(number, signal.default_int_handler)

    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    before = {number: signal.signal(number, first) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)

"""One start of a run, from a checked config to its summary."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator

from actors.errors import BadInput
from actors.networks.user_encoder import check_user_encoder
from actors.video import Camera
from service import cluster
from service.config.load import to_yaml
from service.config.schema import Config
from service.dashboard.display import Display
from service.dashboard.journal import Journal
from service.files.folder import CONFIG, SUMMARY, RunFolder, Summary
from service.files.identity import Identity
from service.files.keeper import Keeper
from service.plan import Plan, plan_run
from service.resume import already_finished
from service.supervision.supervisor import Supervisor
from service.task import Task, inspect_task


def run_training(config: Config, resume: bool = False) -> Summary:
    began = time.monotonic()
    cluster.check_usable()
    with contextlib.ExitStack() as stack:
        display = stack.enter_context(Display())
        folder, identity = RunFolder(config.run.dir) if config.run.dir else None, None
        if config.run.resume and not folder:
            raise BadInput("run.resume needs a run.dir to look in.")
        if folder and folder.exists(CONFIG) and (resume or (config.run.resume and not folder.never_began)):
            stack.enter_context(folder.locked())
            identity = Identity.next_start(folder)
            identity.check_config(config)
            if summary := already_finished(folder, config):
                display.say(f"The run has already reached {summary.reason}. To go on, raise that or set it to null.")
                return summary
        elif folder:
            folder.check_free()

        task, address = _inspect(config, identity, display), cluster.address()
        # An embedded cluster starts only once nothing is left to refuse.
        resources = stack.enter_context(cluster.joined(address)) if address else cluster.machine()
        plan = plan_run(config, task, resources)
        folder = folder or RunFolder.new(config.name)
        if identity is None:
            stack.enter_context(folder.locked())
            folder.check_free()  # another run may have been quicker
            identity = Identity.new(config, task)
        keeper = Keeper(folder, config.checkpoint, plan.spec, display.say)
        _move_in(folder, config, identity)
        display.say(_introduction(plan, identity, keeper))

        journal = Journal(plan, identity.id, keeper, display, began)
        supervisor = Supervisor(plan, identity.starts, keeper, journal)
        ending = "failed", "an unexpected exit"
        try:
            if not address:
                stack.enter_context(cluster.embedded(resources))
            with _signals_go_to(supervisor.interrupt):  # after Ray has set its own handler
                ending = supervisor.run()
        except KeyboardInterrupt:
            ending = "stopped", "SIGINT"
        except Exception as error:
            ending = "failed", str(error)
            raise
        finally:
            summary = journal.close(*ending)
            keeper.close(config.run.patience)
        return summary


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


def _introduction(plan: Plan, identity: Identity, keeper: Keeper) -> str:
    config, dataset = plan.config, plan.dataset
    lines = [f"Training {config.algorithm.name} on {plan.source.name if plan.source else 'data alone'}: {plan.spec}"]
    if keeper.saved:
        steps, updates, *_ = keeper.saved.counters
        lines.append(f"Resuming at {steps:,} steps and {updates:,} updates.")
    elif identity.starts:
        lines.append("The run has no checkpoint yet, so it starts from the beginning.")
    if dataset:
        offline = config.dataset.offline_updates
        lines.append(
            f"Dataset: {dataset.steps:,} steps, {dataset.episodes:,} finished episodes, mean return "
            f"{dataset.mean_return:,.1f}. Offline {'throughout' if offline is None else f'for {offline:,} updates'}."
        )
        lines += dataset.notices
    if config.actors.count:
        lines.append(
            f"Actors ({config.actors.device}): {config.actors.count}, with {config.actors.envs} environments each."
        )
    return "\n".join([*lines, f"Folder: {keeper.folder.name}"])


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

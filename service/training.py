"""One training run, from a checked config to its summary."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator

from actors.networks.user_encoder import check_user_encoder
from service import cluster
from service.config.schema import Config
from service.display import Display
from service.journal import Journal
from service.plan import Plan, plan_run
from service.run_folder import RunFolder, Summary
from service.supervisor import Supervisor
from service.task import inspect_task


def run_training(config: Config) -> Summary:
    began = time.monotonic()
    cluster.check_usable()
    if config.run.dir:
        RunFolder(config.run.dir).check_free()
    with contextlib.ExitStack() as stack:
        display = stack.enter_context(Display())
        task, address = inspect_task(config, display.count), cluster.address()
        if config.model.encoder:
            check_user_encoder(task.policy.spec, config.model.encoder)
        # An embedded cluster starts only once nothing is left to refuse.
        resources = stack.enter_context(cluster.joined(address)) if address else cluster.machine()
        plan = plan_run(config, task, resources)
        folder = RunFolder.claim(config)
        display.say(_introduction(plan, folder))
        journal = Journal(plan, folder, display, began)
        supervisor = Supervisor(plan, journal, display)
        try:
            if not address:
                stack.enter_context(cluster.embedded(resources))
            with _signals_go_to(supervisor.interrupt):  # after Ray has set its own handler
                status, reason = supervisor.run()
        except KeyboardInterrupt:
            status, reason = "stopped", "SIGINT"
        except Exception as error:
            journal.close("failed", str(error))
            raise
        return journal.close(status, reason)


def _introduction(plan: Plan, folder: RunFolder) -> str:
    config, dataset = plan.config, plan.dataset
    lines = [f"Training {config.algorithm.name} on {plan.source.name if plan.source else 'data alone'}: {plan.spec}"]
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
    return "\n".join([*lines, f"Folder: {folder.path}"])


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

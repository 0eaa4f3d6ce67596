"""One start of a run, from a checked config to its summary."""

import contextlib
import functools
import logging
import sys
import time
from collections.abc import Callable, Collection, Sequence

from stampede.actors.matches import is_zero_sum
from stampede.envs.source import EnvSource, Source
from stampede.errors import BadInput
from stampede.importing import import_extra
from stampede.learner.saved import Counters
from stampede.service.callbacks import Callback, Callbacks, callbacks_of
from stampede.service.config.load import Request
from stampede.service.config.named_code import named_code
from stampede.service.config.schema import Config
from stampede.service.dashboard.display import Display
from stampede.service.dashboard.introduction import introduction
from stampede.service.dashboard.monitor import Monitor
from stampede.service.files.checkpoint_manager import CheckpointManager
from stampede.service.files.folder import CONFIG, ON_END_OWED, SUMMARY, RunFolder, Summary
from stampede.service.files.identity import Identity
from stampede.service.files.lone_policy import files_to_carry
from stampede.service.files.policy_file import PolicyFile
from stampede.service.files.stored import stored_request, write_config
from stampede.service.files.trust import vouch_for
from stampede.service.files.wrappers_file import write_conversion
from stampede.service.objective import Objective
from stampede.service.supervision.evaluations import EvaluationSchedule
from stampede.service.supervision.group import WorkerGroup
from stampede.service.supervision.supervisor import Supervisor
from stampede.service.training.actor_plan import suit_team
from stampede.service.training.checks import check_task, keep_off_ray, values_from_script
from stampede.service.training.ending import Ending, end_again
from stampede.service.training.plan import Plan, plan_run
from stampede.service.training.rescue import Rescue
from stampede.service.training.resume import already_finished, as_stored
from stampede.service.training.site import Site
from stampede.service.training.task import Task, check_names, inspect_task
from stampede.service.training.unused import warn_of_unused_settings
from stampede.service.training.warm_start import WarmStart
from stampede.service.training.watchdog import Watchdog, feed_watchdogs
from stampede.signals import stop_requests
from stampede.working_folder import as_command

log = logging.getLogger(__name__)

_OF_UPDATES = ("optimizer.", "learner.", "replay.")


@as_command()
def run_request(request: Request, resume: str | None = None, callbacks: Sequence[Callback] = ()) -> Summary:
    """`resume` is None for a new run, or the checkpoint to go on from: `latest` or `best`."""
    if resume not in (None, "best", "latest"):
        raise BadInput(f"A run resumes from best or latest, not from {resume!r}.")
    imported = set(sys.modules)
    request = request if resume else as_stored(request)
    config, began, start_from = request.config(), time.monotonic(), resume or "latest"
    given, chosen = request.given(config), request.chosen(config)
    with contextlib.ExitStack() as stack:
        display = stack.enter_context(Display())
        if config.run.backend == "local":
            display.make_way_for_debuggers()
        with Watchdog(config.run.patience, "The start"):
            Objective(config.eval)  # refuses a bad one before anything is started
            callbacks = callbacks_of(config, callbacks)
            folder, identity = _open(config, bool(resume), stack)
            summary = already_finished(folder, config) if folder and identity and start_from == "latest" else None
            owes_on_end = folder and summary and folder.exists(ON_END_OWED)
        if folder and summary:
            log.info(f"The run has already reached {summary.reason}. To go on, raise that or set it to null.")
            if owes_on_end:
                end_again(Callbacks(callbacks, config, folder, True, given=given), folder, summary)
            return summary

        with Watchdog(config.run.patience, "The start"):
            warm_start = _warm_start(config, given, folder if identity else None)
            check_names(config)
            if config.run.tensorboard:
                import_extra("tensorboard", "tensorboard")
        site, changed = _site_for(config, identity, imported, stack)
        with Watchdog(config.run.patience, "The start"):
            task = _inspect(config, identity, warm_start, site, display)
            if identity is None:
                _suit_task(config, given, task, site)
        if task.source and "actors.total_envs" in chosen:  # a preset's few copies are not worth a wait for nodes
            site.wait_for_copies(config, task.source)
        with Watchdog(config.run.patience, "The start"):
            plan = plan_run(config, task, site.resources)
            schedule = _open_to_clients(plan, site, stack) if config.env.external else EvaluationSchedule
            folder = folder or RunFolder.new(config.name)
            earlier_config = folder.read(CONFIG) if identity else None
            if identity is None:
                stack.enter_context(folder.locked())
                folder.check_free()  # another run may have been quicker
                identity = Identity.new(config, task.policy.spec, task.dataset, changed)
            carried = files_to_carry(config, task.source.conversion if task.source else None)
            objective = Objective(config.eval, config.constraints)
            checkpoints = CheckpointManager(folder, config.checkpoint, plan.spec, objective, start_from, carried)
            hooks = Callbacks(callbacks, plan.config, folder, bool(identity.starts), start_from, given)
            first = checkpoints.saved
            stop = stack.enter_context(stop_requests())
            describe_run = functools.partial(_write_run_files, config=config, identity=identity, source=task.source)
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
            hooks.on_start(monitor.progress, monitor.add_numbers)
            inspector = site.inspector.hand_over()
            group = WorkerGroup(plan, site.launcher, checkpoints, display, identity.starts, hooks.calls, inspector)
            supervisor = Supervisor(plan.config, group, checkpoints, monitor, stop, hooks, schedule)
            ending.status, ending.reason = supervisor.run()
        return ending.summary


def _suit_task(config: Config, given: Collection[str], task: Task, site: Site) -> None:
    """Changes a new run's settings for teams, games and goals. The keys in `given` stay."""
    suit_team(config.actors, task.policy.spec, given)
    if "eval.objective" not in given and _needs_opponents(config, task, site):
        config.eval.objective = "rating"
    if task.policy.spec.hindsight:
        config.algorithm.suit_hindsight(config.model, given)


def _needs_opponents(config: Config, task: Task, site: Site) -> bool:
    """Whether the objective is the return of a zero-sum game, which is the same for every policy."""
    by_return = config.eval.objective == "return" and not config.eval.minimize
    if not (by_return and task.policy.spec.agents > 1 and isinstance(task.source, EnvSource)):
        return False
    return site.inspector.run(is_zero_sum, task.source, task.policy.spec.with_critic("own"))


def _site_for(
    config: Config, identity: Identity | None, imported: set[str], stack: contextlib.ExitStack
) -> tuple[Site, list[str]]:
    """Also names the simulator's values that the script has changed. They are compared while Ray starts."""
    site, on_ray = Site(config, stack), config.run.backend == "ray"
    if not config.env.check_values or not (on_ray or (identity and identity.from_script)):
        return site, []
    with Watchdog(config.run.patience, "The start"):
        changed = values_from_script(config.env, imported)
        if identity:
            identity.check_values(changed)
        if on_ray and changed:
            keep_off_ray(config, changed)
            site.close()
            site = Site(config, stack)
    return site, changed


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


def _open_to_clients(plan: Plan, site: Site, stack: contextlib.ExitStack) -> Callable[..., EvaluationSchedule]:
    # Other runs need not spend the time to import the server.
    from stampede.service.serving.external.evaluations import ClientEvaluations
    from stampede.service.serving.external.gateway import Gateway

    return functools.partial(ClientEvaluations, stack.enter_context(Gateway(plan).open(site.driver_address)))


def _warm_start(config: Config, given: Collection[str], resumed: RunFolder | None) -> WarmStart | None:
    """A run that has a checkpoint of its own no longer needs the one that it started from."""
    if not config.run.init_from or (resumed and resumed.exists(PolicyFile.name("latest"))):
        return None
    warm_start = WarmStart(config.run.init_from)
    if not resumed:
        warm_start.inherit(config, given)
    warm_start.prepare_for(config)
    return warm_start


def _inspect(
    config: Config, identity: Identity | None, warm_start: WarmStart | None, site: Site, display: Display
) -> Task:
    def count(what: str, done: int, total: int) -> None:
        feed_watchdogs()
        display.count(what, done, total)

    task = inspect_task(config, count, identity.trained_on if identity else None, warm_start, site.inspector)
    if identity:
        identity.check_data(task.dataset)
    check_task(config, task, site.inspector, resumed=identity is not None)
    return task


def _write_run_files(folder: RunFolder, config: Config, identity: Identity, source: Source | None) -> None:
    """Writes the files that describe a run. config.yaml comes last, because it marks the folder as a run's."""
    try:
        identity.write(folder)
        folder.remove(SUMMARY)
        folder.remove(ON_END_OWED)
        write_conversion(folder, source)
        write_config(folder, config)
    except OSError as error:
        raise BadInput(f"Cannot write to {folder.name}: {error}") from None
    with contextlib.suppress(OSError):  # without a home folder to note it in, the run opens as anyone's does
        vouch_for(named_code(config))

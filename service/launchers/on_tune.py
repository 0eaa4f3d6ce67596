"""Runs a sweep on Ray Tune, which places the runs on the cluster and stops those that are behind."""

import contextlib
import dataclasses
import functools
import gc
import importlib
import io
import logging
import math
import os
import queue
import secrets
import socket
import sys
import tempfile
import threading
import traceback
from collections.abc import Iterator, Mapping, Sequence
from logging.handlers import QueueHandler
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.tune.experiment import Trial
from ray.tune.schedulers import MedianStoppingRule

from stampede.envs.steps.costs import excess_over
from stampede.errors import BadInput, RunFailure
from stampede.redaction import printable
from stampede.service.callbacks import Callback, Run
from stampede.service.comparison.sweep import BY_SWEEP, Sweep, SweptRun
from stampede.service.dashboard.wandb_logger import wandb_variables
from stampede.service.files.folder import RunFolder
from stampede.service.files.storage import Storage, mounted
from stampede.service.launchers import cluster, connection
from stampede.service.launchers.embedded import EmbeddedCluster, address_to_join
from stampede.service.launchers.file_relay import RelayedFiles, serving
from stampede.service.launchers.forked import Forked
from stampede.service.launchers.hosts import Inheritance
from stampede.service.launchers.own_files import named_variables
from stampede.service.objective import Objective
from stampede.service.terminal import LOGGER
from stampede.service.training import watchdog
from stampede.service.training.placement import Share, trial_gpus
from stampede.service.training.start import run_request
from stampede.signals import StopRequest, stop_requests
from stampede.working_folder import starting_folder

log = logging.getLogger(__name__)

_QUIET_TUNE = {
    "RAY_AIR_NEW_OUTPUT": "0",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
}
_SECONDS_BETWEEN_STEPS = 1.0
_STAGES = (0.3, 0.6)  # the shares of its budget at which a trial is judged
_TOO_LATE_TO_STOP = 0.9
_RESTARTS = 5  # of a run whose process is lost; it resumes from the checkpoint in its folder


def run_on_tune(sweep: Sweep, runs: Sequence[SweptRun], cpus: float, gpus: float | None) -> str | None:
    """Returns the signal that stopped it, if one did. If `gpus` is None, the runs share whatever GPUs there are."""
    with contextlib.ExitStack() as stack:
        stop, address = stack.enter_context(stop_requests()), address_to_join()
        configs = [run.request.config() for run in runs]
        logs = any(each.wandb.mode != "disabled" for each in configs)
        variables = wandb_variables() if logs else {}
        # A fork cannot use Ray, through which a run on a shared cluster or with a remote folder may have to work.
        on_its_own = not (address or ray.is_initialized() or sweep.folder.remote)
        may_fork = on_its_own and sys.platform == "linux" and all(each.run.backend == "local" for each in configs)
        if address and not ray.is_initialized():
            stack.enter_context(connection.to_address(address))
        elif not ray.is_initialized():
            stack.enter_context(connection.to_embedded(EmbeddedCluster(cluster.machine())))
        _wait_for_a_node(Share(cpus, gpus or float(sweep.needs_gpu)), configs[0].run.patience, stop)
        if stop.signal:
            return stop.signal
        nodes = cluster.sizes()
        gpus = trial_gpus(len(runs), cpus, nodes) if gpus is None else gpus
        forks = may_fork and not gpus  # a fork cannot start CUDA if its parent has
        if not any(node.cpus >= cpus and node.gpus >= gpus for node in nodes):
            raise BadInput(f"No node has the {cpus:g} CPUs and {gpus:g} GPUs that each run is to get.")
        stack.enter_context(connection.variables(_QUIET_TUNE))
        logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
        variables |= {} if gpus else {"CUDA_VISIBLE_DEVICES": ""}  # Ray shows all GPUs to a process that reserves none
        files = stack.enter_context(serving(sweep.folder, cluster.own_node()))
        inherited = Inheritance(variables, {} if on_its_own else named_variables(), [])
        driver = _Driver(starting_folder(), inherited, files, stack.enter_context(_marked(sweep.folder)), forks)
        trainable = tune.with_parameters(_Trainable, runs=runs, driver=driver)
        # Tune's own state is never restored, since that would unpickle it. The runs' folders say what is left to do.
        place = stack.enter_context(tempfile.TemporaryDirectory(prefix="stampede-", ignore_cleanup_errors=True))
        listener = _Listener(sweep, runs, stop)
        results: Any = tune.Tuner(
            tune.with_resources(trainable, {"cpu": cpus, "gpu": gpus}),
            param_space={"run": tune.grid_search(list(range(len(runs))))},
            tune_config=tune.TuneConfig(
                scheduler=_EarlyStopping(sweep, runs) if sweep.stops_early else None, reuse_actors=forks
            ),
            run_config=tune.RunConfig(
                secrets.token_hex(4),
                place,
                stop=listener,
                callbacks=[listener],
                verbose=0,
                failure_config=tune.FailureConfig(max_failures=_RESTARTS),
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        ).fit()
        for lost in (result for result in results if result.error and result.config):
            sweep.report_end(runs[lost.config["run"]], f"its process was lost: {lost.error}")
        return stop.signal


def _wait_for_a_node(share: Share, patience: float, stop: StopRequest) -> None:
    """Gets one node from the autoscaler that is large enough for a run. Tune itself asks for further ones."""

    def missing() -> list[Share]:
        fits = any(node.cpus >= share.cpus and node.gpus >= share.gpus for node in cluster.sizes())
        return [] if fits or stop.signal else [share]

    cluster.wait_for_nodes(missing, patience)


@dataclasses.dataclass(frozen=True)
class _Driver:
    """What a trial needs of the sweep's own process."""

    working_folder: Path
    inherited: Inheritance  # such as wandb's settings, which the user's shell decides and not the cluster
    files: RelayedFiles
    mark: Path | None  # see `_marked`
    forks: bool


@contextlib.contextmanager
def _marked(folder: Storage) -> Iterator[Path | None]:
    """Puts a temporary file into a folder on a disk, by which a node can tell that it has the same disk."""
    if folder.remote:
        yield None
    else:
        with tempfile.NamedTemporaryFile(prefix=".mark-", dir=folder.local) as mark:
            yield Path(folder.name, Path(mark.name).name)


class _EarlyStopping(MedianStoppingRule):
    """Tune's median stopping rule, which also tells the sweep, so that a trial's other seeds stop too."""

    def __init__(self, sweep: Sweep, runs: Sequence[SweptRun]) -> None:
        mode = "max" if sweep.objective.sign > 0 else "min"
        never_pause: Any = math.inf
        super().__init__("stage", "best", mode, grace_period=0, min_samples_required=2, min_time_slice=never_pause)
        self._sweep, self._runs = sweep, runs

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> str:
        decision = super().on_trial_result(tune_controller, trial, result)
        if decision == self.STOP:
            self._sweep.give_up(self._runs[trial.config["run"]], result["best"])
        return decision

    def on_trial_complete(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> None:
        """A run's last result has no score for the rule to keep."""


class _Listener(tune.Callback, tune.Stopper):
    """Shows the runs' warnings and ends. Stops the runs of a trial that is given up, and all runs after a signal."""

    def __init__(self, sweep: Sweep, runs: Sequence[SweptRun], stop: StopRequest) -> None:
        self._sweep, self._runs, self._stop = sweep, runs, stop

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        run = self._runs[result["config"]["run"]]
        if "warning" in result:
            log.warning(result["warning"], extra={"topic": result["topic"]})
        if "error" in result:
            self._sweep.report_end(run, result["error"])
        return self._sweep.is_given_up(run)

    def stop_all(self) -> bool:
        return bool(self._stop.signal)

    def on_trial_recover(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        log.info(f"{self._runs[trial.config['run']]} has lost its process, and resumes in a new one.")


class _Reporter(Callback):
    """Queues a run's best score at each stage for Tune. A trial is judged by its first seed only."""

    def __init__(self, judged: bool) -> None:
        self.results: queue.Queue[dict[str, Any] | logging.LogRecord] = queue.Queue()
        self.stopping, self._judged = False, judged

    def on_start(self, run: Run) -> None:
        self._stages = [stage for stage in _STAGES if self._judged and stage > run.progress]

    def on_metrics(self, run: Run, row: Mapping[str, float]) -> None:
        objective = Objective(run.config.eval)
        costs = {key: row[name] for key in run.config.constraints if (name := f"eval/cost/{key}") in row}
        if (score := row.get(f"eval/{objective.name}")) is not None and not excess_over(run.config.constraints, costs):
            if objective.reaches(score, run.state.setdefault("best of the sweep", score)):
                run.state["best of the sweep"] = score
            while self._stages and self._stages[0] <= run.progress < _TOO_LATE_TO_STOP:
                self.results.put({"stage": self._stages.pop(0), "best": run.state["best of the sweep"]})
        if self.stopping:
            run.stop(BY_SWEEP)


class _Trainable(tune.Trainable):
    """Tune waits for the `cleanup` of a class but not for a function, so a stopped run can save.

    If the driver `forks`, one of these serves run after run, and each run has a fresh fork of its process.
    """

    def setup(self, config: dict[str, Any], runs: Sequence[SweptRun] = (), driver: _Driver | None = None) -> None:
        assert driver
        driver.inherited.apply()
        self._runs, self._driver, self._ending = runs, driver, contextlib.ExitStack()
        if driver.forks:
            importlib.import_module("matplotlib.figure")  # which every run would import for its curve
            gc.freeze()
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.cleanup()
        make = functools.partial(_Training, self._runs[new_config["run"]], self._driver)
        self._training: Any = self._ending.enter_context(Forked(make)) if self._driver.forks else make()
        self._ending.callback(self._training.stop)
        return True

    def step(self) -> dict[str, Any]:
        if self.iteration == 0:  # lets Tune stop this run at once, if its trial was given up while it waited
            return {}
        return self._training.next_result()

    def cleanup(self) -> None:
        with contextlib.suppress(EOFError, ConnectionError):  # its fork may have died
            self._ending.close()


class _Training:
    """Trains in a thread, from the first request for a result on."""

    def __init__(self, run: SweptRun, driver: _Driver) -> None:
        self._run, self._driver = run, driver
        self._reporter = _Reporter(judged=run.seed == 0)
        warnings = QueueHandler(self._reporter.results)
        warnings.setLevel(logging.WARNING)
        LOGGER.addHandler(warnings)
        self._thread = threading.Thread(target=self._train, daemon=True)
        with contextlib.suppress(OSError):  # relative paths are the driver's, on every node that has its folder
            os.chdir(driver.working_folder)

    def next_result(self) -> dict[str, Any]:
        if self._thread.ident is None:
            self._thread.start()
        try:
            result = self._reporter.results.get(timeout=_SECONDS_BETWEEN_STEPS)
        except queue.Empty:
            where = watchdog.stuck.get(self._thread)
            return {"done": True, "error": where} if where else {}
        if isinstance(result, logging.LogRecord):
            return {"warning": result.msg, "topic": getattr(result, "topic", result.msg)}
        return result

    def stop(self) -> None:
        self._reporter.stopping = True
        while self._thread.is_alive() and self._thread not in watchdog.stuck:
            self._thread.join(_SECONDS_BETWEEN_STEPS)

    def _train(self) -> None:
        """Unless this node has the sweep's disk, the driver reads and writes the run's files for it."""
        error, mark = None, self._driver.mark
        files = dataclasses.replace(self._driver.files, inside=self._run.name)
        with (
            contextlib.nullcontext() if mark and os.access(mark, os.F_OK) else mounted(self._run.folder, files),
            contextlib.redirect_stdout(io.StringIO()) as output,
        ):
            try:
                self._run.vouch()
                run_request(self._run.request, None, [self._reporter])
            except BaseException as failure:
                error = _explained(failure)
            try:
                _save_output(RunFolder(self._run.folder), f"{output.getvalue()}{error or ''}")
            except (OSError, BadInput) as failure:
                log.warning(f"cannot save a run's output.txt and wandb files: {failure}")
        self._reporter.results.put({"done": True, "error": error})


def _explained(failure: BaseException) -> str:
    if not isinstance(failure, BadInput | RunFailure):
        return traceback.format_exc(-3).rstrip()
    if str(failure).startswith(("dataset.path: there is no", "run.init_from:")):
        node = socket.gethostname()
        return f"{failure} That was on the node {node}. Every node of a sweep must reach it, on a disk or at a URI."
    return str(failure)


def _save_output(folder: RunFolder, output: str) -> None:
    """Saves what a run has printed, and the files that an offline wandb has staged on this node."""
    if folder.remote:
        output = output.replace(str(folder.local), folder.name)
        for path in filter(Path.is_file, folder.local.glob("wandb/offline-run-*/**/*")):
            folder.write(str(path.relative_to(folder.local)), path.read_bytes())
    folder.write("output.txt", printable(output).encode())

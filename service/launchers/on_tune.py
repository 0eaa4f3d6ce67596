"""A sweep's runs as trials of Ray Tune, side by side as the cluster allows."""

import contextlib
import dataclasses
import io
import logging
import math
import os
import queue
import secrets
import socket
import tempfile
import threading
import traceback
from collections.abc import Iterator, Mapping, Sequence
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import ray
from ray import tune

from stampede.errors import BadInput, RunFailure
from stampede.redaction import printable
from stampede.service.callbacks import Callback, Run
from stampede.service.comparison.sweep import BY_SWEEP, Sweep, SweptRun
from stampede.service.dashboard.wandb_logger import own_variables
from stampede.service.files.folder import RunFolder
from stampede.service.files.storage import Storage, mounted
from stampede.service.launchers import cluster
from stampede.service.launchers.file_relay import RelayedFiles, serving
from stampede.service.objective import Objective
from stampede.service.terminal import LOGGER
from stampede.service.training import watchdog
from stampede.service.training.placement import trial_gpus
from stampede.service.training.signals import StopRequest, stop_requests
from stampede.service.training.start import run_request

_QUIET_TUNE = {
    "RAY_AIR_NEW_OUTPUT": "0",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
}
_SECONDS_BETWEEN_STEPS = 1.0


def run_on_tune(sweep: Sweep, runs: Sequence[SweptRun], cpus: float, gpus: float | None) -> str | None:
    """Returns the signal that stopped it, if one did. If `gpus` is None, the runs share whatever GPUs there are."""
    with contextlib.ExitStack() as stack:
        stop, address = stack.enter_context(stop_requests()), cluster.address()
        logs = any(run.request.config().wandb.mode != "disabled" for run in runs)
        variables = own_variables() if logs else {}
        if not ray.is_initialized():
            stack.enter_context(cluster.joined(address) if address else cluster.embedded(cluster.machine()))
        nodes = cluster.sizes()
        gpus = trial_gpus(len(runs), cpus, nodes) if gpus is None else gpus
        if not any(node.cpus >= cpus and node.gpus >= gpus for node in nodes):
            raise BadInput(f"No node has the {cpus:g} CPUs and {gpus:g} GPUs that each run is to get.")
        stack.enter_context(cluster.variables(_QUIET_TUNE))
        logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
        variables |= {} if gpus else {"CUDA_VISIBLE_DEVICES": ""}  # Ray shows all GPUs to a process that reserves none
        files = stack.enter_context(serving(sweep.folder.files, cluster.own_node()))
        driver = _Driver(Path.cwd(), variables, files, stack.enter_context(_marked(sweep.folder)))
        trainable = tune.with_parameters(_Trial, runs=runs, driver=driver)
        # Tune's own state is never restored, since that would unpickle it. The runs' folders say what is left to do.
        place = stack.enter_context(tempfile.TemporaryDirectory(prefix="stampede-", ignore_cleanup_errors=True))
        judge = _Judge(sweep, runs, stop)
        results: Any = tune.Tuner(
            tune.with_resources(trainable, {"cpu": cpus, "gpu": gpus}),
            param_space={"run": tune.grid_search(list(range(len(runs))))},
            run_config=tune.RunConfig(
                secrets.token_hex(4),
                place,
                stop=judge,
                verbose=0,
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        ).fit()
        for result in (result for result in results if result.error and result.config):
            sweep.hear_end(runs[result.config["run"]], f"its process was lost: {result.error}")
        return stop.signal


@dataclasses.dataclass(frozen=True)
class _Driver:
    """What a trial needs of the sweep's own process."""

    working_folder: Path
    variables: dict[str, str]  # where metrics may go is for the user's shell to say, not for the cluster
    files: RelayedFiles
    mark: Path | None  # a file that exists on the nodes that share the disk of the sweep's folder


@contextlib.contextmanager
def _marked(folder: Storage) -> Iterator[Path | None]:
    if folder.remote:
        yield None
    else:
        with tempfile.NamedTemporaryFile(prefix=".mark-", dir=folder.local) as mark:
            yield Path(folder.name, Path(mark.name).name)


class _Judge(tune.Stopper):
    def __init__(self, sweep: Sweep, runs: Sequence[SweptRun], stop: StopRequest) -> None:
        self._sweep, self._runs, self._stop = sweep, runs, stop

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        run = self._runs[result["config"]["run"]]
        if "best" in result:
            self._sweep.hear(run, result["progress"], result["best"])
        if "error" in result:
            for name, warning in result["warnings"]:
                logging.getLogger(name).warning(warning)
            self._sweep.hear_end(run, result["error"])
        return self._sweep.is_given_up(run)

    def stop_all(self) -> bool:
        return bool(self._stop.signal)


class _Reporter(Callback):
    def __init__(self) -> None:
        self.results: queue.Queue[dict[str, Any]] = queue.Queue()
        self.stopping = False

    def on_metrics(self, run: Run, row: Mapping[str, float]) -> None:
        objective = Objective(run.config.eval)
        if (score := row.get(f"eval/{objective.name}")) is not None:
            if objective.reaches(score, run.state.setdefault("best of the sweep", score)):
                run.state["best of the sweep"] = score
            self.results.put({"progress": run.progress, "best": run.state["best of the sweep"]})
        if self.stopping:
            run.stop(BY_SWEEP)


class _Trial(tune.Trainable):
    """Trains in a thread. Unlike a function, it is waited for when Tune stops it, and so leaves a checkpoint."""

    def setup(self, config: dict[str, Any], runs: Sequence[SweptRun] = (), driver: _Driver | None = None) -> None:
        assert driver
        os.environ.update(driver.variables)
        self._run, self._driver, self._reporter = runs[config["run"]], driver, _Reporter()
        self._thread = threading.Thread(target=self._train, daemon=True)
        with contextlib.suppress(OSError):  # relative paths are the driver's, on every node that has its folder
            os.chdir(driver.working_folder)

    def step(self) -> dict[str, Any]:
        if self.iteration == 0:  # the trial may have been given up while this run waited
            return {}
        if self.iteration == 1:
            self._thread.start()
        try:
            return self._reporter.results.get(timeout=_SECONDS_BETWEEN_STEPS)
        except queue.Empty:
            where = watchdog.stuck.get(self._thread)
            return {"done": True, "error": where, "warnings": []} if where else {}

    def cleanup(self) -> None:
        self._reporter.stopping = True
        while self._thread.is_alive() and self._thread not in watchdog.stuck:
            self._thread.join(_SECONDS_BETWEEN_STEPS)

    def _train(self) -> None:
        """Unless this node has the sweep's disk, the driver reads and writes the run's files for it."""
        error, mark = None, self._driver.mark
        warnings = BufferingHandler(math.inf)  # type: ignore[arg-type]
        warnings.setLevel(logging.WARNING)
        LOGGER.addHandler(warnings)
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
                _hand_in(RunFolder(self._run.folder), f"{output.getvalue()}{error or ''}")
            except (OSError, BadInput) as failure:
                LOGGER.warning(f"cannot save a run's output.txt and wandb files: {failure}")
        logged = [(record.name, record.getMessage()) for record in warnings.buffer]
        self._reporter.results.put({"done": True, "error": error, "warnings": logged})


def _explained(failure: BaseException) -> str:
    if not isinstance(failure, BadInput | RunFailure):
        return traceback.format_exc(-3).rstrip()
    if str(failure).startswith(("dataset.path: there is no", "run.init_from:")):
        node = socket.gethostname()
        return f"{failure} That was on the node {node}. Every node of a sweep must reach it, on a disk or at a URI."
    return str(failure)


def _hand_in(folder: RunFolder, output: str) -> None:
    """What a run has printed, and what an offline wandb has staged on this node."""
    if folder.remote:
        output = output.replace(str(folder.local), folder.name)
        for path in filter(Path.is_file, folder.local.glob("wandb/offline-run-*/**/*")):
            folder.write(str(path.relative_to(folder.local)), path.read_bytes())
    folder.write("output.txt", printable(output).encode())

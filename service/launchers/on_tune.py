"""A sweep's runs as trials of Ray Tune, side by side as the cluster allows."""

import contextlib
import io
import logging
import os
import queue
import secrets
import threading
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ray
from ray import tune

from stampede.errors import BadInput, RunFailure
from stampede.service import watchdog
from stampede.service.callbacks import Callback, Run
from stampede.service.comparison.sweep import BY_SWEEP, Sweep, SweptRun
from stampede.service.dashboard.wandb_logger import own_variables
from stampede.service.files.folder import RunFolder
from stampede.service.launchers import cluster
from stampede.service.objective import Objective
from stampede.service.signals import StopRequest, stop_requests
from stampede.service.training import run_request

_QUIET_TUNE = {
    "RAY_AIR_NEW_OUTPUT": "0",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
}
_SECONDS_BETWEEN_STEPS = 1.0


def run_on_tune(sweep: Sweep, runs: Sequence[SweptRun], cpus: float, gpus: float) -> str | None:
    """Returns the signal that stopped it, if one did."""
    with contextlib.ExitStack() as stack:
        stop, address = stack.enter_context(stop_requests()), cluster.address()
        logs = any(run.request.config().wandb.mode != "disabled" for run in runs)
        variables = own_variables() if logs else {}
        if not ray.is_initialized():
            stack.enter_context(cluster.joined(address) if address else cluster.embedded(cluster.machine()))
        if not any(
            node["Resources"].get("CPU", 0) >= cpus and node["Resources"].get("GPU", 0) >= gpus for node in ray.nodes()
        ):
            raise BadInput(f"No node has the {cpus:g} CPUs and {gpus:g} GPUs that each run is to get.")
        stack.enter_context(cluster.variables(_QUIET_TUNE))
        logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
        trainable = tune.with_parameters(_Trial, runs=runs, folder=Path.cwd(), variables=variables)
        # Tune's own state is never restored, since that would unpickle it. The runs' folders say what is left to do.
        place = sweep.folder.describe("tune") if sweep.folder.remote else str(sweep.folder.local / "tune")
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
            sweep.hear_end(runs[result.config["run"]], f"its process was lost: {result.error}", [])
        return stop.signal


class _Judge(tune.Stopper):
    def __init__(self, sweep: Sweep, runs: Sequence[SweptRun], stop: StopRequest) -> None:
        self._sweep, self._runs, self._stop = sweep, runs, stop

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        run = self._runs[result["config"]["run"]]
        if "best" in result:
            self._sweep.hear(run, result["progress"], result["best"])
        if "error" in result:
            self._sweep.hear_end(run, result["error"], result["warnings"])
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

    def setup(
        self, config: dict[str, Any], runs: Sequence[SweptRun] = (), folder: Path = Path(), variables: Any = ()
    ) -> None:
        os.environ.update(variables)  # where metrics may go is for the user's shell to say, not for the cluster
        self._run, self._reporter = runs[config["run"]], _Reporter()
        self._thread = threading.Thread(target=self._train, daemon=True)
        with contextlib.suppress(OSError):  # relative paths are the driver's, on every node that has its folder
            os.chdir(folder)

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
        error = None
        with contextlib.redirect_stdout(io.StringIO()) as output:
            try:
                run_request(self._run.request, None, [self._reporter])
            except BaseException as failure:
                error = (
                    str(failure) if isinstance(failure, BadInput | RunFailure) else traceback.format_exc(-3).rstrip()
                )
        with contextlib.suppress(OSError, BadInput):
            RunFolder(self._run.folder).write("output.txt", f"{output.getvalue()}{error or ''}".encode())
        warnings = [line for line in output.getvalue().splitlines() if line.startswith("Warning")]
        self._reporter.results.put({"done": True, "error": error, "warnings": warnings})

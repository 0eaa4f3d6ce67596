"""Where a run's environment is made in order to inspect it: in the driver's process, or in one of the launcher's."""

import contextlib
import subprocess
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from stampede.actors.rpc import Lost
from stampede.actors.worker import Worker
from stampede.envs.batched.source import source_for
from stampede.envs.config import EnvConfig
from stampede.envs.source import Source
from stampede.envs.spec import Spec
from stampede.errors import RunFailure
from stampede.learner.colocated import ColocatedWorker
from stampede.machine import usable_gpus
from stampede.redaction import printable
from stampede.seeds import derive_seed
from stampede.service.config.schema import Config
from stampede.service.launchers.base import Launcher, Process
from stampede.service.serving.external.source import ExternalSource
from stampede.service.training import placement
from stampede.service.training.placement import Resources, Share
from stampede.service.training.watchdog import Watchdog, feed_watchdogs

T = TypeVar("T")
_SECONDS_TO_CLOSE = 5
_HEAD_START = 10  # seconds for which the driver's watchdog waits for that of the inspecting process
_ENDED_THE_PROCESS = (
    "was being tried before the run when the process ended. Unless you have killed it, the simulator has crashed, run "
    "out of memory, or called exit."
)


class Inspector:
    """Makes the environment in this process."""

    is_remote = False

    def __init__(self, config: Config, resources: Resources | None = None) -> None:
        self._config, self._resources = config, resources or Resources(1, usable_gpus(), 0)
        self._probed: list[Source] = []

    def run(self, function: Callable[..., T], *args: Any) -> T:
        """Calls a function that may make the environment."""
        with _last_words(f"stampede: {self._config.env.name} {_ENDED_THE_PROCESS}"):
            return function(*args)

    def probe(self, env: EnvConfig, for_evaluation: bool = False) -> tuple[Source, Spec]:
        """A batch from `env.vector_factory` is made as the learner or the evaluator will play it, and is kept."""
        count, device = self._size_and_device(for_evaluation) if env.vector_factory else (1, "cpu")
        seed = derive_seed(self._config.seed, "simulators")
        source: Source = ExternalSource(env) if env.external else source_for(env, count, seed)
        source, spec = self.run(_probe, source.on(device))
        self._probed.append(source)
        return source, spec

    @contextlib.contextmanager
    def apart(self) -> Iterator["Inspector"]:
        """An inspector for another batch than the learner's. It has a process of its own, if this one has."""
        with contextlib.closing(Inspector(self._config, self._resources)) as other:
            yield other

    def hand_over(self) -> Process | None:
        """Ends the inspection. Returns the process that is to be the learner's, if it has made the learner's batch."""
        if not self._config.learner_plays:
            self.close()
        return None

    def close(self) -> None:
        while self._probed:
            self._probed.pop().close()

    def _size_and_device(self, for_evaluation: bool) -> tuple[int, str]:
        config, resources = self._config, self._resources
        if for_evaluation or not config.learner_plays:
            return config.eval.envs, placement.device(config.eval.device, "eval.device", resources)
        count = config.actors.total_envs or config.actors.envs
        return count, placement.device(config.learner.device, "learner.device", resources)


class RemoteInspector(Inspector):
    """Makes the environment in a role's process, on a node where it could be played."""

    is_remote = True

    def __init__(self, config: Config, resources: Resources, launcher: Launcher) -> None:
        super().__init__(config, resources)
        self._launcher = launcher
        self._process: Process | None = None

    def run(self, function: Callable[..., T], *args: Any) -> T:
        try:
            while not self._process:
                self._launch()
            answer = self._process.call(Worker.run, _watched, self._config.run.patience, function, *args)
            began = time.monotonic()
            while not self._launcher.wait([answer]):
                if time.monotonic() < began + _HEAD_START:  # only the other watchdog can say where it hangs
                    feed_watchdogs()
            return answer.result(self._config.run.patience)
        except Lost as loss:
            raise RunFailure(f"The process that inspects the environment {loss.what}.\n\n{loss.details}") from None

    @contextlib.contextmanager
    def apart(self) -> Iterator[Inspector]:
        if not self._config.env.vector_factory:
            yield self
            return
        with contextlib.closing(RemoteInspector(self._config, self._resources, self._launcher)) as other:
            yield other

    def hand_over(self) -> Process | None:
        super().hand_over()
        process, self._process, self._probed = self._process, None, []
        return process

    def close(self) -> None:
        with contextlib.suppress(Exception):  # the process may hang or be gone, and is killed anyway
            while self._process and self._probed:
                self._process.call(Worker.run, self._probed.pop().close).result(_SECONDS_TO_CLOSE)
        self._kill()

    def _launch(self) -> None:
        """Waits for a new process. If that has to be placed again, it is killed, and the caller tries once more."""
        role = ColocatedWorker if self._config.learner_plays else Worker
        process = self._process = self._launcher.launch_worker(role, self._share())
        located = process.locate()
        while not self._launcher.wait([located]):
            if process in self._launcher.misplaced(()):
                self._kill()
                return
        try:
            located.result(self._config.run.patience)
        except Lost as loss:
            if not self._launcher.blames_node(process, loss):
                raise
            self._kill()

    def _share(self) -> Share:
        """The process gets a GPU if the role that plays will have one, and a CPU if it is to become the learner."""
        config, gpus = self._config, 0.0
        device = self._size_and_device(False)[1] if config.env.vector_factory else config.actors.device
        if device == "cuda" and self._resources.gpus:
            evaluators = int(config.eval.episodes > 0 and config.eval.device != "cpu")
            gpus = placement.gpu_shares(evaluators, True, self._resources)[1]
        return Share(int(config.learner_plays), gpus)

    def _kill(self) -> None:
        if self._process:
            self._process.kill()
        self._process, self._probed = None, []


@contextlib.contextmanager
def _last_words(message: str) -> Iterator[None]:
    """If this process dies inside the block, where Python can no longer report it, a shell prints the `message`."""
    shell = ["/bin/sh", "-c", 'read -r _; printf "%s\\n" "$0" >&2', printable(message)]
    with subprocess.Popen(shell, stdin=subprocess.PIPE) as witness:
        try:
            yield
        finally:
            witness.kill()


def _watched(patience: float, function: Callable[..., T], *args: Any) -> T:
    with Watchdog(patience, "The start"):
        return function(*args)


def _probe(source: Source) -> tuple[Source, Spec]:
    """Returns the source with its spec, since `probe` has changed it, and the caller may be in another process."""
    return source, source.probe()

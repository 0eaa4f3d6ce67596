"""Where a run takes place: its backend, the launcher on that, and the process that inspects its environment."""

import contextlib
import dataclasses
import functools

from stampede.envs.source import Source
from stampede.seeds import hash_seed
from stampede.service.config.schema import Config
from stampede.service.launchers import embedded
from stampede.service.launchers.base import Backend, Launcher
from stampede.service.launchers.local import LocalBackend
from stampede.service.training import placement
from stampede.service.training.actor_plan import missing_for_copies
from stampede.service.training.inspector import Inspector, RemoteInspector


class Site:
    """Waits for nodes if the cluster has too few. Whatever it starts or joins ends with `stack`."""

    def __init__(self, config: Config, stack: contextlib.ExitStack) -> None:
        self._stack = stack.enter_context(contextlib.ExitStack())
        self._backend = _backend(config, self._stack)
        self.resources, self.driver_address = self._backend.resources, self._backend.driver_address
        # The driver of a cluster may lack the simulator, and only the learner's process may make the learner's batch.
        elsewhere = self._backend.is_cluster or (config.env.vector_factory and config.run.backend == "ray")
        self.inspector = Inspector(config, self.resources)
        if elsewhere and config.env.name and not config.env.external:
            placement.check_cpus(_fewest_actors(config), self.resources)
            self.inspector = RemoteInspector(config, self.resources, self.launcher)
        self._stack.callback(self.inspector.close)

    def close(self) -> None:
        self._stack.close()

    def wait_for_copies(self, config: Config, source: Source) -> None:
        missing = functools.partial(missing_for_copies, config, source)
        if self._backend.is_cluster and missing(self.resources):
            self._backend.wait_for_nodes(missing, config.run.patience)
            grown = self._backend.resources  # without a GPU that the inspector holds
            self.resources = dataclasses.replace(grown, gpus=max(grown.gpus, self.resources.gpus))

    @functools.cached_property
    def launcher(self) -> Launcher:
        """An embedded cluster starts in the background, and is waited for only here."""
        return self._stack.enter_context(self._backend.start())


def _backend(config: Config, stack: contextlib.ExitStack) -> Backend:
    if config.run.backend == "local":
        embedded.cancel_early_start()
        return LocalBackend(config.run.patience)
    from stampede.service.launchers.on_ray import RayBackend  # a local run never imports Ray

    backend = RayBackend(stack, {"PYTHONHASHSEED": hash_seed() or "0"} if config.run.lockstep else None)
    ranks = config.learner.count  # which never move to a GPU that comes later
    gpus = ranks if config.learner.device == "cuda" else int("cuda" in (config.actors.device, config.eval.device))
    missing = functools.partial(placement.missing_for_a_start, _fewest_actors(config) + ranks, gpus)
    backend.wait_for_nodes(missing, config.run.patience)
    return backend


def _fewest_actors(config: Config) -> int:
    return 0 if config.is_offline or config.env.vector_factory else config.actors.count or 1

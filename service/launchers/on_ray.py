"""The Ray backend: each role is a Ray actor, with a process of its own."""

import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, cast

import ray

from stampede.actors.rpc import Future, Lost
from stampede.actors.server import Server
from stampede.actors.worker import Worker
from stampede.service.launchers import cluster, connection, embedded
from stampede.service.launchers.base import Process
from stampede.service.launchers.hosts import Inheritance, ServerHost, WorkerHost
from stampede.service.launchers.nodes import OwnNode, SharedNodes
from stampede.service.launchers.own_files import named_variables
from stampede.service.launchers.ray_calls import RayFuture, RayHandle, Unplaced
from stampede.service.launchers.scheduler import Placement
from stampede.service.training.placement import Resources, Share

_POLL_SECONDS = 0.1
_PAUSE_PER_ROLE = 2e-4  # seconds
_SECONDS_TO_FREE = 5


class RayBackend:
    """Uses the cluster that this process is connected to, or else the one in RAY_ADDRESS, or else an embedded one.

    What it connects to or starts ends with `stack`. The roles' processes start with these environment `variables`.
    """

    def __init__(self, stack: contextlib.ExitStack, variables: dict[str, str] | None = None) -> None:
        self._variables, self._stays_connected = variables, ray.is_initialized()
        self._embedded: embedded.EmbeddedCluster | None = None
        self._survey: cluster.Survey | None = None  # of a cluster that other jobs may use too
        if not ray.is_initialized() and (address := embedded.address_to_join()):
            stack.enter_context(connection.to_address(address))
        if not ray.is_initialized():
            self._embedded = stack.enter_context(contextlib.closing(embedded.start()))
            self.resources = cluster.machine()
        elif reserved := cluster.reserved_for_caller():
            self.resources = reserved
        else:
            self._survey = cluster.Survey()
            self.resources = self._survey.resources()
        self.is_cluster = self._survey is not None
        self.driver_address = ray.util.get_node_ip_address() if self.is_cluster else "127.0.0.1"

    def wait_for_nodes(self, missing: Callable[[Resources], Sequence[Share]], patience: float) -> None:
        def look_again(survey: cluster.Survey) -> Sequence[Share]:
            self.resources = survey.resources()
            return missing(self.resources)

        if self._survey:
            cluster.wait_for_nodes(functools.partial(look_again, self._survey), patience)

    @contextlib.contextmanager
    def start(self) -> Iterator["RayLauncher"]:
        newer = self._embedded.newer_variables() if self._embedded else {}
        paths = [] if self._survey else list(map(str, sys.path))
        inherited = Inheritance(newer, {} if self._embedded else named_variables(), paths)
        with connection.to_embedded(self._embedded) if self._embedded else contextlib.nullcontext():
            nodes = SharedNodes(self._survey) if self._survey else OwnNode(self.resources)
            launcher = RayLauncher(nodes, self._variables, inherited)
            try:
                yield launcher
            finally:
                if self._stays_connected:  # or else leaving the cluster ends the roles
                    launcher.close()
                    self._wait_until_freed()

    def _wait_until_freed(self) -> None:
        """The next run is planned for what is free, which Ray reports a moment late."""
        deadline = time.monotonic() + _SECONDS_TO_FREE
        while self._survey and time.monotonic() < deadline:
            free = self._survey.resources()
            if free.cpus >= self.resources.cpus and free.gpus >= self.resources.gpus:
                break
            time.sleep(_POLL_SECONDS)


class RayProcess(RayHandle):
    """The driver's handle of a role. While the role waits for room, it has no actor."""

    def __init__(self, actor: Any, on_kill: Callable[["RayProcess"], None]) -> None:
        super().__init__(actor)
        self._on_kill = on_kill

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return RayHandle, (self.actor,)  # other roles only call it

    def locate(self) -> RayFuture:
        return RayFuture(self.actor and self.actor.locate.remote())

    def kill(self) -> None:
        self._on_kill(self)


class RayLauncher:
    def __init__(self, nodes: OwnNode | SharedNodes, variables: dict[str, str] | None, inherited: Inheritance) -> None:
        """Processes start with the environment `variables`, which is slow. Workers then apply what is `inherited`."""
        self._nodes, self._inherited = nodes, inherited
        self._options = {"runtime_env": {"env_vars": variables}} if variables else {}
        self._placements: dict[RayProcess, Placement] = {}

    def launch_server(self, role: type[Server], memory: int) -> RayProcess:
        placement = self._nodes.place(Share(memory=memory), is_server=True)
        return self._launch(role, ServerHost, placement)

    def launch_worker(self, role: type[Worker], share: Share) -> RayProcess:
        placement = self._nodes.place(share)
        # Ray gives torch a thread for each reserved CPU, but those CPUs are for the copies of a simulator.
        threads = {"OMP_NUM_THREADS": "1"} if placement.reserved.cpus >= 2 else {}
        inherited = self._inherited._replace(variables=threads | self._inherited.variables)
        return self._launch(role, WorkerHost, placement, inherited, self._visible_gpus(placement))

    def wait(self, futures: Sequence[Future]) -> Collection[Future]:
        references = [reference for future in futures if (reference := cast(RayFuture, future).reference)]
        if not references:
            time.sleep(_POLL_SECONDS)
            return ()
        # The driver looks at every role after each wait, so with many roles it lets several results gather.
        time.sleep(_PAUSE_PER_ROLE * len(references))
        ray.wait(references, timeout=_POLL_SECONDS)
        return set(map(RayFuture, ray.wait(references, num_returns=len(references), timeout=0)[0]))

    def blames_node(self, process: Process, loss: Lost) -> bool:
        placement, scheduler = self._placements[cast(RayProcess, process)], self._nodes.scheduler
        if placement.node not in cluster.living_nodes():
            scheduler.nodes.pop(placement.node or "", None)
            return True
        if isinstance(loss, Unplaced):
            scheduler.note_refusal(placement)
        return isinstance(loss, Unplaced)

    def misplaced(self, movable: Collection[Process]) -> Collection[Process]:
        found = self._nodes.misplaced(self._placements[cast(RayProcess, process)] for process in movable)
        return {process for process, placement in self._placements.items() if placement in found} if found else ()

    def cpus(self) -> tuple[float, float]:
        return self._nodes.scheduler.cpus()

    def object_store_bytes(self) -> float:
        return cluster.object_store_bytes()

    def close(self) -> None:
        for process in list(self._placements):
            process.kill()
        self._nodes.close()

    def _launch(self, role: type, host: type, placement: Placement, *args: Any) -> RayProcess:
        actor = None
        if placement.node:
            # Ray shows the class's name in its dashboard, and before the lines that the process prints.
            named = type(role.__name__, (host,), {})
            # Ray's head would keep a record of each call, which costs it over 100 MB an hour.
            remote = cast(Any, ray.remote)(enable_task_events=False, **self._options)(named)
            actor = remote.options(**self._nodes.ray_options(placement)).remote(ray.cloudpickle.dumps(role), *args)
        process = RayProcess(actor, self._kill)
        self._placements[process] = placement
        return process

    def _kill(self, process: RayProcess) -> None:
        if placement := self._placements.pop(process, None):
            self._nodes.release(placement)
            if process.actor:
                ray.kill(process.actor)

    def _visible_gpus(self, placement: Placement) -> Any:
        """The role's CUDA_VISIBLE_DEVICES, or a Ray reference to that. None leaves it to Ray."""
        if isinstance(self._nodes, OwnNode):
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            if not placement.share.gpus:
                return visible
            return visible.split(",")[placement.gpu] if visible else str(placement.gpu)
        if placement.share.gpus and not placement.reserved.gpus:  # it shares the GPU of another role
            for process, other in self._placements.items():
                if other.share.gpus and (other.node, other.gpu) == (placement.node, placement.gpu) and process.actor:
                    return process.actor.visible_gpus.remote()
        return None

"""The Ray backend: each role is a Ray actor, with a process of its own."""

import contextlib
import os
import time
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

from stampede.actors.rpc import Died, Future, Lost, NotReady
from stampede.actors.server import Server
from stampede.actors.worker import Worker
from stampede.errors import BadInput, RunFailure
from stampede.log_relay import detach_logs
from stampede.service.launchers import cluster
from stampede.service.launchers.hosts import ServerHost, WorkerHost
from stampede.service.training.placement import Share, beside_gpu

_POLL_SECONDS = 0.1
_SECONDS_TO_FREE = 5
_SLIVER = 0.001  # of a CPU


class RayBackend:
    """The cluster that this process is connected to; or the one in RAY_ADDRESS, which is joined at once and left with
    `stack`; or else an embedded one. The roles' processes start with these environment `variables`.
    """

    def __init__(self, stack: contextlib.ExitStack, variables: dict[str, str] | None = None) -> None:
        self._connected, self._address, self._variables = ray.is_initialized(), cluster.address(), variables
        self._reserved = cluster.reserved_for_caller() if self._connected else None
        if self._address and not self._connected:
            stack.enter_context(cluster.joined(self._address))
        shared = ray.is_initialized() and not self._reserved
        self._without_gpus = cluster.nodes_with_unusable_gpus() if shared else set()
        self.resources = cluster.free(self._without_gpus) if shared else self._reserved or cluster.machine()

    @contextlib.contextmanager
    def start(self) -> Iterator["RayLauncher"]:
        with contextlib.nullcontext() if self._connected or self._address else cluster.embedded(self.resources):
            launcher = RayLauncher(self._reserved is not None, self._variables, self._without_gpus)
            try:
                yield launcher
            finally:
                if self._connected:  # or else leaving the cluster ends the roles
                    self._make_room(launcher)

    def _make_room(self, launcher: "RayLauncher") -> None:
        """The next run is planned for what is free, which Ray reports a moment late."""
        launcher.kill_all()
        deadline = time.monotonic() + _SECONDS_TO_FREE
        while not self._reserved and time.monotonic() < deadline:
            free = cluster.free(self._without_gpus)
            if free.cpus >= self.resources.cpus and free.gpus >= self.resources.gpus:
                break
            time.sleep(_POLL_SECONDS)


class RayLauncher:
    """`beside_caller` is for a caller that has reserved the run's CPUs and GPU itself. Its roles reserve none.

    A role that needs a GPU is kept off the nodes in `without_gpus`.
    """

    def __init__(
        self, beside_caller: bool = False, variables: dict[str, str] | None = None, without_gpus: Collection[str] = ()
    ) -> None:
        self._cpus_per_gpu, self._beside_caller = cluster.cpus_per_gpu(), beside_caller
        self._gpu_nodes = cluster.avoiding(without_gpus)
        self._options = {"runtime_env": {"env_vars": variables}} if variables else {}
        self._launched: weakref.WeakSet[RayProcess] = weakref.WeakSet()

    def launch_server(self, role: type[Server], memory: int) -> "RayProcess":
        return self._launch(role.__name__, ServerHost, Share(), cluster.node_with_room(memory), role)

    def launch_worker(self, role: type[Worker], share: Share) -> "RayProcess":
        """Ray could put a role that reserves no CPU on a head without any. It gets a sliver that the others leave."""
        if self._beside_caller:
            gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
            return self._launch(role.__name__, WorkerHost, Share(), cluster.own_node(), role, gpus)
        share = beside_gpu(share, self._cpus_per_gpu)
        cpus = max(round(share.cpus - _SLIVER, 4), _SLIVER)
        return self._launch(role.__name__, WorkerHost, Share(cpus, share.gpus), None, role)

    def kill_all(self) -> None:
        for process in self._launched:
            process.kill()

    def wait(self, futures: Sequence[Future]) -> Collection[Future]:
        references = [cast(RayFuture, future).reference for future in futures]
        if not references:
            time.sleep(_POLL_SECONDS)
            return ()
        ray.wait(references, timeout=_POLL_SECONDS)
        return set(map(RayFuture, ray.wait(references, num_returns=len(references), timeout=0)[0]))

    def object_store_bytes(self) -> float:
        return cluster.object_store_bytes()

    def _launch(self, name: str, host: type, share: Share, place: Any, *args: Any) -> "RayProcess":
        """Ray shows `name` in its dashboard, and before the lines that the process prints."""
        # Ray's head would keep a record of each call, which costs it over 100 MB an hour.
        remote = cast(Any, ray.remote)(enable_task_events=False, **self._options)(type(name, (host,), {}))
        where = {"scheduling_strategy": place, "label_selector": self._gpu_nodes if share.gpus else None}
        actor = remote.options(num_cpus=share.cpus, num_gpus=share.gpus, **where).remote(*args)
        self._launched.add(process := RayProcess(actor))
        return process


@dataclass(frozen=True)
class RayFuture:
    reference: Any

    def result(self, timeout: float) -> Any:
        try:
            return detach_logs(ray.get(self.reference, timeout=timeout))
        except RayTaskError as error:
            if isinstance(error.cause, BadInput | RunFailure):  # a new process would do no better
                raise type(error.cause)(str(error.cause)) from None
            raise Lost("failed", str(error)) from None
        except GetTimeoutError:
            raise NotReady from None
        except RayError as error:
            raise Died("died", str(error)) from None


@dataclass(frozen=True)
class RayProcess:
    actor: Any

    def call(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> RayFuture:
        if not ray.is_initialized():  # or the call would start Ray again
            raise Died("died", "The run has ended.")
        try:
            return RayFuture(self.actor.call.remote(method.__name__, *args, **kwargs))
        except TypeError as error:  # which is what Ray raises for an argument that cannot be pickled
            raise BadInput(
                f"Your code cannot be sent to Ray's workers: {error.__cause__ or error}. Define it in a file that they "
                "can import, or set run.backend=local."
            ) from None

    def share(self, value: Any) -> RayFuture:
        return RayFuture(ray.put(value))

    def locate(self) -> RayFuture:
        return RayFuture(self.actor.locate.remote())

    def kill(self) -> None:
        ray.kill(self.actor)

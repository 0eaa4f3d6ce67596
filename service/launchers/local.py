"""The local backend: the roles take turns in the caller's process, where a debugger can reach them.

A role's turn lasts until it has to wait for a server, such as the replay actor. A `Deferred` answer is given at the
start of the asking role's next turn, so the other roles always have a turn in between.
"""

import contextlib
import functools
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from stampede.actors.rpc import Deferred, Died, Future, Lost, NotReady
from stampede.actors.server import Server
from stampede.actors.worker import Worker
from stampede.errors import RunFailure
from stampede.machine import usable_cpus, usable_gpus, usable_memory
from stampede.seeds import global_random_state, set_global_random_state
from stampede.service.launchers.base import Process
from stampede.service.training.placement import Resources, Share
from stampede.service.training.watchdog import Watchdog
from stampede.threads import torch_threads

_IDLE_SECONDS = 0.01


class LocalBackend:
    is_cluster, driver_address = False, "127.0.0.1"

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self.resources = Resources(usable_cpus(), usable_gpus(), usable_memory())

    def wait_for_nodes(self, missing: Callable[[Resources], Sequence[Share]], patience: float) -> None:
        pass

    @contextlib.contextmanager
    def start(self) -> Iterator["LocalLauncher"]:
        """Torch computes on one thread, as in a role's own process. The caller gets its settings back afterwards."""
        cudnn, bounded = torch.backends.cudnn, functools.partial(Watchdog, self._patience, "The run")
        launcher, benchmark, deterministic = LocalLauncher(bounded), cudnn.benchmark, cudnn.deterministic
        with torch_threads(1):
            try:
                yield launcher
            finally:
                cudnn.benchmark, cudnn.deterministic = benchmark, deterministic
                for worker in launcher.workers:
                    with contextlib.suppress(RunFailure), bounded():
                        worker.kill()


class LocalLauncher:
    def __init__(self, bounded: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext) -> None:
        """Each turn is taken inside `bounded`, which ends one that hangs."""
        self._bounded = bounded
        self.workers: list[LocalWorker] = []
        self._running: LocalWorker | None = None

    def launch_server(self, role: type[Server], memory: int) -> "LocalServer":
        return LocalServer(role, self._defer)

    def launch_worker(self, role: type[Worker], share: Share) -> "LocalWorker":
        self.workers.append(LocalWorker(role(), self.take_turns))
        return self.workers[-1]

    def wait(self, futures: Sequence[Future]) -> Collection[Future]:
        if not futures:
            time.sleep(_IDLE_SECONDS)
        self.take_turns([worker for worker in self.workers if worker.calls])
        return [future for future in futures if isinstance(future, LocalFuture) and future.settled]

    def blames_node(self, process: Process, loss: Lost) -> bool:
        return False

    def misplaced(self, movable: Collection[Process]) -> Collection[Process]:
        return ()

    def cpus(self) -> tuple[float, float]:
        return 1, 1

    def object_store_bytes(self) -> float:
        return 0

    def take_turns(self, workers: Sequence["LocalWorker"]) -> None:
        """All workers get their deferred answers before any runs, or the first actor would take every permit."""
        for worker in workers:
            while worker.answers:
                worker.answers.popleft()()
        for worker in workers:
            self._running = worker
            with self._bounded():
                worker.run_next_call()

    def _defer(self, answer: Callable[[], None]) -> None:
        assert self._running
        self._running.answers.append(answer)


@dataclass(eq=False)
class LocalFuture:
    value: Any = None
    settled: bool = True
    advance: Callable[[], None] | None = None  # gives the called role a turn

    def settle(self, value: Any) -> None:
        self.value, self.settled = value, True

    def result(self, timeout: float) -> Any:
        while self.advance and not self.settled:
            self.advance()
        if not self.settled:
            raise NotReady
        if isinstance(self.value, Died):
            raise self.value
        return self.value


class _LocalProcess:
    alive = True

    def locate(self) -> LocalFuture:
        return LocalFuture({"node": "local", "pid": os.getpid()})

    def share(self, value: Any) -> LocalFuture:
        return LocalFuture(value)


class LocalServer(_LocalProcess):
    """Answers at once. The lock is for the thread that writes the replay buffer to disk."""

    def __init__(self, role: type[Server], defer: Callable[[Callable[[], None]], None]) -> None:
        self._defer, self._lock, self._busy_seconds = defer, threading.Lock(), 0.0
        self.role = role(on_change=lambda: None, busy_seconds=lambda: self._busy_seconds)

    def call(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> LocalFuture:
        answer = self._run(lambda: method(self.role, *args, **kwargs))
        if not isinstance(answer, Deferred):
            return LocalFuture(answer)
        future = LocalFuture(settled=False)
        self._defer(lambda: future.settle(self._run(lambda: answer.attempt() or answer.otherwise())))
        return future

    def kill(self) -> None:
        self.alive = False

    def _run(self, job: Callable[[], Any]) -> Any:
        with self._lock:
            began = time.monotonic()
            result = job() if self.alive else Died("died")
            self._busy_seconds += time.monotonic() - began
        return result


class LocalWorker(_LocalProcess):
    """Makes one call in each turn. An exception ends the role, and reaches the user with its own traceback."""

    def __init__(self, role: Worker, take_turns: Callable[[Sequence["LocalWorker"]], None]) -> None:
        self.role, self._take_turn = role, functools.partial(take_turns, [self])
        self.calls: deque[tuple[LocalFuture, Callable[[], Any]]] = deque()
        self.answers: deque[Callable[[], None]] = deque()  # the deferred ones that servers owe it
        self._random = global_random_state()

    def call(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> LocalFuture:
        if not self.alive:
            return LocalFuture(Died("died"))
        future = LocalFuture(settled=False, advance=self._take_turn)
        self.calls.append((future, functools.partial(getattr(self.role, method.__name__), *args, **kwargs)))
        return future

    def run_next_call(self) -> None:
        """The role has its own state of the global generators, so that it draws what it would in its own process."""
        (future, job), callers = self.calls[0], global_random_state()
        set_global_random_state(self._random)
        try:
            future.settle(job())
            self.calls.popleft()
        except BaseException:
            self.kill()
            raise
        finally:
            self._random = global_random_state()
            set_global_random_state(callers)

    def kill(self) -> None:
        self.alive = False
        while self.calls:
            self.calls.popleft()[0].settle(Died("died"))
        with contextlib.suppress(Exception):  # an environment that broke may not close, and must not hide the cause
            self.role.close()

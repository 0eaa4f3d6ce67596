"""The Ray actor classes. Each hosts one role in its process, and passes calls on to it.

A role's class arrives pickled, so that torch is imported only after the process has been set up.
"""

import asyncio
import contextlib
import gc
import os
import pickle
import signal
import sys
import time
from typing import Any, NamedTuple

import ray

from stampede.actors.rpc import Deferred
from stampede.importing import collecting_rarely
from stampede.log_relay import attach_logs, hold_logs
from stampede.signals import STOP_SIGNALS
from stampede.working_folder import pin_starting_folder

_LONGEST_DEFERRAL = 0.25  # seconds; then a caller hears "not yet" and can report, or be stopped


class Inheritance(NamedTuple):
    """What a role's process takes from the driver, since the user's script may have set it."""

    variables: dict[str, str]
    defaults: dict[str, str]  # environment variables that give way to a node's own
    paths: list[str]

    def apply(self) -> None:
        sys.path[:] = dict.fromkeys(self.paths + sys.path)
        os.environ.update(self.defaults | dict(os.environ) | self.variables)


class _Host:
    def locate(self) -> dict[str, Any]:
        return {"node": ray.util.get_node_ip_address(), "pid": os.getpid()}


class WorkerHost(_Host):
    def __init__(self, role: bytes, inherited: Inheritance, visible_gpus: str | None) -> None:
        hold_logs()
        pin_starting_folder()
        inherited.apply()
        if visible_gpus is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = visible_gpus
        self._role = _imported(role)()
        # A simulator's processes would inherit the signals that an embedded cluster blocks, but not an idle handler.
        for number in (STOP_SIGNALS - {signal.SIGINT}) & signal.pthread_sigmask(signal.SIG_BLOCK, ()):
            signal.signal(number, lambda *_: None)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])

    def visible_gpus(self) -> str | None:
        return os.environ.get("CUDA_VISIBLE_DEVICES")

    def call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        with collecting_rarely() if method.startswith("start") else contextlib.nullcontext():
            return attach_logs(getattr(self._role, method)(*args, **kwargs))


class ServerHost(_Host):
    """Calls interleave on one event loop, where a deferred answer waits without holding up the others."""

    def __init__(self, role: bytes) -> None:
        hold_logs()
        pin_starting_folder()
        self._waiting: dict[asyncio.Future[Any], Deferred[Any]] = {}
        self._attempt_is_due = False
        self._server = _imported(role)(self._notify, busy_seconds=time.thread_time)

    async def call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        answer = getattr(self._server, method)(*args, **kwargs)
        return attach_logs(await self._settled(answer) if isinstance(answer, Deferred) else answer)

    async def _settled(self, answer: Deferred[Any]) -> Any:
        if (result := answer.attempt()) is not None:
            return result
        settled = asyncio.get_running_loop().create_future()
        self._waiting[settled] = answer
        await asyncio.wait([settled], timeout=_LONGEST_DEFERRAL)
        del self._waiting[settled]
        return settled.result() if settled.done() else answer.attempt() or answer.otherwise()

    def _notify(self) -> None:
        """All changes in one pass of the event loop lead to a single attempt at each answer that waits."""
        if not self._attempt_is_due:
            self._attempt_is_due = True
            asyncio.get_running_loop().call_soon(self._attempt_all)

    def _attempt_all(self) -> None:
        self._attempt_is_due = False
        for settled, answer in self._waiting.items():
            try:
                if not settled.done() and (result := answer.attempt()) is not None:
                    settled.set_result(result)
            except Exception as error:
                settled.set_exception(error)


def _imported(role: bytes) -> Any:
    """The objects that imports make live for good, so the garbage collector never needs to look at them."""
    with collecting_rarely():
        kind = pickle.loads(role)
        gc.freeze()
    return kind

"""Lets a Ray worker use a folder that only the driver can reach. Ray cannot call a driver, so an actor relays."""

import asyncio
import contextlib
import itertools
import posixpath
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import ray

from stampede.service.files.storage import Storage, StorageError

_THREADS = 8  # in the driver, so that one run's large file holds up no other run


@dataclass(frozen=True)
class RelayedFiles:
    """The `Server` for the subfolder `inside` of the folder that the driver serves."""

    relay: Any
    inside: str = ""

    def __call__(self, method: str, name: str, *args: Any, **kwargs: Any) -> Any:
        try:
            result, error = ray.get(self.relay.ask.remote((method, (posixpath.join(self.inside, name), *args), kwargs)))
        except ray.exceptions.RayError as lost:
            raise StorageError(f"Cannot reach the sweep's driver: {lost}") from None
        if error:
            raise error
        return result


@contextlib.contextmanager
def serving(folder: Storage, place: Any) -> Iterator[RelayedFiles]:
    """The driver does the operations on `folder` that workers ask for. `place` is the relay's scheduling strategy."""
    remote = cast(Any, ray.remote)(num_cpus=0, max_concurrency=10_000, enable_task_events=False)(_Relay)
    relay, closed = remote.options(scheduling_strategy=place).remote(), threading.Event()

    def serve() -> None:
        answer: tuple[int, Any] | None = None
        with contextlib.suppress(ray.exceptions.RayError):
            while not closed.is_set():  # a call after Ray's end would start it again
                number, (method, args, kwargs) = ray.get(relay.exchange.remote(answer))
                try:
                    answer = number, (getattr(folder, method)(*args, **kwargs), None)
                except Exception as error:
                    answer = number, (None, error)

    threads = [threading.Thread(target=serve, name="files", daemon=True) for _ in range(_THREADS)]
    for thread in threads:
        thread.start()
    try:
        yield RelayedFiles(relay)
    finally:
        closed.set()
        ray.kill(relay)
        for thread in threads:
            thread.join(1)


class _Relay:
    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._requests: asyncio.Queue[tuple[int, Any]] = asyncio.Queue()
        self._replies: dict[int, asyncio.Future[Any]] = {}

    async def ask(self, request: Any) -> Any:
        number = next(self._numbers)
        reply = self._replies[number] = asyncio.get_running_loop().create_future()
        self._requests.put_nowait((number, request))
        return await reply

    async def exchange(self, answer: tuple[int, Any] | None) -> tuple[int, Any]:
        """Takes the answer to one request, and gives the next."""
        if answer:
            number, reply = answer
            self._replies.pop(number).set_result(reply)
        return await self._requests.get()

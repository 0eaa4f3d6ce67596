"""An object that lives in a fork of this process. The fork needs no imports, and nothing that it does outlasts it."""

import functools
import os
import socket
from collections.abc import Callable
from typing import Any, Self

import psutil

from stampede.forks import Channel, kill_fork, serve_and_exit


class Forked:
    """The fork calls `make`, and ends with this process. It must not use this process's Ray or CUDA."""

    def __init__(self, make: Callable[[], Any]) -> None:
        ours, theirs = map(Channel, socket.socketpair())
        if not (pid := os.fork()):
            serve_and_exit(functools.partial(_serve, make), theirs, inherited=ours)
        os.setpgid(pid, pid)  # by which `kill_fork` finds it, with the processes that it has started
        theirs.close()
        self._channel, self._process = ours, psutil.Process(pid)

    def __getattr__(self, method: str) -> Callable[[], Any]:
        """The object's method, which takes no arguments. It raises `EOFError` or `ConnectionError` if the fork dies."""

        def call() -> Any:
            self._channel.send(method)
            return self._channel.receive()

        return call

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        kill_fork(self._process)
        self._process.wait()
        self._channel.close()


def _serve(make: Callable[[], Any], channel: Channel) -> None:
    served = make()
    while True:
        channel.send(getattr(served, channel.receive())())

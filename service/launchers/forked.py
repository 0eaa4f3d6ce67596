"""An object that lives in a fork of this process. The fork needs no imports, and nothing that it does outlasts it."""

import os
import socket
import traceback
from collections.abc import Callable
from typing import Any, Self

import psutil

from stampede.envs.single.fork_server import Channel, kill_fork


class Forked:
    """The fork calls `make`, and ends with this process. It must not use this process's Ray or CUDA."""

    def __init__(self, make: Callable[[], Any]) -> None:
        ours, theirs = map(Channel, socket.socketpair())
        if not (pid := os.fork()):
            ours.close()
            _serve(make, theirs)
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
    try:
        # A process of the simulator's own would otherwise keep the channel open, and so hide a crash.
        os.register_at_fork(after_in_child=channel.socket.close)
        served = make()
        while True:
            channel.send(getattr(served, channel.receive())())
    except (EOFError, ConnectionError):
        kill_fork(psutil.Process())
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)

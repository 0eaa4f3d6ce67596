"""Light processes that are forked from one which has imported the user's code, and share its memory.

The server is a fresh interpreter, so no fork inherits Ray, CUDA or threads. Unlike multiprocessing's fork server, it
does not import the user's script again. It imports no torch, unless the user's code does.
"""

import gc
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from multiprocessing import Pipe, reduction
from multiprocessing.connection import Connection
from typing import Any

import psutil
from gymnasium.vector.utils import CloudpickleWrapper

Serve = Callable[[Connection], None]


class ForkServer:
    """Each fork runs `serve` with a connection to this process. They end when this process does, however it ends."""

    def __init__(self, serve: Serve) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._connection.send(CloudpickleWrapper(serve))  # type: ignore[arg-type]

    def fork(self) -> tuple[Connection, psutil.Process]:
        """Raises `EOFError` or `OSError` if the server has died."""
        ours, theirs = Pipe()
        with theirs:
            reduction.send_handle(self._connection, theirs.fileno(), self._process.pid)
        return ours, psutil.Process(self._connection.recv())

    def close(self) -> None:
        self._connection.close()
        self._process.wait()


def _fork_on_request(owner: Connection) -> None:
    serve: Any = owner.recv().fn
    gc.freeze()  # a search for garbage would write to the objects so far, and so copy their memory into each fork
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # forks that end leave no zombies
    while True:
        with Connection(reduction.recv_handle(owner)) as connection:
            if pid := os.fork():
                owner.send(pid)
                continue
            try:
                owner.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                serve(connection)
            except (EOFError, ConnectionError):
                pass
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)


if __name__ == "__main__":
    try:
        _fork_on_request(Connection(int(sys.argv[1])))
    except (EOFError, ConnectionError):
        os.killpg(0, signal.SIGKILL)  # also the forks that hang, and the processes that they have started

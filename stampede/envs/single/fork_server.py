"""Light processes that are forked from one which has imported some libraries, and share its memory.

The server is a fresh interpreter, so no fork inherits Ray, CUDA or threads. Unlike multiprocessing's fork server, it
does not import the user's script again.
"""

import contextlib
import gc
import importlib
import os
import pickle
import resource
import signal
import socket
import subprocess
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import psutil

from stampede.signals import STOP_SIGNALS

_FILES = 4096


class Channel:
    """One end of a socket pair that carries objects. Unlike multiprocessing's, it needs one system call for each."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)  # whatever default timeout a simulator has set
        self.socket = end
        self._reader = os.fdopen(end.fileno(), "rb", closefd=False)  # `makefile` would run Python for each read

    def send(self, message: Any) -> None:
        self.socket.sendall(pickle.dumps(message))

    def receive(self) -> Any:
        """Raises `EOFError` if the other end has gone."""
        try:
            return pickle.load(self._reader)
        except (pickle.UnpicklingError, ConnectionError):
            raise EOFError from None

    def close(self) -> None:
        self._reader.close()
        self.socket.close()


Serve = Callable[[Channel], None]


class ForkServer:
    """Each fork runs `serve` with a channel to this process. They end when this process does, however it ends.

    Making it and `fork` raise `EOFError` or `ConnectionError` if the server has died.
    """

    def __init__(self, serve: Serve, libraries: Sequence[str]) -> None:
        allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError):  # each fork takes a file descriptor, and macOS allows 256 unless asked
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(allowed, _FILES), most))
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._channel = Channel(ours)
        self._channel.send((serve, libraries))
        self._channel.receive()

    def fork(self) -> tuple[Channel, psutil.Process]:
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._channel.socket, [b"f"], [theirs.fileno()])
        return Channel(ours), psutil.Process(self._channel.receive())

    def close(self) -> None:
        self._channel.close()
        self._process.wait()


def _fork_on_request(owner: Channel) -> None:
    # A scheduler signals every process of a run, and the owner needs its forks until it has stopped.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    serve, libraries = owner.receive()
    for name in libraries:
        with contextlib.suppress(ImportError):  # a module may have a name under which it cannot be imported
            importlib.import_module(name)
    gc.freeze()  # a search for garbage would write to the objects so far, and so copy their memory into each fork
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # forks that end leave no zombies
    owner.send("ready")
    while descriptors := socket.recv_fds(owner.socket, 1, 1)[1]:
        with contextlib.closing(Channel(socket.socket(fileno=descriptors[0]))) as channel:
            channel.socket.set_inheritable(False)  # or a simulator's own process would keep it open after a crash
            if pid := os.fork():
                owner.send(pid)
                continue
            try:
                owner.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                serve(channel)
            except (EOFError, ConnectionError):
                pass
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        _fork_on_request(Channel(socket.socket(fileno=int(sys.argv[1]))))
    os.killpg(0, signal.SIGKILL)  # also the forks that hang, and the processes that they have started

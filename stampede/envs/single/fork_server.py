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
from typing import Any, NoReturn

import psutil

from stampede.signals import STOP_SIGNALS
from stampede.working_folder import starting_folder

_FILES = 4096
_SECONDS_TO_END = 3  # for forks whose owner has died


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
                cwd=starting_folder(),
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


def kill_fork(fork: psutil.Process) -> None:
    """Also kills the processes that it has started. If it has crashed, they are found by its process group."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in fork.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.kill()
    if fork.is_running() or not psutil.pid_exists(fork.pid):  # or else its id is another process's by now
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(fork.pid, signal.SIGKILL)


def serve_and_exit(serve: Serve, channel: Channel, inherited: Channel) -> NoReturn:
    """All that a fork does. It first closes its copy of the `inherited` channel, which is its parent's."""
    try:
        inherited.close()
        # A process of the simulator's own would otherwise keep the channel open, and so hide a crash.
        channel.socket.set_inheritable(False)
        os.register_at_fork(after_in_child=channel.socket.close)
        serve(channel)
    except (EOFError, ConnectionError):
        kill_fork(psutil.Process())
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _fork_on_request(owner: Channel) -> None:
    # A scheduler signals every process of a run, and the owner needs its forks until it has stopped.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    if server := os.fork():  # Ray kills the children of a worker that it ends, but the server must end the forks
        owner.close()
        os.waitpid(server, 0)
        os._exit(0)
    serve, libraries = owner.receive()
    for name in libraries:
        with contextlib.suppress(ImportError):  # a module may have a name under which it cannot be imported
            importlib.import_module(name)
    gc.freeze()  # a search for garbage would write to the objects so far, and so copy their memory into each fork
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # forks that end leave no zombies
    owner.send("ready")
    while descriptors := socket.recv_fds(owner.socket, 1, 1)[1]:
        with contextlib.closing(Channel(socket.socket(fileno=descriptors[0]))) as channel:
            if pid := os.fork():
                os.setpgid(pid, pid)
                owner.send(pid)
                continue
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            serve_and_exit(serve, channel, inherited=owner)


if __name__ == "__main__":
    try:
        _fork_on_request(Channel(socket.socket(fileno=int(sys.argv[1]))))
    except (EOFError, ConnectionError):
        pass
    finally:
        for hanging in psutil.wait_procs(psutil.Process().children(), _SECONDS_TO_END)[1]:
            kill_fork(hanging)
    os.killpg(0, signal.SIGKILL)  # any process that a library has started

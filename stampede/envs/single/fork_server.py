"""Light processes that are forked from one which has imported some libraries, and share its memory.

The server is a fresh interpreter, so no fork inherits Ray, CUDA or threads. Unlike multiprocessing's fork server, it
does not import the user's script again.
"""

import contextlib
import gc
import importlib
import os
import resource
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence

import psutil

from stampede.forks import Channel, Serve, kill_fork, serve_and_exit
from stampede.importing import command_running
from stampede.machine import usable_cpus
from stampede.signals import STOP_SIGNALS
from stampede.working_folder import starting_folder

_FILES = 4096
_SECONDS_TO_END = 3  # for forks whose owner has died


class ForkServer:
    """Each fork runs `serve` with a channel to this process. They end when this process does, however it ends.

    Making it and `fork` raise `EOFError` or `ConnectionError` if the server has died.
    """

    def __init__(self, serve: Serve, libraries: Sequence[str], forks: int) -> None:
        """So many `forks` share the CPUs, so each one's libraries take only its share of threads."""
        threads = {"OMP_NUM_THREADS": str(max(1, usable_cpus() // forks))}
        allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError):  # each fork takes a file descriptor, and macOS allows 256 unless asked
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(allowed, _FILES), most))
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [*command_running(__name__), str(theirs.fileno())],
                env=threads | os.environ,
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

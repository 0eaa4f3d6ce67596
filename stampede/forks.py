"""Talking to a forked process, and ending it."""

import contextlib
import os
import pickle
import signal
import socket
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

import psutil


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

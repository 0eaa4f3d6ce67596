"""Starting a private Ray cluster in the background. This module imports neither Ray nor torch, so that it is quick."""

import contextlib
import os
import secrets
import signal
import subprocess
import sys
from collections.abc import Iterator
from subprocess import DEVNULL, PIPE

from stampede.errors import RunFailure
from stampede.machine import usable_cpus
from stampede.service.launchers import head
from stampede.service.training.placement import Resources
from stampede.signals import STOP_SIGNALS
from stampede.working_folder import starting_folder

_LONGEST_TEMP_PATH = 35  # bytes. Ray adds up to 68 for its sockets, whose paths may have 103.
_VARIABLES = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes the node's address 127.0.0.1
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_enable_metrics_collection": "0",
    # The raylet is often up before its object store, and would then sleep for a whole second.
    "RAY_raylet_client_connect_timeout_milliseconds": "20",
    "RAY_raylet_client_num_connect_attempts": "500",
    "RAY_enable_gpu_metrics_collection": "0",
    "RAY_enable_worker_prestart": "1",  # as soon as the raylet is up, and not only once a driver has found it
}
_FEWEST_ROLES = 4  # Ray starts no more processes in advance than it has CPUs, though it lets roles share those
_FEWEST_AT_ONCE = 6  # processes that Ray may start at a time; so many are started before any role is asked for


class EmbeddedCluster:
    """Runs `head.py` in a session of its own. It listens only on loopback, and connects to nothing.

    Ray must stay up for the last checkpoint, so all its processes block the signals that ask a run to stop.
    """

    def __init__(self, resources: Resources | None = None) -> None:
        """By default it has this machine's CPUs and no GPUs, which the launcher hands to the roles without Ray."""
        cpus, gpus = (int(resources.cpus), resources.gpus) if resources else (max(_FEWEST_ROLES, usable_cpus()), 0)
        token = os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32)
        self.authentication = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
        self._inherited = dict(os.environ)
        environment = os.environ | _VARIABLES | self.authentication
        if not resources:  # the first roles' processes then import torch while the driver inspects the environment
            environment.setdefault("OMP_NUM_THREADS", "1")  # as Ray would set it for a role, but too late
            environment["RAY_preload_python_modules"] = "torch,gymnasium"
            environment["RAY_worker_maximum_startup_concurrency"] = str(max(_FEWEST_AT_ONCE, cpus // 4))
        if len(os.fsencode(os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR", ""))) > _LONGEST_TEMP_PATH:
            environment["RAY_TMPDIR"] = "/tmp"
        command = [sys.executable, "-P", head.__file__, str(cpus), str(gpus)]
        unblocked = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # a child inherits the mask
        try:
            self._head = subprocess.Popen(
                command,
                stdin=PIPE,
                stdout=PIPE,
                stderr=DEVNULL,
                env=environment,
                cwd=starting_folder(),
                text=True,
                start_new_session=True,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, unblocked)

    def wait_for_address(self) -> str:
        assert self._head.stdout
        answer = self._head.stdout.readline().strip()
        if not answer.startswith(head.STARTED):
            raise failure_to_start(answer or "its process has died")
        return answer.removeprefix(head.STARTED)

    def newer_variables(self) -> dict[str, str]:
        """The environment variables that this process has set since the start, as a user's module may on import."""
        return {name: value for name, value in os.environ.items() if self._inherited.get(name) != value}

    def close(self) -> None:
        """Kills all its processes."""
        if self._head.returncode is None:
            with self._head:
                head.kill_session(self._head.pid)


_started_early: list[EmbeddedCluster] = []


@contextlib.contextmanager
def starting_early() -> Iterator[None]:
    """For a command that will probably embed a cluster. Ray then starts while the command still imports torch."""
    if not address_to_join():
        _started_early.append(EmbeddedCluster())
    try:
        yield
    finally:
        cancel_early_start()


def start() -> EmbeddedCluster:
    return _started_early.pop() if _started_early else EmbeddedCluster()


def cancel_early_start() -> None:
    while _started_early:
        _started_early.pop().close()


def failure_to_start(cause: str) -> RunFailure:
    return RunFailure(f"Ray could not start: {cause}\nTry again, or set run.backend=local.")


def address_to_join() -> str | None:
    """The cluster that the user has named. Without one, a run embeds its own."""
    found = os.environ.get("RAY_ADDRESS")
    return None if found in ("", "local") else found

"""The script that runs an embedded Ray cluster: `head.py CPUS GPUS`.

It prints one line, which is the cluster's address or the reason why Ray could not start. When its standard input
closes, the driver has gone, and the script kills all processes of the cluster.
"""

import contextlib
import logging
import os
import sys
import time

import psutil

STARTED = "Started at "
_SECONDS_TO_END = 5


def kill_session(leader: int) -> None:
    """Kills the processes of the session that `leader` began, and their descendants, but not the calling process."""
    deadline, doomed = time.monotonic() + _SECONDS_TO_END, set[psutil.Process]()
    while time.monotonic() < deadline:
        doomed = {process for process in doomed | _members(leader) if _is_alive(process) and process.pid != os.getpid()}
        if not doomed:
            return
        for process in doomed:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.01)


def _members(leader: int) -> set[psutil.Process]:
    members: set[psutil.Process] = set()
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getsid(pid) == leader and (process := psutil.Process(pid)) not in members:
                members.update([process, *process.children(recursive=True)])
    return members


def _is_alive(process: psutil.Process) -> bool:
    """A zombie counts as dead, because in a container it may never be reaped."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _start_ray(cpus: int, gpus: int) -> str:
    from unittest import mock

    import ray  # only here, since the driver imports this module while it is in a hurry

    # Even with the dashboard and usage statistics off, Ray starts an API server whose only remaining work is to ask
    # cloud metadata addresses where it runs. No option prevents that.
    with mock.patch("ray._private.node.Node.start_api_server"):
        ray.init("local", num_cpus=cpus, num_gpus=gpus, include_dashboard=False, logging_level=logging.ERROR)
    return ray.get_runtime_context().gcs_address


if __name__ == "__main__":
    answer, sys.stdout = sys.stdout, sys.stderr  # whatever Ray prints is not the answer
    try:
        print(STARTED + _start_ray(*map(int, sys.argv[1:])), file=answer, flush=True)
        sys.stdin.read()
    except Exception as error:  # Ray raises plain exceptions too
        print(*str(error).splitlines(), file=answer, flush=True)
    finally:
        kill_session(os.getpid())

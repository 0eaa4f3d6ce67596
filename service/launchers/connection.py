"""Connecting this process to a Ray cluster: the one in RAY_ADDRESS, or an embedded one."""

import contextlib
import logging
import os
import re
import signal
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import ray

from stampede.errors import BadInput
from stampede.service.launchers import ray_internals
from stampede.service.launchers.embedded import EmbeddedCluster, failure_to_start
from stampede.service.launchers.own_files import local_modules
from stampede.working_folder import starting_folder

_SECONDS_TO_CONNECT = 10
_PLAIN = {"RAY_COLOR_PREFIX": "0"}  # Ray colours the lines that it passes on, even in a log


@contextlib.contextmanager
def to_embedded(cluster: EmbeddedCluster) -> Iterator[None]:
    """Waits until the cluster is up, and ends it afterwards."""
    with contextlib.closing(cluster), contextlib.ExitStack() as stack:
        address = cluster.wait_for_address()
        stack.callback(ray_internals.reload_authentication)
        stack.enter_context(variables(_PLAIN | cluster.authentication))
        stack.enter_context(ray_internals.off_the_network())
        ray_internals.reload_authentication()
        stack.callback(ray.shutdown)
        # Ray puts the working folder on its workers' path.
        # In the main thread, Ray would exit on a SIGTERM that comes while it connects.
        with _keeping_sigterm(), contextlib.chdir(starting_folder()), ThreadPoolExecutor() as thread:
            if error := thread.submit(ray.init, address, logging_level=logging.ERROR).exception():
                raise failure_to_start(str(error))
        yield


@contextlib.contextmanager
def to_address(where: str) -> Iterator[None]:
    """Joins the cluster at `where`, and sends it the user's modules from the current folder."""
    is_job = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ  # whose working folder is on every node already
    modules = [] if is_job else list(map(str, local_modules()))
    try:
        if gcs := re.fullmatch(r"\[?([^/]+?)\]?:(\d+)", where):  # if nobody is there, Ray tries for many minutes
            socket.create_connection((gcs[1], int(gcs[2])), _SECONDS_TO_CONNECT).close()
        with _keeping_sigterm(), contextlib.chdir(starting_folder()):
            ray.init(where, runtime_env={"py_modules": modules} if modules else None, logging_level=logging.ERROR)
    except (OSError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise BadInput(f"Cannot join the Ray cluster at RAY_ADDRESS={where}: {error}") from None
    try:
        with variables(_PLAIN):
            yield
    finally:
        ray.shutdown()


@contextlib.contextmanager
def variables(values: dict[str, str]) -> Iterator[None]:
    """Sets environment variables for the time of the block."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextlib.contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """Puts this process's handler back, since `ray.init` installs one that takes SIGTERM for a crash."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)

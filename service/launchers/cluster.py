"""Joining the Ray cluster in RAY_ADDRESS, or embedding a private one."""

import contextlib
import logging
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from subprocess import DEVNULL, PIPE

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from stampede.errors import BadInput, RunFailure
from stampede.machine import usable_cpus, usable_gpus, usable_memory
from stampede.service.launchers import head, ray_internals
from stampede.service.training.placement import Resources, room_in
from stampede.service.training.signals import STOP_SIGNALS

_SECONDS_TO_CONNECT = 10
_LONGEST_TEMP_PATH = 35  # bytes. Ray adds up to 68 for its sockets, whose paths may have 103.
_PLAIN = {"RAY_COLOR_PREFIX": "0"}  # Ray colours the lines that it passes on, even in a log
_EMBEDDED = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes the node's address 127.0.0.1
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_enable_metrics_collection": "0",
    # The raylet is often up before its object store, and would then sleep for a whole second.
    "RAY_raylet_client_connect_timeout_milliseconds": "20",
    "RAY_raylet_client_num_connect_attempts": "500",
}


def address() -> str | None:
    found = os.environ.get("RAY_ADDRESS")
    return None if found in ("", "local") else found


def machine() -> Resources:
    """What an embedded cluster will have."""
    return Resources(usable_cpus(), usable_gpus(), usable_memory())


@contextlib.contextmanager
def embedded(resources: Resources) -> Iterator[None]:
    """Connects to a new cluster that listens only on loopback, connects to nothing, and leaves no process behind."""
    with EmbeddedCluster(resources) as started, started.connection():
        yield


class EmbeddedCluster(contextlib.AbstractContextManager["EmbeddedCluster"]):
    """Starts `head.py` in the background, in a session of its own.

    Ray must stay up for the last checkpoint, so all its processes block the signals that ask a run to stop.
    """

    def __init__(self, resources: Resources) -> None:
        self._token = {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),
        }
        environment = os.environ | _EMBEDDED | self._token
        if len(os.fsencode(os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR", ""))) > _LONGEST_TEMP_PATH:
            environment["RAY_TMPDIR"] = "/tmp"
        command = [sys.executable, "-P", head.__file__, str(int(resources.cpus)), str(resources.gpus)]
        unblocked = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # a child inherits the mask
        try:
            self._head = subprocess.Popen(
                command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, env=environment, text=True, start_new_session=True
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, unblocked)

    def __exit__(self, *_: object) -> None:
        with self._head:
            head.kill_session(self._head.pid)

    @contextlib.contextmanager
    def connection(self) -> Iterator[None]:
        """Waits until the cluster is up, and connects this process to it."""
        assert self._head.stdout
        answer = self._head.stdout.readline().strip()
        if not answer.startswith(head.STARTED):
            raise RunFailure(f"Ray could not start: {answer or 'it has died'}\nTry again, or set run.backend=local.")
        with contextlib.ExitStack() as stack:
            stack.callback(ray_internals.reload_authentication)
            stack.enter_context(variables(_PLAIN | self._token))
            stack.enter_context(ray_internals.off_the_network())
            ray_internals.reload_authentication()
            stack.callback(ray.shutdown)
            # In the main thread, Ray would exit on a SIGTERM that comes while it connects.
            with _keeping_sigterm(), ThreadPoolExecutor() as thread:
                thread.submit(ray.init, answer.removeprefix(head.STARTED), logging_level=logging.ERROR).result()
            yield


@contextlib.contextmanager
def joined(where: str) -> Iterator[None]:
    """Connects, and sends along the user's modules from the current folder."""
    modules = _local_modules()
    try:
        if gcs := re.fullmatch(r"\[?([^/]+?)\]?:(\d+)", where):  # if nobody is there, Ray tries for many minutes
            socket.create_connection((gcs[1], int(gcs[2])), _SECONDS_TO_CONNECT).close()
        with _keeping_sigterm():
            ray.init(where, runtime_env={"py_modules": modules} if modules else None, logging_level=logging.ERROR)
    except (OSError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise BadInput(f"Cannot join the Ray cluster at RAY_ADDRESS={where}: {error}") from None
    try:
        with variables(_PLAIN):
            yield
    finally:
        ray.shutdown()


def nodes_with_unusable_gpus() -> set[str]:
    """Ray counts GPUs that torch cannot use. Each node is asked, unless this process can vouch for it."""
    counts = {node: count for node, count in _by_node("GPU").items() if count}
    own = ray.get_runtime_context().get_node_id()
    if own in counts and usable_gpus() >= counts[own]:
        del counts[own]
    # The process must end with the task, since Ray could no longer choose the GPU of a role that it reused it for.
    ask = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(usable_gpus)
    answers = {node: ask.options(scheduling_strategy=_on(node)).remote() for node in counts}
    for node, answer in answers.items():
        with contextlib.suppress(ray.exceptions.RayError):  # a node that cannot answer could not run a role either
            if ray.get(answer) >= counts[node]:
                del counts[node]
    return set(counts)


def free(without_gpus: Collection[str] = ()) -> Resources:
    """The GPUs of the nodes in `without_gpus` do not count."""
    nodes = ray_internals.free_by_node()
    cpus = sum(amounts.get("CPU", 0) for amounts in nodes.values())
    gpus = sum(int(amounts.get("GPU", 0)) for node, amounts in nodes.items() if node not in without_gpus)
    return Resources(cpus, gpus, max(_memory_by_node().values()))


def reserved_for_caller() -> Resources | None:
    """If this process is itself a Ray task or actor, such as a trial of Ray Tune: what it was given on its node."""
    context = ray.get_runtime_context()
    if context.worker.mode != ray.WORKER_MODE:
        return None
    cpus = max(1, context.get_assigned_resources().get("CPU", 0))
    gpus = min(1, usable_gpus()) if ray.get_gpu_ids() else 0
    return Resources(cpus, gpus, _memory_by_node()[context.get_node_id()])


def own_node() -> NodeAffinitySchedulingStrategy:
    return _on(ray.get_runtime_context().get_node_id())


def node_with_room(memory: int) -> NodeAffinitySchedulingStrategy:
    """The driver's node, whose loss ends the run anyway, if it has room for `memory`. Or else the largest."""
    own = ray.get_runtime_context().get_node_id()
    return _on(own) if room_in(_memory_by_node()[own]) >= memory else node_with_most("memory")


def node_with_most(resource: str) -> NodeAffinitySchedulingStrategy:
    amounts = _by_node(resource)
    return _on(max(amounts, key=amounts.__getitem__))


def avoiding(nodes: Collection[str]) -> dict[str, str]:
    """A label selector for all other nodes, and for those that join later."""
    return {"ray.io/node-id": f"!in({','.join(nodes)})"} if nodes else {}


def sizes() -> list[Resources]:
    """All that each node has."""
    nodes = (node["Resources"] for node in ray.nodes() if node["Alive"])
    return [Resources(node.get("CPU", 0), int(node.get("GPU", 0)), node.get("memory", 0)) for node in nodes]


def cpus_per_gpu() -> float:
    """On the node that has the fewest, without the CPU that a learner which needs no GPU may take there."""
    cpus = _by_node("CPU")
    return min((max(0, cpus[node] - 1) / gpus for node, gpus in _by_node("GPU").items() if gpus), default=0)


def object_store_bytes() -> float:
    """In use, in the whole cluster."""
    key = "object_store_memory"
    return max(0, ray.cluster_resources().get(key, 0) - ray.available_resources().get(key, 0))


@contextlib.contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """Puts this process's handler back, since `ray.init` installs one that takes SIGTERM for a crash."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def _by_node(resource: str) -> dict[str, float]:
    amounts = {node["NodeID"]: node["Resources"].get(resource, 0) for node in ray.nodes() if node["Alive"]}
    if ray.get_runtime_context().get_node_id() not in amounts:
        raise RunFailure("Ray's raylet on this machine has died, perhaps for lack of memory. Resume the run.")
    return amounts


def _memory_by_node() -> dict[str, float]:
    """Ray sees a container's limit, but not that of a Slurm job or a systemd unit."""
    own, amounts = ray.get_runtime_context().get_node_id(), _by_node("memory")
    return amounts | {own: min(amounts[own], usable_memory())}


def _on(node: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node, soft=False)  # a soft wish is ignored if the actor reserves nothing


@contextlib.contextmanager
def variables(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)


def _local_modules() -> list[str]:
    """The files and packages of the current folder that this process has imported."""
    if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ:
        return []  # a job's working folder is on every node already
    names = {name.partition(".")[0] for name in sys.modules} - {"stampede"}
    paths = (Path.cwd() / candidate for name in sorted(names) for candidate in (name, f"{name}.py"))
    return [str(path) for path in paths if path.exists() and _is_imported_from(path)]


def _is_imported_from(path: Path) -> bool:
    module = sys.modules.get(path.stem)
    places = [getattr(module, "__file__", None), *getattr(module, "__path__", ())]
    return any(place and Path(place).resolve() == path.resolve() for place in places)

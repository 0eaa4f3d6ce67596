"""All that Stampede needs of Ray's private parts. pyproject.toml pins Ray's version for this module's sake."""

import contextlib
import pkgutil
import signal
from collections.abc import Callable, Iterator
from typing import Any

import ray

from stampede.errors import RunFailure

STOP_SIGNALS = {signal.SIGTERM, signal.SIGHUP}

# Each maps Ray's own object to what stands in for it while an embedded cluster runs.
PATCHES: dict[str, Callable[[Any], Any]] = {
    # Ray has read its variables for these two when it was imported.
    "ray._private.ray_constants:ENABLE_RAY_CLUSTER": lambda _: False,
    "ray._private.ray_constants:RAY_ENABLE_UV_RUN_RUNTIME_ENV": lambda _: False,
    # Even with the dashboard and usage statistics off, Ray starts an API server whose only remaining
    # work is to ask cloud metadata addresses where it runs. No option prevents that.
    "ray._private.node:Node.start_api_server": lambda _: lambda *_, **__: None,
    # Seconds of every start would go to an autoscaler, and to a dashboard agent that has nothing to serve.
    "ray._private.node:Node.start_monitor": lambda _: lambda *_, **__: None,
    "ray._private.utils:get_dashboard_dependency_error": lambda _: ImportError,
    "ray._private.services:start_ray_process": lambda start: _without_dashboard_agent(start),
    # Ray must stay up for the last checkpoint, so signals are the driver's alone to act on.
    "ray._private.services:ConsolePopen": lambda popen: _ignoring_stop_signals(popen),
    "ray._private.utils:set_sigterm_handler": lambda _: lambda _: None,
}
CALLED = {
    "cpus": "ray._private.utils:get_num_cpus",
    "free": "ray._private.state:available_resources_per_node",
    "token": "ray._raylet:AuthenticationTokenLoader",
    "worker": "ray._private.worker:global_worker",
}


@contextlib.contextmanager
def patched() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for path, replace in PATCHES.items():
            original, (owner, name) = find(path), _owner_and_name(path)
            setattr(owner, name, replace(original))
            undo.callback(setattr, owner, name, original)
        yield


def cpus() -> int:
    """Within a container's limits."""
    return find(CALLED["cpus"])(override_docker_cpu_warning=True)


def free_by_node() -> dict[str, dict[str, float]]:
    return find(CALLED["free"])()


def is_worker() -> bool:
    """Whether this process runs a task or an actor."""
    return bool(find(CALLED["worker"]).mode == ray.WORKER_MODE)


def forget_token() -> None:
    """Ray keeps the token of this process's last cluster."""
    find(CALLED["token"]).instance().reset_cache()


def find(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        raise RunFailure(
            f"Ray {ray.__version__} has no {path}, which Stampede relies on. Install the Ray that Stampede asks for."
        ) from None


def _without_dashboard_agent(start: Callable[..., Any]) -> Callable[..., Any]:
    """The raylet insists on an agent, and waits for its ports. `cat` stands in, and ends when the raylet does."""
    ports = ("--metrics-agent-port", "--metrics_export_port", "--dashboard_agent_listen_port")
    flags = ["--dashboard_agent_command=cat", *(f"{port}=-1" for port in ports)]
    return lambda command, kind, **options: start(command + flags * (kind == "raylet"), kind, **options)


def _ignoring_stop_signals(popen: Any) -> type:
    """For processes that outlive a signal to the driver's group, as from `timeout`, or to every process, as from Slurm.

    Ray's workers inherit the blocked signals.
    """

    class Process(popen):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
            try:
                super().__init__(*args, **kwargs, start_new_session=True)
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, before)

        def terminate(self) -> None:
            self.kill()

    return Process


def _owner_and_name(path: str) -> tuple[Any, str]:
    module, _, inner = path.partition(":")
    owner, _, name = inner.rpartition(".")
    return find(f"{module}:{owner}"), name

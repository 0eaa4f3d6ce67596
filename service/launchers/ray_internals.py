"""What the driver needs of Ray's private parts. `head.py` has one more. pyproject.toml names the tested versions."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import ray._private.state
import ray._raylet
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


@contextlib.contextmanager
def off_the_network() -> Iterator[None]:
    """Stops Ray from asking for the route to a public address, and from having `uv` install packages for its workers.

    Ray has environment variables for both, but reads them when it is imported, which the user may have done already.
    """
    switches = {"ENABLE_RAY_CLUSTER": False, "RAY_ENABLE_UV_RUN_RUNTIME_ENV": False}
    with mock.patch.multiple("ray._private.ray_constants", **switches):  # type: ignore[call-overload]
        yield


def reload_authentication() -> None:
    """Has Ray read RAY_AUTH_MODE and RAY_AUTH_TOKEN again. It keeps those of this process's first cluster otherwise."""
    raylet: Any = ray._raylet
    raylet.Config.initialize("")
    raylet.AuthenticationTokenLoader.instance().reset_cache()


def free_by_node() -> dict[str, dict[str, float]]:
    """The resources that nobody has reserved, by the node's id."""
    return ray._private.state.available_resources_per_node()


def draining_nodes() -> set[str]:
    return set(ray._private.state.state.get_draining_nodes())


def has_autoscaler() -> bool:
    """An autoscaler knows its nodes by the ids of their cloud instances, which other nodes do not have."""
    from ray.autoscaler.v2.sdk import get_cluster_resource_state

    state = get_cluster_resource_state(ray.get_runtime_context().worker.gcs_client)
    return any(node.instance_id for node in state.node_states)


def on_node_or_fail(node: str) -> NodeAffinitySchedulingStrategy:
    """An actor that does not fit on the node at once fails with `ActorUnschedulableError`, and does not wait."""
    return NodeAffinitySchedulingStrategy(node, soft=False, _fail_on_unavailable=True)

"""What the Ray cluster that this process is connected to has, and asking its autoscaler for more."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from stampede.errors import RunFailure
from stampede.machine import usable_cpus, usable_gpus, usable_memory
from stampede.service.launchers import ray_internals
from stampede.service.launchers.scheduler import Node
from stampede.service.training.placement import Resources, Share

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LOOKS = 0.5


class Survey:
    """Finds what each node has free. Ray also counts GPUs that torch cannot use, so each GPU node is asked once."""

    def __init__(self) -> None:
        self._usable_gpus: dict[str, int] = {}
        self._asked: dict[str, Any] = {}

    def nodes(self, held: Callable[[str], Share] = lambda _: Share(), wait: bool = True) -> list[Node]:
        """`held` gives what the run itself has reserved on a node.

        Unless it may `wait`, a new node's GPUs count only from a later call on.
        """
        totals, free, draining = living_nodes(), ray_internals.free_by_node(), ray_internals.draining_nodes()
        self._ask_about_gpus({node: total["GPU"] for node, total in totals.items() if "GPU" in total}, wait)
        nodes = []
        for node, total in totals.items():
            ours, left = _bundle(held(node)), free.get(node, {})
            cpus, gpus, memory = (min(total.get(key, 0), left.get(key, 0) + ours[key]) for key in ours)
            gpus = max(int(round(gpus, 3)), math.ceil(round(ours["GPU"], 3)))  # free ones, and those that the run is on
            if self._usable_gpus.get(node, 0) < total.get("GPU", 0):
                gpus = 0
            if has_driver := node == own_node_id():  # Ray sees a container's limit, but not that of a Slurm job
                memory = min(memory, usable_memory())
            nodes.append(Node(node, cpus, gpus, memory, node in draining, has_driver))
        return nodes

    def resources(self) -> Resources:
        nodes = [node for node in self.nodes() if not node.draining]
        memory = tuple(node.memory for node in nodes)
        cpus, gpus = sum(node.cpus for node in nodes), sum(node.gpus for node in nodes)
        return Resources(cpus, gpus, max(memory, default=0), memory)

    def _ask_about_gpus(self, counts: dict[str, float], wait: bool) -> None:
        own = own_node_id()
        if own in counts and usable_gpus() >= counts[own]:  # then this process can vouch for its node
            self._usable_gpus[own] = usable_gpus()
        unknown = [node for node in counts if node not in self._usable_gpus]
        for node in set(unknown) - self._asked.keys():
            # The process must end with the task, since Ray could not choose the GPU of a role that reused it.
            ask = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(usable_gpus)
            self._asked[node] = ask.options(scheduling_strategy=_on(node)).remote()
        for node in unknown:
            with contextlib.suppress(ray.exceptions.RayError):  # a node without an answer has no GPUs for now
                self._usable_gpus[node] = ray.get(self._asked[node], timeout=None if wait else 0)


class Demand:
    """Asks the autoscaler for more nodes, by empty placement groups that fit only on a node that is new.

    `ray.autoscaler.sdk.request_resources` would replace other jobs' requests, and outlive a driver that is killed.
    """

    def __init__(self) -> None:
        self._asked: tuple[Sequence[Share], list[str]] = ((), [])
        self._groups: list[PlacementGroup] = []

    def set(self, shares: Sequence[Share]) -> None:
        nodes = sorted(living_nodes()) if shares else []
        if (shares, nodes) != self._asked:
            for group in self._groups:
                remove_placement_group(group)
            selector = [{"ray.io/node-id": f"!in({','.join(nodes)})"}]
            self._groups = [placement_group([_bundle(share)], bundle_label_selector=selector) for share in shares]
            self._asked = shares, nodes


def can_grow() -> bool:
    """Whether nodes are to be expected: there is an autoscaler, or no worker has joined yet."""
    return not any(total.get("CPU") for total in living_nodes().values()) or ray_internals.has_autoscaler()


def wait_for_nodes(missing: Callable[[], Sequence[Share]], patience: float) -> None:
    """If the cluster can grow, asks it for what is `missing`, and waits until nothing is or `patience` has passed."""
    if not (shares := missing()) or not can_grow():
        return
    counts = {"CPU": sum(share.cpus for share in shares), "GPU": sum(share.gpus for share in shares)}
    wanted = " and ".join(f"{count:g} {kind}{'s' * (count != 1)}" for kind, count in counts.items() if count)
    log.info(f"Asking the cluster for {wanted}, and waiting up to run.patience={patience:g} seconds for nodes to join.")
    demand, deadline = Demand(), time.monotonic() + patience
    try:
        while (shares := missing()) and time.monotonic() < deadline:
            demand.set(shares)
            time.sleep(_SECONDS_BETWEEN_LOOKS)
    finally:
        demand.set(())


def machine() -> Resources:
    """What an embedded cluster has."""
    return Resources(usable_cpus(), usable_gpus(), usable_memory())


def reserved_for_caller() -> Resources | None:
    """If this process is itself a Ray task or actor, such as a trial of Ray Tune: what it was given on its node."""
    context = ray.get_runtime_context()
    if context.worker.mode != ray.WORKER_MODE:
        return None
    cpus = max(1, context.get_assigned_resources().get("CPU", 0))
    gpus = min(1, usable_gpus()) if ray.get_gpu_ids() else 0
    return Resources(cpus, gpus, min(living_nodes()[own_node_id()]["memory"], usable_memory()))


def sizes() -> list[Resources]:
    """All that each node has, whether it is free or not."""
    return [
        Resources(each.get("CPU", 0), int(each.get("GPU", 0)), each.get("memory", 0))
        for each in living_nodes().values()
    ]


def object_store_bytes() -> float:
    """How much of the whole cluster's object store is in use."""
    key = "object_store_memory"
    return max(0, ray.cluster_resources().get(key, 0) - ray.available_resources().get(key, 0))


def own_node_id() -> str:
    return ray.get_runtime_context().get_node_id()


def own_node() -> NodeAffinitySchedulingStrategy:
    return _on(own_node_id())


def _bundle(share: Share) -> dict[str, float]:
    return {"CPU": share.cpus, "GPU": share.gpus, "memory": share.memory}


def living_nodes() -> dict[str, dict[str, float]]:
    """The resources of each living node, by its id. Raises if the driver's own node has died."""
    totals = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    if own_node_id() not in totals:
        raise RunFailure("Ray's raylet on this machine has died, perhaps for lack of memory. Resume the run.")
    return totals


def _on(node: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node, soft=False)  # Ray ignores a soft wish if the actor reserves nothing

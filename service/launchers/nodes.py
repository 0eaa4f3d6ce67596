"""The nodes on which the Ray launcher places roles: the driver's own, or those of a cluster that changes."""

import dataclasses
import logging
import time
from collections.abc import Collection, Iterable
from typing import Any

from stampede.service.launchers import cluster, ray_internals
from stampede.service.launchers.scheduler import Node, Placement, Scheduler
from stampede.service.training.placement import Resources, Share

log = logging.getLogger(__name__)

_AMPLE_MEMORY = 1e18  # for the only node, whose memory the plan has checked
_SECONDS_BETWEEN_SURVEYS = 1.0
_SECONDS_TO_SETTLE = 3.0  # after which Ray's count of free resources shows a launch or a kill


class OwnNode:
    """The `resources` are the run's already, in an embedded cluster or in a trial of Tune, so nothing is reserved."""

    def __init__(self, resources: Resources) -> None:
        self.scheduler = Scheduler([Node(cluster.own_node_id(), resources.cpus, resources.gpus, _AMPLE_MEMORY)])

    def place(self, share: Share, is_server: bool = False) -> Placement:
        cluster.living_nodes()  # which raises if this one has died
        return self.scheduler.place(share, is_server)

    def release(self, role: Placement) -> None:
        self.scheduler.release(role)

    def ray_options(self, role: Placement) -> dict[str, Any]:
        return {"num_cpus": 0, "scheduling_strategy": cluster.own_node()}

    def misplaced(self, movable: Iterable[Placement]) -> Collection[Placement]:
        return ()

    def close(self) -> None:
        pass


class SharedNodes:
    """Keeps the scheduler's view of the cluster up to date, and asks the autoscaler for what the roles lack."""

    def __init__(self, survey: cluster.Survey) -> None:
        self._survey, self._demand = survey, cluster.Demand()
        self.scheduler = Scheduler(survey.nodes())
        self._surveyed_at = time.monotonic()
        self._changed_at: dict[str | None, float] = {}  # by node
        self._is_settled = False  # whether no role has been misplaced since the last survey

    def place(self, share: Share, is_server: bool = False) -> Placement:
        self._look_if_due()
        role = self.scheduler.place(share, is_server)
        self._changed_at[role.node] = time.monotonic()
        return role

    def release(self, role: Placement) -> None:
        self.scheduler.release(role)
        self._changed_at[role.node] = time.monotonic()

    def ray_options(self, role: Placement) -> dict[str, Any]:
        assert role.node
        cpus, gpus, memory = dataclasses.astuple(role.reserved)
        place = ray_internals.on_node_or_fail(role.node)
        return {"num_cpus": cpus, "num_gpus": gpus, "memory": int(memory) or None, "scheduling_strategy": place}

    def misplaced(self, movable: Iterable[Placement]) -> Collection[Placement]:
        self._look_if_due()
        found = [] if self._is_settled else self.scheduler.misplaced(list(movable))
        self._is_settled = not found
        return set(found)

    def close(self) -> None:
        self._demand.set(())

    def _look_if_due(self) -> None:
        now, scheduler = time.monotonic(), self.scheduler
        if now < self._surveyed_at + _SECONDS_BETWEEN_SURVEYS:
            return
        unsettled = {node for node, at in self._changed_at.items() if now < at + _SECONDS_TO_SETTLE}
        scheduler.nodes = {
            node.id: scheduler.nodes.get(node.id, node) if node.id in unsettled and not node.draining else node
            for node in self._survey.nodes(scheduler.reserved_on, wait=False)
        }
        if (missing := scheduler.missing()) and cluster.can_grow():
            log.info("The run has too few nodes for its roles, and asks for more.", extra={"topic": "more nodes"})
            self._demand.set(missing)
        else:
            self._demand.set(())
        self._surveyed_at, self._is_settled = time.monotonic(), False

"""Which node each role of a run is on. Roles share CPUs and GPUs where there are too few, and move when that helps."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from stampede.service.training.placement import Share, room_in

_LIGHT_LOAD = 0.5  # CPUs that a role without a share of its own is taken to use, such as the evaluator
_PROCESS_MEMORY = 0.35e9  # bytes, with torch imported
_GAIN_OF_A_MOVE = 1.1  # a role moves only to a node that will be this many times less crowded than the one it leaves


@dataclass(frozen=True)
class Node:
    """What a node has for this run: all but what other jobs have reserved."""

    id: str
    cpus: float
    gpus: int
    memory: float
    draining: bool = False
    has_driver: bool = False


@dataclass(eq=False)
class Placement:
    share: Share
    is_server: bool
    node: str | None = None  # None while no node has room
    gpu: int = 0  # which of the node's GPUs for this run, if the share has a GPU
    reserved: Share = dataclasses.field(default_factory=Share)  # the part of the share that no other role has

    @property
    def load(self) -> float:
        return max(self.share.cpus, _LIGHT_LOAD)


class Scheduler:
    def __init__(self, nodes: Iterable[Node]) -> None:
        self.nodes = {node.id: node for node in nodes}
        self._on: defaultdict[str | None, list[Placement]] = defaultdict(list)

    def place(self, share: Share, is_server: bool = False) -> Placement:
        """A server holds `share.memory` bytes of data and needs no CPU of its own."""
        role = Placement(share, is_server)
        if node := self._best_node(role):
            role.node, loads = node.id, self._gpu_loads(node)
            role.gpu = loads.index(min(loads)) if share.gpus else 0
            cpus = round(min(share.cpus, max(0, node.cpus - self.reserved_on(node.id).cpus)), 4)
            gpus = share.gpus if share.gpus and loads[role.gpu] + share.gpus <= 1 else 0
            role.reserved = Share(cpus, gpus, share.memory)
        self._on[role.node].append(role)
        return role

    def release(self, role: Placement) -> None:
        self._on[role.node].remove(role)

    def note_refusal(self, role: Placement) -> None:
        """Another job has been quicker to reserve what `role` was to get."""
        if node := self.nodes.get(role.node or ""):
            cpus, memory = node.cpus - role.reserved.cpus, node.memory - role.reserved.memory
            gpus = node.gpus - math.ceil(role.reserved.gpus)
            self.nodes[node.id] = dataclasses.replace(node, cpus=max(0, cpus), gpus=max(0, gpus), memory=memory)

    def reserved_on(self, node: str) -> Share:
        return _total(role.reserved for role in self._on[node])

    def misplaced(self, movable: Collection[Placement]) -> list[Placement]:
        """The roles that are to be placed again: all on draining nodes, and one that would find a better place.

        That is a role that has waited for room, or else one of the `movable` roles on a crowded node.
        """
        leaving = [role for node in self.nodes.values() if node.draining for role in self._on[node.id]]
        # Of equal roles on one node, the one that reserves least should go.
        by_reservation = sorted(movable, key=lambda role: -role.reserved.cpus)
        candidates = {(role.node, role.share): role for role in [*self._on[None], *by_reservation]}.values()
        return leaving + [role for role in candidates if role not in leaving and self._gains_by_moving(role)][:1]

    def missing(self) -> list[Share]:
        """What more nodes would have to bring for no role to share or wait."""
        nodes = [node for node in self.nodes.values() if not node.draining]
        roles = [role for roles in self._on.values() for role in roles]
        largest = max((node.cpus for node in nodes), default=0) or 1  # a role cannot use the CPUs of several nodes
        cpus = sum(min(role.share.cpus, largest) for role in roles) - sum(node.cpus for node in nodes)
        gpus = sum(role.share.gpus for role in roles) - sum(node.gpus for node in nodes)
        memory = [Share(memory=role.share.memory) for role in self._on[None] if role.is_server]
        return [Share(cpus=1)] * math.ceil(round(cpus, 4)) + [Share(gpus=1)] * math.ceil(round(gpus, 4)) + memory

    def cpus(self) -> tuple[float, float]:
        """How many CPUs the roles can keep busy, and how many there are."""
        nodes = [node for node in self.nodes.values() if not node.draining]
        return sum(min(1, self._crowding(node)) * node.cpus for node in nodes), sum(node.cpus for node in nodes)

    def _gains_by_moving(self, role: Placement) -> bool:
        if role.node is None:
            return self._best_node(role) is not None
        if not (here := self.nodes.get(role.node)) or (crowding := self._crowding(here)) <= 1:
            return False
        there = self._best_node(role, leaving=here)
        if not there or self._lacks_memory(there) or self._gpu_crowding(there, role) > 1:
            return False
        return self._crowding(there, role.load) * _GAIN_OF_A_MOVE < crowding

    def _best_node(self, role: Placement, leaving: Node | None = None) -> Node | None:
        nodes = [node for node in self.nodes.values() if node is not leaving and self._admits(node, role)]
        rank = self._rank_for_server if role.is_server else self._rank_for_worker
        return min(nodes, key=lambda node: rank(node, role), default=None)

    def _admits(self, node: Node, role: Placement) -> bool:
        if node.draining:
            return False
        if role.is_server:
            return self._data_on(node) + role.share.memory <= room_in(node.memory)
        overfull = self._crowding(node, role.load) > 1 and self._lacks_memory(node)
        return bool(node.gpus if role.share.gpus else node.cpus) and not overfull

    def _rank_for_server(self, node: Node, role: Placement) -> tuple[float, ...]:
        """Servers spread out. The driver's node comes first, since its loss ends the run anyway."""
        return self._servers_on(node), not node.has_driver, self._data_on(node) - node.memory

    def _rank_for_worker(self, node: Node, role: Placement) -> tuple[float, ...]:
        """Of the nodes where nothing has to be shared, one with a server comes first, to keep calls off the network."""
        crowding = self._crowding(node, role.load)
        sharing = max(1, self._gpu_crowding(node, role)), max(1, crowding)
        return self._lacks_memory(node), *sharing, not self._servers_on(node), crowding

    def _crowding(self, node: Node, added: float = 0) -> float:
        """The CPUs that the node's roles can keep busy, for each CPU that it has."""
        return (sum(role.load for role in self._on[node.id]) + added) / max(node.cpus, 1e-4)

    def _gpu_crowding(self, node: Node, role: Placement) -> float:
        return min(self._gpu_loads(node)) + role.share.gpus if role.share.gpus else 0

    def _gpu_loads(self, node: Node) -> list[float]:
        return [sum(role.share.gpus for role in self._on[node.id] if role.gpu == gpu) for gpu in range(node.gpus)]

    def _lacks_memory(self, node: Node) -> bool:
        """Whether one more process would not fit."""
        return self._data_on(node) + (len(self._on[node.id]) + 1) * _PROCESS_MEMORY > node.memory

    def _data_on(self, node: Node) -> float:
        return sum(role.share.memory for role in self._on[node.id])

    def _servers_on(self, node: Node) -> int:
        return sum(role.is_server for role in self._on[node.id])


def _total(shares: Iterable[Share]) -> Share:
    return Share(*map(sum, zip(*map(dataclasses.astuple, shares), strict=True)))

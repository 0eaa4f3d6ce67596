"""What a backend offers: a place to run, and a launcher that starts roles there."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import Protocol

from stampede.actors.rpc import Future, Handle, Lost
from stampede.actors.server import Server
from stampede.actors.worker import Worker
from stampede.service.training.placement import Resources, Share


class Process(Handle, Protocol):
    """A role, as the driver sees it."""

    def locate(self) -> Future:
        """The process's `node` and `pid`, once there is room for it."""

    def kill(self) -> None: ...


class Launcher(Protocol):
    def launch_server(self, role: type[Server], memory: int) -> Process:
        """Starts `role` where there are that many bytes for it."""

    def launch_worker(self, role: type[Worker], share: Share) -> Process: ...

    def wait(self, futures: Sequence[Future]) -> Collection[Future]:
        """Lets the roles work for a moment, and returns those of `futures` that are then settled."""

    def blames_node(self, process: Process, loss: Lost) -> bool:
        """Whether a process could not start because its node had gone, or another job had taken the room there.

        That is no fault of the role, and the launcher looks elsewhere the next time.
        """

    def misplaced(self, movable: Collection[Process]) -> Collection[Process]:
        """The processes that should be killed and launched again.

        Their node is draining, or they have waited for room that there now is, or they are `movable` and would have
        more CPU on another node.
        """

    def cpus(self) -> tuple[float, float]:
        """How many CPUs the roles can keep busy, and how many they could have."""

    def object_store_bytes(self) -> float: ...


class Backend(Protocol):
    resources: Resources  # that the run is planned for
    is_cluster: bool  # whether roles may be on other machines than the driver
    driver_address: str  # at which the roles reach the driver's machine

    def wait_for_nodes(self, missing: Callable[[Resources], Sequence[Share]], patience: float) -> None:
        """Waits until the cluster has what is `missing` from its `resources`, if it can grow."""

    def start(self) -> contextlib.AbstractContextManager[Launcher]: ...

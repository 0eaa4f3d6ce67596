"""What a backend offers: a place to run, and a launcher that starts roles there."""

import contextlib
from collections.abc import Collection, Sequence
from typing import Protocol

from stampede.actors.rpc import Future, Handle
from stampede.actors.server import Server
from stampede.actors.worker import Worker
from stampede.service.training.placement import Resources, Share


class Process(Handle, Protocol):
    """A role, as the driver sees it."""

    def locate(self) -> Future:
        """Its `node` and `pid`, once there is room for it."""

    def kill(self) -> None: ...


class Launcher(Protocol):
    def launch_server(self, role: type[Server], memory: int) -> Process:
        """Starts `role` where there are that many bytes for it."""

    def launch_worker(self, role: type[Worker], share: Share) -> Process: ...

    def wait(self, futures: Sequence[Future]) -> Collection[Future]:
        """Lets the roles work for a moment, and returns those of `futures` that are then settled."""

    def object_store_bytes(self) -> float: ...


class Backend(Protocol):
    """The run is planned for its `resources`, and `start` is called only when nothing is left to refuse."""

    resources: Resources

    def start(self) -> contextlib.AbstractContextManager[Launcher]: ...

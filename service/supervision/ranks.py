"""The handle of a learner that has several ranks."""

from collections.abc import Callable, Collection
from typing import Any

from stampede.actors.rpc import Future, is_settled
from stampede.actors.worker import Worker
from stampede.learner.ranks import group, rank
from stampede.service.launchers.base import Launcher, Process
from stampede.service.supervision.handle import Preparation, WorkerHandle
from stampede.service.training.plan import Plan


class RanksHandle(WorkerHandle):
    """Its `process` is rank 0. All ranks begin and end together, and the loss of any is the loss of the learner.

    A rank that hangs holds up rank 0, whose silence is noticed.
    """

    def __init__(
        self,
        plan: Plan,
        launcher: Launcher,
        name: str,
        launch: Callable[[], Process],
        prepare: Callable[[WorkerHandle], Preparation],
        now: Callable[[], float],
        first: Process | None = None,
    ) -> None:
        self._plan, self._launcher, self._prepare_first_rank = plan, launcher, prepare
        super().__init__(name, launch, self._prepare_all, now, first)

    @property
    def processes(self) -> list[Process]:
        return [self.process, *self._others]

    @property
    def awaited(self) -> Process:
        return self.processes[len(self._places)]

    def begin(self, process: Process | None = None) -> None:
        """The other ranks are placed first, so that each gets a whole GPU. Rank 0 may share its own with actors."""
        shares = [self._plan.rank_share] * (self._plan.config.learner.count - 1)
        self._others = [self._launcher.launch_worker(Worker, share) for share in shares]
        self._following: list[Future] = []  # the other ranks' calls, which end only by failing
        self._places: list[dict[str, Any]] = []
        super().begin(process)

    def end(self) -> None:
        for process in self._others:
            process.kill()
        self._following, self._places = [], []
        super().end()

    def hear(self, settled: Collection[Future]) -> None:
        for future in self._following:
            is_settled(future)
        super().hear(settled)

    def _place(self, location: dict[str, Any]) -> None:
        self._places.append(location)
        if len(self._places) < len(self.processes):
            self.expect(self.awaited.locate(), self._place)
        else:
            super()._place(self._places[0] | {"ranks": self._places})

    def _prepare_all(self, _: WorkerHandle) -> Preparation:
        config = self._plan.config.learner
        for index, (process, place) in enumerate(zip(self.processes, self._places, strict=True)):
            yield process.call(Worker.run, group.join, index, config.count, place["node"], config.device)
        entries: dict[str, bytes] = {}
        connecting = self.processes
        while connecting:
            for process in list(connecting):
                known, connected = yield process.call(Worker.run, group.exchange, entries)
                entries |= known
                if connected:
                    connecting.remove(process)
        self._following = [process.call(Worker.run, rank.follow, self._plan.learner) for process in self._others]
        yield from self._prepare_first_rank(self)

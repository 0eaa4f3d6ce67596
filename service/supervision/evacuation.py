"""Moving the learner and the replay buffer off a draining node, by way of a fresh checkpoint."""

from collections.abc import Callable, Iterator

from stampede.learner.saved import Saved
from stampede.learner.worker import LearnerWorker
from stampede.service.files.checkpoint_manager import CheckpointManager
from stampede.service.supervision.group import WorkerGroup
from stampede.service.supervision.handle import WorkerHandle


class Evacuation:
    """Training goes on meanwhile. A role that dies before it is done is replaced as any other."""

    def __init__(self, group: WorkerGroup, checkpoints: CheckpointManager, save: Callable[[Saved], None]) -> None:
        self._group, self._checkpoints, self._save = group, checkpoints, save
        self._under_way: dict[tuple[WorkerHandle, int], Iterator[None]] = {}  # by role and incarnation

    def go_on(self) -> None:
        leaving = [(role, role.incarnation) for role in self._group.must_move]
        self._under_way = {key: self._under_way.get(key) or self._evacuate(key[0]) for key in leaving}
        for steps in self._under_way.values():
            next(steps, None)

    def _evacuate(self, role: WorkerHandle) -> Iterator[None]:
        """Yields whenever it has to wait. The learner's checkpoint comes last, so that no update is lost."""
        if self._group.holds_buffer(role):
            self._group.save_buffer()
            yield from _until_answered(role)
            while self._checkpoints.is_saving_replay:
                yield
        if role is self._group.learner:
            role.expect(role.process.call(LearnerWorker.save), self._save)
            yield from _until_answered(role)
        self._group.move(role)


def _until_answered(role: WorkerHandle) -> Iterator[None]:
    """Waits for the calls that are under way now."""
    calls = list(role.calls)
    while any(call in role.calls for call in calls):
        yield

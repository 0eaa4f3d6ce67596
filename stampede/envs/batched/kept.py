"""The batch that a process has made to inspect it, and keeps to play it. Isaac Lab allows no second one."""

import secrets
from typing import Any

from stampede.envs.batched.base import BatchedEnv

_sent_away: dict[str, "KeptBatch"] = {}  # by name


class KeptBatch:
    """Pickling leaves the batch behind. A copy finds it again if it comes back to the process that has the batch."""

    def __init__(self, batch: BatchedEnv | None, count: int, device: str) -> None:
        self.batch, self.count, self.device, self._name = batch, count, device, secrets.token_hex(8)

    def take(self, count: int, device: str) -> BatchedEnv | None:
        """Hands the batch over if it has that size and device."""
        if (count, device) != (self.count, self.device):
            return None
        batch, self.batch = self.batch, None
        return batch

    def close(self) -> None:
        if batch := self.batch:
            self.batch = None
            batch.close()

    def __reduce__(self) -> tuple[Any, ...]:
        if self.batch:
            _sent_away[self._name] = self
        return _find, (self._name, self.count, self.device)


def _find(name: str, count: int, device: str) -> KeptBatch:
    empty = KeptBatch(None, count, device)
    empty._name = name
    return _sent_away.get(name, empty)

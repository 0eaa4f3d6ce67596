"""What the driver asks of any role that holds a replay buffer: to fill it, and to hand it out for a checkpoint."""

from collections.abc import Iterator

from stampede.arrays import Arrays
from stampede.replay.buffer import ReplayBuffer


class BufferHolder:
    """A dataset and a checkpoint are loaded before any other work. An on-policy run has no `buffer`."""

    buffer: ReplayBuffer | None = None
    _snapshot: Iterator[Arrays] = iter(())

    def load_dataset(self, piece: Arrays) -> None:
        assert self.buffer
        self.buffer.load_dataset(piece)

    def restore(self, piece: Arrays | None) -> int:
        """See `ReplayBuffer.restore`. Returns the number of rows that the buffer then holds."""
        assert self.buffer
        self.buffer.restore(piece)
        return self.buffer.played.table.size()

    def drop_unfinished_restore(self) -> None:
        if self.buffer:
            self.buffer.drop_unfinished_restore()

    def begin_snapshot(self) -> None:
        self._snapshot = self.buffer.snapshot() if self.buffer else iter(())

    def next_piece(self) -> Arrays | None:
        return next(self._snapshot, None)

    def end_snapshot(self) -> None:
        self._snapshot = iter(())

    def whole_snapshot(self) -> list[Arrays]:
        """All pieces in one call, for a role that works in long intervals between its calls."""
        return list(self.buffer.snapshot()) if self.buffer else []

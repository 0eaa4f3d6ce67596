"""Stopping the actors when the steps that they play will reach `run.steps`."""

import math
from collections import Counter


class StepBudget:
    """Counts a chunk in full from the moment that an actor is allowed to play it."""

    def __init__(self, steps: int | None, chunk_rows: int) -> None:
        self._steps, self.chunk_rows = math.inf if steps is None else steps, chunk_rows
        self._booked: Counter[int] = Counter()  # chunks, by actor
        self.under_way = 0  # the steps that actors may play and have not handed in
        self.ahead = 0  # the part of those steps that is beyond each actor's next chunk

    def book(self, actor: int, chunks: int) -> None:
        """`actor` now has that many chunks under way."""
        before, self._booked[actor] = self._booked[actor], chunks
        self.under_way += (chunks - before) * self.chunk_rows
        self.ahead += (max(1, chunks) - max(1, before)) * self.chunk_rows

    def left(self, steps_received: int) -> float:
        return self._steps - steps_received - self.under_way

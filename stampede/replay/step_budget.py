"""Stopping the actors when the steps that they play will reach `run.steps`."""

from collections import Counter


class StepBudget:
    """Counts a chunk in full from the moment that an actor is allowed to play it."""

    def __init__(self, steps: int | None, chunk_rows: int) -> None:
        self._steps, self._chunk_rows = steps, chunk_rows
        self._booked: Counter[int] = Counter()  # chunks, by actor
        self._all_booked = 0

    @property
    def under_way(self) -> int:
        """The steps that actors may play and have not handed in."""
        return self._all_booked * self._chunk_rows

    def book(self, actor: int, chunks: int) -> None:
        """`actor` now has that many chunks under way."""
        self._all_booked += chunks - self._booked[actor]
        self._booked[actor] = chunks

    def is_spent(self, steps_received: int) -> bool:
        return self._steps is not None and steps_received + self.under_way >= self._steps

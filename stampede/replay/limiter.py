"""Holding samples per insert at a set ratio, so that learning does not depend on the hardware."""

from dataclasses import dataclass

from stampede.errors import BadInput


@dataclass
class RateLimiter:
    """Each step after the first `warmup` earns the learner `samples_per_insert` samples.

    The learner never takes more than it has earned, and actors wait while it is owed `slack` steps' worth.
    """

    samples_per_insert: float
    batch_size: int
    warmup: int
    slack: int
    inserted: int = 0
    updates: int = 0
    written_off: float = 0  # samples
    _even_at: tuple[float, int] = (0, 0)  # steps and updates at which, as of the last `resume`, nothing is owed
    _attached: bool = False

    def __post_init__(self) -> None:
        if self.slack * self.samples_per_insert < self.batch_size:
            raise BadInput(
                f"These settings would deadlock: actors wait when they are replay.slack={self.slack} steps "
                f"ahead, but at replay.samples_per_insert={self.samples_per_insert:g} the learner needs "
                f"{self.batch_size / self.samples_per_insert:g} steps for one learner.batch_size="
                f"{self.batch_size}. Raise replay.slack."
            )

    @property
    def room(self) -> float:
        """The steps that are left of the slack."""
        return self.slack - max(0, self._samples_owed) / self.samples_per_insert

    @property
    def updates_owed(self) -> int:
        return max(0, int(self._samples_owed // self.batch_size))

    @property
    def actual_ratio(self) -> float:
        """Samples per insert since the last `resume`. Before it, batches may have had another size."""
        inserted, updates = self._even_at
        return max(0, self.updates - updates) * self.batch_size / max(1, self.inserted - inserted)

    def grant(self, most: int) -> int:
        """Books up to `most` updates as done."""
        granted = min(most, self.updates_owed)
        self.updates += granted
        return granted

    def attach(self, inserted: int, updates: int, held: int, under_way: int) -> None:
        """Goes on with a learner that has made `updates` and seen `inserted` steps, and a buffer of `held` rows.

        A learner that comes back to this limiter is owed the updates that it lost, as far as the rows held earn them.
        """
        self.updates = updates
        if self._attached:
            self.written_off += max(0, self._samples_owed - (held - self.warmup) * self.samples_per_insert)
        else:
            self.resume(inserted, held, under_way)
        self._attached = True

    def resume(self, inserted: int, held: int, under_way: int) -> None:
        """Carries on at `inserted` steps with a buffer of `held` rows, and actors that play `under_way` steps at once.

        A buffer that was lost warms up again. The learner is owed the samples that were earned and not yet used.
        Whatever part of that debt these settings could not have run up is `written_off`.
        """
        self.inserted, self.written_off = inserted, 0
        owed, held = self._samples_owed, min(held, inserted)
        if held < self.warmup:
            self.written_off = owed - (held - self.warmup) * self.samples_per_insert
        else:
            self.written_off = owed - min(max(0, owed), (self.slack + under_way) * self.samples_per_insert)
        self._even_at = inserted - self._samples_owed / self.samples_per_insert, self.updates

    @property
    def _samples_owed(self) -> float:
        earned = (self.inserted - self.warmup) * self.samples_per_insert
        return earned - self.updates * self.batch_size - self.written_off

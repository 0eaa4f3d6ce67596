"""When a run has done enough."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Budget:
    steps: int | None = None
    updates: int | None = None
    seconds: float | None = None

    def progress(self, steps: int, updates: int, seconds: float) -> float:
        """The share of the budget that is spent, which drives the schedules.

        Time counts only if it is the sole limit, so that schedules do not depend on the hardware.
        """
        shares = [spent / limit for spent, limit in ((steps, self.steps), (updates, self.updates)) if limit]
        if not shares and self.seconds:
            shares = [seconds / self.seconds]
        return min(1.0, max(shares, default=0.0))

"""When a run has done enough."""

import math
from dataclasses import dataclass

from stampede.learner.saved import Counters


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

    def seconds_left(self, earlier: Counters, now: Counters) -> float:
        """Until a limit is reached, at the pace since `earlier`."""
        limits = ("env_steps", self.steps), ("updates", self.updates), ("seconds", self.seconds)
        counts = [(getattr(earlier, name), getattr(now, name), limit) for name, limit in limits if limit]
        stretches = [(limit - count) / (count - before) for before, count, limit in counts if count > before]
        return (now.seconds - earlier.seconds) * min(stretches, default=math.inf)

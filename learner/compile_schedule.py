"""When compiling the update pays.

Compiling takes about ten seconds if torch has the kernels in its cache, and otherwise a minute or two. An uncompiled
graph is two to five times slower. A short run is still over sooner without, and so is one that waits for its actors.
Autotuning takes up to several minutes more, and makes a compiled update up to a quarter shorter.
"""

from stampede.actors.report import Effort
from stampede.learner.budget import Budget
from stampede.learner.saved import Counters

_TRIAL = 4.0  # seconds of the learner's work, in which an easy task reaches its target
_LEAST_SHARE = 0.25  # of the time, for which the learner must be busy
_LEAST_LEFT, _LEAST_LEFT_TO_AUTOTUNE = 30.0, 5000.0  # seconds of its work, uncompiled


class CompileSchedule:
    def __init__(self, budget: Budget) -> None:
        self._budget, self._seconds, self._busy = budget, 0.0, 0.0
        self._first: Counters | None = None
        self._left = 0.0

    @property
    def autotuning_pays(self) -> bool:
        return self._left > _LEAST_LEFT_TO_AUTOTUNE

    def is_due(self, effort: Effort, counters: Counters) -> bool:
        """Takes each interval of work after the first update, and the counters at its end."""
        if self._first is None:  # most of that interval may have passed before the first update
            self._first = counters
            return False
        self._seconds, self._busy = self._seconds + effort.seconds, self._busy + effort.seconds - effort.waited
        if self._busy < max(_TRIAL, _LEAST_SHARE * self._seconds):
            return False
        self._left = self._budget.seconds_left(self._first, counters) * self._busy / self._seconds
        return self._left > _LEAST_LEFT

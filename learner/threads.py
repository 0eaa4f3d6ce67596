"""On how many threads a large network learns on a CPU.

Several are far quicker while cores are free. While other processes use those cores, the threads wait for each other,
and one is far quicker. So both numbers are tried now and then.
"""

import time
from collections.abc import Callable, Generator

from stampede.threads import torch_threads

_TRIAL = 3  # updates that are timed with each number
_BETWEEN_TRIALS = 30  # times as long as a trial took


class ThreadTuner:
    def __init__(self, most: int) -> None:
        self._counts = _counts(most)
        self._count = next(self._counts)

    def run(self, update: Callable[[], object]) -> None:
        began = time.monotonic()
        with torch_threads(self._count):
            update()
        self._count = self._counts.send(time.monotonic() - began)


def _counts(most: int) -> Generator[int, float, None]:
    """Yields the number of threads for each update, and is sent the seconds that it took."""
    while True:
        seconds = {most: 0.0, 1: 0.0}
        for count in seconds:
            yield count  # the first update starts the threads and chooses kernels
            for _ in range(_TRIAL):
                seconds[count] += yield count
        left, quicker = _BETWEEN_TRIALS * sum(seconds.values()), min(seconds, key=seconds.__getitem__)
        while left > 0:
            left -= yield quicker

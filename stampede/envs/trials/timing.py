"""How long an environment takes for a step, which decides whether its copies get processes of their own."""

import contextlib
import os
import time
from collections.abc import Collection
from typing import NamedTuple

import psutil

from stampede.envs.batch import EnvBatch
from stampede.envs.single.generators import global_generators, state_of
from stampede.envs.spec import Spec
from stampede.envs.trials.random_play import random_steps, seen_in
from stampede.seeds import own_random_state

# A step in another process costs about a tenth of a millisecond more.
_SLOW, _LONG_WAIT = 5e-3, 5e-4  # seconds
_FEWEST_STEPS, _QUICK_STEPS, _MOST_SECONDS = 3, 30, 0.3
_EPISODE = 500  # steps over which a reset's time is spread


class StepTime(NamedTuple):
    seconds: float = 0
    busy: float = 1  # the share of those in which it computes in its own process, and does not wait
    draws_globally: bool = False  # whether it has drawn from a generator that all copies in a process share
    reset: float = 0  # seconds
    busy_children: float = 0  # the CPUs that the processes which it has started keep busy meanwhile

    @property
    def cpus(self) -> float:
        """That one copy keeps busy."""
        return self.busy + self.busy_children

    @property
    def is_slow(self) -> bool:
        """Whether copies gain from running side by side."""
        return self.seconds > _SLOW or (self.seconds > _LONG_WAIT and self.busy < 0.5)


def time_steps(copy: EnvBatch, spec: Spec, others: Collection[psutil.Process]) -> StepTime:
    """Plays a few random steps. The longest is left out, since a first step may compile and any may be interrupted.

    `others` are the children that this process had before it made the `copy`.
    """
    with own_random_state(), contextlib.suppress(Exception):  # a fault is reported where the environment is played
        of_children = _cpu_seconds_of_children(others)
        generators, began, computed = _global_states(), time.perf_counter(), time.process_time()
        first, times = seen_in(copy.reset(0)), list[float]()
        resetting = (before := time.perf_counter()) - began
        for _ in random_steps(copy, spec, first, 10**6):
            times.append(time.perf_counter() - before)
            before += times[-1]
            seconds = (sum(times) - max(times)) / max(1, len(times) - 1) + resetting / _EPISODE
            is_quick = len(times) >= _QUICK_STEPS and seconds < _LONG_WAIT
            if is_quick or (len(times) >= _FEWEST_STEPS and sum(times) > _MOST_SECONDS):
                busy = min(1, (time.process_time() - computed) / (before - began))
                children = (_cpu_seconds_of_children(others) - of_children) / max(before - began, _MOST_SECONDS)
                return StepTime(seconds, busy, _global_states() != generators, resetting, max(0, children))
    return StepTime()


def _cpu_seconds_of_children(others: Collection[psutil.Process]) -> float:
    """Of those that have ended, and of those but `others` that live, with their descendants."""
    seconds = os.times().children_user + os.times().children_system
    for child in set(psutil.Process().children()).difference(others):
        with contextlib.suppress(psutil.Error):
            seconds += sum(sum(each.cpu_times()[:4]) for each in (child, *child.children(recursive=True)))
    return seconds


def _global_states() -> list[bytes]:
    return [state_of(generator)[0] for generator in global_generators()]

"""The learner's loop when it also acts: play a chunk on its device, learn from it, and again (Hessel et al. 2021).

That is how `env.vector_factory` is trained on. There are no actors and no replay server, and no step or weight travels.
"""

import dataclasses
import time
from collections.abc import Callable, Sequence

import torch

from stampede.actors.device_collector import DeviceCollector
from stampede.actors.report import Report
from stampede.actors.rpc import Handle
from stampede.arrays import Arrays
from stampede.envs.calls import EnvCall, FailedCall, make_calls
from stampede.learner.learner import LearnerPlan
from stampede.learner.saved import Saved
from stampede.learner.worker import LearnerWorker, Progress
from stampede.policies.base import Policy
from stampede.replay.messages import Idle
from stampede.replay.rollout import RolloutBuffer

LARGEST_SAVED_TABLE = 2 * 10**9  # bytes; the learner stands still while it copies its table for a checkpoint


class ColocatedWorker(LearnerWorker):
    def restore(self, piece: Arrays | None) -> None:
        self.store.restore(piece)

    def start(self, plan: LearnerPlan, saved: Saved | None) -> str:
        description = super().start(plan, saved)
        self.store = plan.experience.make_device_store(self.learner.iterator)
        return "its own replay buffer" if self.learner.iterator.mirrored else description

    def start_acting(self, make_collector: Callable[[Policy, RolloutBuffer], DeviceCollector]) -> None:
        """Comes after any `restore`."""
        self.store.attach(self.learner.status)
        self.collector = make_collector(self.learner.policy, self.store.rollout)
        self._resources.callback(self.collector.close)
        self._clock = _DeviceClock(self.store.rollout.device)

    def work(self, server: Handle | None = None) -> Progress:
        acting = 0.0
        self.learner.learn(Idle(self.learner.env_steps))  # a run that resumes may have nothing left to do
        with self._interval(None) as interval:
            while interval and not self.learner.finished:
                acting += self.play_and_learn()
        effort, collector = interval.effort(), self.collector
        acting = min(acting, effort.seconds)
        report = Report(
            effort._replace(waited=effort.seconds - acting),
            {},
            warnings=collector.warnings,
            totals=collector.statistics.take_totals(),
        )
        progress = self._progress(effort._replace(waited=acting))
        return dataclasses.replace(progress, acting=report, replay=self.store.metrics())

    def play_and_learn(self) -> float:
        """Returns the seconds that playing took. The host waits for the device only once, after the last update."""
        learner, before = self.learner, self.learner.updates
        self._clock.start()
        count_steps = self.collector.collect()
        self._clock.stop()
        try:
            learner.learn(self.store.take(learner.env_steps))
        finally:  # a fault of the environments is the cause of whatever then went wrong in the updates
            steps = count_steps()
        learner.learn(Idle(learner.env_steps + steps))
        if learner.updates > before:
            self._measure()
        return self._clock.seconds()

    def call_envs(self, calls: Sequence[EnvCall], start_over: bool = False) -> FailedCall | None:
        """As an actor's. A graph has frozen a `TensorEnv`'s Python values, so its step is captured again."""
        collector = self.collector
        if failed := make_calls(calls, lambda call: call.apply(collector.batch.env)):
            return failed
        if start_over:
            collector.start_over()
        elif collector.env:
            collector.capture()
        return None

    def snapshot(self) -> list[Arrays]:
        return list(self.store.snapshot())


class _DeviceClock:
    """A GPU works long after the host has asked it to, so it is timed by its own events."""

    def __init__(self, device: torch.device) -> None:
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2)] if device.type == "cuda" else []
        self._times = [0.0, 0.0]

    def start(self) -> None:
        self._mark(0)

    def stop(self) -> None:
        self._mark(1)

    def seconds(self) -> float:
        if not self._events:
            return self._times[1] - self._times[0]
        self._events[1].synchronize()
        return self._events[0].elapsed_time(self._events[1]) / 1000

    def _mark(self, index: int) -> None:
        self._times[index] = time.monotonic()
        if self._events:
            self._events[index].record()

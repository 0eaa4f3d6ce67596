"""The learner's loop when it also acts: play a chunk on its device, learn from it, and again (Hessel et al. 2021).

That is how `env.vector_factory` is trained on. The collector and the store are in the learner's process, and no step or
weight travels.
"""

import dataclasses
import time
from collections.abc import Callable, Sequence

import torch

from stampede.actors.buffer_holder import BufferHolder
from stampede.actors.device_collector import DeviceCollector
from stampede.actors.report import Report
from stampede.actors.rpc import Handle
from stampede.capture.graph import Speedups
from stampede.envs.calls import EnvCall, FailedCall
from stampede.learner.plan import LearnerPlan
from stampede.learner.saved import Saved
from stampede.learner.worker import LearnerWorker, Progress
from stampede.policies.base import Policy
from stampede.replay.messages import Idle, Message

LARGEST_SAVED_BUFFER = 2 * 10**9  # bytes; the learner stands still while it copies its buffer for a checkpoint


class ColocatedWorker(LearnerWorker, BufferHolder):
    def start(self, plan: LearnerPlan, saved: Saved | None) -> str:
        description = super().start(plan, saved)
        self.store = plan.experience.make_store(self.learner.iterator)
        self.buffer = self.store.buffer
        if self.buffer:
            self.buffer.speedups = Speedups.on(self.buffer.device, "learner", False, plan.config.capture)
        return "its own replay buffer" if self.buffer else description

    def start_acting(self, make_collector: Callable[[Policy], DeviceCollector]) -> None:
        """Comes after the buffer has been filled from a dataset or a checkpoint."""
        learner = self.learner
        self.store.attach(status := learner.status)
        learner.version = status.version
        self.collector = make_collector(learner.policy)
        self._resources.callback(self.collector.close)
        self._clock = _DeviceClock(learner.policy.clock.progress.device)
        self._unread: list[Callable[[], None]] = []  # each reads the metrics of a block of updates

    def work(self, server: Handle | None = None, shards: Sequence[Handle | None] = ()) -> Progress:
        acting = 0.0
        self.learner.learn(Idle(self.learner.env_steps))  # a run that resumes may have nothing left to do
        with self._interval(None) as interval:
            self._compile(interval)
            while interval and not self.learner.finished:
                acting += self.play_and_learn()
            self._read_metrics(len(self._unread))
        effort, collector = interval.effort(), self.collector
        self._schedule_compiling(effort)
        acting = min(acting, effort.seconds)
        report = Report(effort._replace(waited=effort.seconds - acting), {}, totals=collector.take_totals())
        progress = self._progress(effort._replace(waited=acting))
        return dataclasses.replace(progress, acting=report, replay=self.store.metrics())

    def play_and_learn(self) -> float:
        """Returns the seconds that playing took. The host waits for the chunk, and leaves its updates in the device's
        queue. So the device is still busy with those while the host queues the next chunk.
        """
        learner, store, collector, earlier = self.learner, self.store, self.collector, len(self._unread)
        if not store.admits(0, learner.version, spent=False):  # updates on the dataset come first
            self._learn(store.take() or Idle(store.env_steps))
            self._read_metrics(len(self._unread))
            return 0
        collector.version = learner.version  # it plays with the learner's own policy
        self._clock.start()
        chunk = collector.collect()
        assert chunk
        store.insert(chunk)
        if learner.multipliers and chunk.episodes is not None:
            learner.multipliers.add(chunk.episodes)
        self._clock.stop()
        try:
            while not learner.finished and (message := store.take()):
                self._learn(message)
        finally:  # a fault of the environments is the cause of whatever then went wrong in the updates
            store.add_steps(collector.count_steps())
        learner.version += 1
        self._read_metrics(earlier)
        self._learn(Idle(store.env_steps))
        return self._clock.seconds()

    def call_envs(self, calls: Sequence[EnvCall], start_over: bool = False) -> FailedCall | None:
        return self.collector.make_calls(calls, start_over)

    def _learn(self, message: Message) -> None:
        self._unread.append(self.learner.start_block(message))

    def _read_metrics(self, blocks: int) -> None:
        for _ in range(blocks):
            self._unread.pop(0)()
        self._measure_rates()

    def _compile_more(self) -> bool:
        if self.learner.can_compile:
            self.learner.compile_more()
            return True
        self.collector.compile(self.learner.compiler.autotune)
        return False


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

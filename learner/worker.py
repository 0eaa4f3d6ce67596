"""The learner's loop: take a message from the replay actor, learn from it, send back weights and priorities."""

import contextlib
import dataclasses
import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from stampede.actors.parameter_server import Published
from stampede.actors.replay_actor import ReplayActor
from stampede.actors.report import Effort, Report
from stampede.actors.rpc import Died, Future, Handle, NotReady, is_settled
from stampede.actors.worker import Worker, WorkInterval
from stampede.arrays import Arrays
from stampede.capture.compiler import surviving_failure
from stampede.importing import collecting_rarely
from stampede.learner.compile_schedule import CompileSchedule
from stampede.learner.learner import Learner
from stampede.learner.plan import LearnerPlan
from stampede.learner.saved import Counters, Saved, load_what_fits
from stampede.learner.shards import ShardClient
from stampede.policies.weights import Weights
from stampede.replay.messages import Message

log = logging.getLogger(__name__)

# Weights are shared by reference, and so travel once to each node, unless they are small enough to go with a permit
# and the copies for all actors are small too. For each reference, Ray keeps some 400 bytes for good.
_LARGEST_INLINED, _LARGEST_COPIED = 100_000, 2**20  # bytes


@dataclass(frozen=True)
class Progress:
    report: Report
    counters: Counters
    finished: bool = False
    rates: tuple[float, float] = (0, 0)  # steps and updates a second since this process's first update
    acting: Report | None = None  # of a learner that plays for itself
    replay: dict[str, float] = field(default_factory=dict)  # the metrics of that learner's store

    @property
    def is_compiling(self) -> bool:
        """Whether the learner has paused for that in this interval, or will in the next."""
        return "compile_seconds" in self.report.metrics


@dataclass(frozen=True)
class _QueuedBlock:
    """A block of updates that the device may still be working on. Each function waits for it."""

    read_metrics: Callable[[], None]
    read_weights: Callable[[], Weights] | None  # if they are to be published


class LearnerWorker(Worker):
    """With a mirror on a GPU it `runs_ahead`: it queues the next block before it reads the last one's results."""

    _attaching: Future | None = None
    _message: Future | None = None
    _queued: _QueuedBlock | None = None

    def start(self, plan: LearnerPlan, saved: Saved | None) -> str:
        """Returns a phrase that says where the batches come from."""
        self.learner, self._lockstep = _learner_for(plan), plan.lockstep
        self.runs_ahead = plan.config.device == "cuda" and self.learner.iterator.mirrored and not plan.lockstep
        self._largest_copied = max(_LARGEST_INLINED, _LARGEST_COPIED // plan.experience.sizes.actors)
        if saved:
            self.learner.load(saved)
        self._shards: ShardClient | None = None
        if plan.experience.shards:
            self._shards = ShardClient(plan.config.batch_size, plan.seed, self.learner.updates)
        self._attached, self._sent = False, deque[Future]()  # the calls of `publish` that have not been fetched
        self._at_first_update: tuple[float, int, int] | None = None  # the time, the steps and the updates
        self._rates, self._rated_updates = (0.0, 0.0), self.learner.updates
        self._compile_schedule = CompileSchedule(plan.budget) if self.learner.can_compile else None
        self._compiling, self._compile_seconds, self._may_autotune = False, 0.0, plan.config.autotune is None
        return self.learner.iterator.description

    def warm_start(self, state: Arrays) -> bool:
        """Takes what fits of another run's state, and returns whether that included the critics."""
        return load_what_fits(self.learner.state["algorithm"], self.learner.policy, state)

    def work(self, server: Handle, shards: Sequence[Handle | None] = ()) -> Progress:
        learner = self.learner
        if self._shards:
            self._shards.shards = shards
        with self._interval(server) as interval:
            self._compile(interval)
            if not self._attached:
                self._attaching = self._attaching or self._attach(server, interval)
                read_weights = learner.start_publishing(interval.wait(self._attaching))
                self._send(server, read_weights())
                self._attached = True
            try:
                while interval and not learner.finished:
                    self._learn_a_block(server, interval)
            finally:
                self._end_block(server)
        self._schedule_compiling(effort := interval.effort())
        return self._progress(effort)

    def save(self) -> Saved:
        """Also brings the replay actor's priorities up to date, for its part of the checkpoint."""
        if self._server and self._attached:
            self._send(self._server, None, everything=True)
            with contextlib.suppress(NotReady, Died):
                for future in self._sent:
                    future.result(timeout=1)
        return self.learner.save()

    def _progress(self, effort: Effort) -> Progress:
        learner = self.learner
        memory = {"gpu_memory_mb": torch.cuda.memory_reserved() / 1e6} if torch.cuda.is_initialized() else {}
        paused = {"compile_seconds": self._compile_seconds} if self._compiling or self._compile_seconds else {}
        report = Report(effort, learner.take_metrics() | memory | paused)
        return Progress(report, learner.counters, learner.finished, self._rates)

    def _schedule_compiling(self, effort: Effort) -> None:
        schedule = self._compile_schedule
        if schedule and self._at_first_update and schedule.is_due(effort, self.learner.counters):
            log.info("The run is long enough to gain from compiling. That takes a few minutes at most, the first time.")
            self._compile_schedule, self._compiling = None, True
            self.learner.compiler.autotune = self._may_autotune and schedule.autotuning_pays

    def _compile(self, interval: WorkInterval) -> None:
        """It goes in small steps, so that a request for a checkpoint or for the run's end need not wait for all."""
        began, self._compile_seconds = time.monotonic(), 0
        while interval and self._compiling:
            with collecting_rarely():
                self._compiling = self._try_to_compile_more()
            self._compile_seconds = time.monotonic() - began
        self.learner.leave_out(self._compile_seconds)

    def _try_to_compile_more(self) -> bool:
        """Returns whether anything is left."""
        if self.learner.compiler.autotune:
            with surviving_failure("compiles without autotuning"):
                return self._compile_more()
            self.learner.compiler.stop_autotuning()
        with surviving_failure():
            return self._compile_more()
        return False

    def _compile_more(self) -> bool:
        self.learner.compile_more()
        return self.learner.can_compile

    def _attach(self, server: Handle, interval: WorkInterval) -> Future:
        rows = self._shards.count_rows(interval) if self._shards else 0
        return server.call(ReplayActor.attach, dataclasses.replace(self.learner.status, sharded_rows=rows))

    def _learn_a_block(self, server: Handle, interval: WorkInterval) -> None:
        if self._queued and not (self._message and is_settled(self._message)):
            self._end_block(server)  # so that no weights are held back while the learner waits
        # An unfetched call would hide its error. The latest may travel on, unless the next message depends on it.
        while len(self._sent) > (0 if self._lockstep else 1):
            interval.wait(self._sent[0])
            self._sent.popleft()
        if shards := self._shards:
            if not shards.pending:
                shards.begin(self._next_message(server, interval), interval)
            message = shards.finish(interval)
            if self._message and is_settled(self._message):  # the shards draw the next block while this one runs
                shards.begin(self._next_message(server, interval), interval)
        else:
            message = self._next_message(server, interval)
        learner = self.learner
        read_metrics = learner.start_block(message)
        read_weights = learner.start_publishing() if learner.should_publish else None
        self._end_block(server)
        self._queued = _QueuedBlock(read_metrics, read_weights)
        if not self.runs_ahead:
            self._end_block(server)

    def _end_block(self, server: Handle) -> None:
        if block := self._queued:
            self._queued = None
            block.read_metrics()
            self._measure_rates()
            self._send(server, block.read_weights() if block.read_weights else None)

    def _next_message(self, server: Handle, interval: WorkInterval) -> Message:
        """The message after it travels while the learner works, unless it has to see this one's priorities."""
        self._message = self._message or server.call(ReplayActor.next_message)
        message: Message = interval.wait(self._message)
        self._message = None if self._lockstep else server.call(ReplayActor.next_message)
        return message

    def _send(self, server: Handle, weights: Weights | None, everything: bool = False) -> None:
        published = self._published(server, weights) if weights else None
        feedback = self.learner.iterator.feedback(everything)
        if self._shards and feedback:
            self._shards.update_priorities(feedback)
            feedback = {}
        if published or feedback:
            self._sent.append(server.call(ReplayActor.publish, published, feedback))

    def _published(self, server: Handle, weights: Weights) -> Published:
        large = sum(array.nbytes for array in weights.arrays.values()) > self._largest_copied
        return Published(weights.version, server.share(weights) if large else weights)

    def _detach(self) -> None:
        self._attached, self._attaching, self._message = False, None, None
        self._sent.clear()
        if self._shards:
            self._shards.pending = None

    def _measure_rates(self) -> None:
        now, steps, updates = time.monotonic(), self.learner.env_steps, self.learner.updates
        if updates == self._rated_updates:
            return
        self._rated_updates = updates
        if self._at_first_update is None:
            self._at_first_update = now, steps, updates
        else:
            then, steps_then, updates_then = self._at_first_update
            self._rates = (steps - steps_then) / (now - then), (updates - updates_then) / (now - then)


def _learner_for(plan: LearnerPlan) -> Learner:
    if plan.config.count == 1:
        return Learner(plan)
    from stampede.learner.ranks.rank import Rank  # which registers operators with torch

    return Rank(plan)

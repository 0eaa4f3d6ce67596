"""All of a run's roles: launching them, and replacing or moving one."""

import contextlib
import functools
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator

from stampede.actors.actor import Actor
from stampede.actors.buffer_holder import BufferHolder
from stampede.actors.evaluator import Evaluator
from stampede.actors.replay_actor import ReplayActor
from stampede.actors.report import Report
from stampede.actors.rpc import Handle, Lost, NotReady
from stampede.actors.server import Server
from stampede.actors.shard import Shard
from stampede.actors.worker import Worker
from stampede.arrays import Arrays
from stampede.errors import RunFailure
from stampede.learner.colocated import ColocatedWorker
from stampede.learner.worker import LearnerWorker
from stampede.replay.sharded import joint_metrics
from stampede.service.dashboard.display import Display
from stampede.service.files.checkpoint_manager import CheckpointManager
from stampede.service.launchers.base import Launcher, Process
from stampede.service.supervision.env_calls import EnvCalls
from stampede.service.supervision.handle import Preparation, WorkerHandle
from stampede.service.supervision.preparations import Preparations
from stampede.service.training.placement import Share
from stampede.service.training.plan import Plan
from stampede.signals import StopRequest

log = logging.getLogger(__name__)

_SHORT_LIFE = 60  # seconds of work


class WorkerGroup:
    def __init__(
        self,
        plan: Plan,
        launcher: Launcher,
        checkpoints: CheckpointManager,
        display: Display,
        start: int = 0,
        env_calls: EnvCalls | None = None,
        inspector: Process | None = None,
    ) -> None:
        """`start` counts the times that the run has been resumed.

        `inspector` is the process that has made the batch which the learner is to play. It becomes the learner.
        """
        self._plan, self._config, self.launcher, self._checkpoints = plan, plan.config, launcher, checkpoints
        self.now, self._polled_at = 0.0, time.monotonic()
        self.env_calls = env_calls or EnvCalls()
        self._prepare = Preparations(plan, checkpoints, display, start, self.env_calls)
        self.leaving = False  # whether the run is ending, so that no role is replaced
        self.restarts: Counter[str] = Counter()  # of `actors`, `learner`, `replay` and `evaluator`
        self.must_move: list[WorkerHandle] = []  # roles on draining nodes that have something to save first

        self.replay: WorkerHandle | None = None
        self.shards: list[WorkerHandle] = []
        self.actors: list[WorkerHandle] = []
        self._shard_metrics: dict[str, dict[str, float]] = {}  # each shard's latest
        if plan.colocated:
            self.learner = self._learner(ColocatedWorker, self._prepare.colocated, inspector)
        else:
            memory, shards = plan.learner.experience.bytes, plan.learner.experience.shards
            prepare = functools.partial(self._prepare.replay, self.actors)
            self.replay = self._server("replay actor", ReplayActor, 0 if shards else memory, prepare)
            for index, lanes in enumerate(shards):
                prepare, own = functools.partial(self._prepare.shard, index), memory * len(lanes) // shards[-1].stop
                self.shards.append(self._server(f"replay shard {index}", Shard, own, prepare))
            self.learner = self._learner(LearnerWorker, self._prepare.learner)
            for index in range(self._config.actors.count or 0):
                prepare = functools.partial(self._prepare.actor, index)
                self.actors.append(self._worker(f"actor {index}", Actor, plan.actor_share, prepare))
        self.evaluator: WorkerHandle | None = None
        if (plan.source or plan.sample) and plan.config.eval.episodes and not plan.config.env.external:
            self.evaluator = self._worker("evaluator", Evaluator, plan.evaluator_share, self._prepare.evaluator)
        self.roles = list(filter(None, [self.replay, *self.shards, self.learner, *self.actors, self.evaluator]))

    def poll(self, stop: StopRequest | None = None) -> None:
        """Waits a moment for results, hands them on, and replaces the roles that are lost."""
        settled = self.launcher.wait([next(iter(role.calls)) for role in self.roles if role.calls])
        self.leaving |= bool(stop and stop.signal)  # a role may have died of the signal that came during the wait
        # Time for which the driver itself was suspended or busy counts against nobody.
        before, self._polled_at = self._polled_at, time.monotonic()
        self.now += min(1, self._polled_at - before)
        for role in self.roles:
            try:
                role.hear(settled)
                self._check_silence(role)
            except Lost as loss:
                if not role.placed and self.launcher.blames_node(role.awaited, loss):
                    self._begin_again(role)
                else:
                    self._replace(role, loss)
            except RunFailure:
                role.end()  # nothing more is asked of it, not even a checkpoint
                raise
        if not self.leaving:
            self._move_misplaced()

    def move(self, role: WorkerHandle) -> None:
        """Has the launcher place the role again. That does not count as a fault."""
        if role.placed:
            log.info(f"The {role.name} leaves the node {role.placed['node']}, which is draining or crowded.")
        self._begin_again(role)

    def holds_buffer(self, role: WorkerHandle) -> bool:
        return role in self._buffer_holders

    def send_env_calls(self) -> None:
        """Sends callbacks' new calls of the environments to every role that plays. Raises if a call has failed."""
        self.env_calls.check()
        for role in [self.learner] if self._plan.colocated else self.actors:
            if role.ready:
                self._prepare.send_new_env_calls(role)

    def compile_actors(self) -> None:
        """For the time in which the learner compiles, and they would only wait. Each does it at most once."""
        for actor in (actor for actor in self.actors if actor.ready):
            actor.compiling = True
            actor.expect(actor.process.call(Actor.compile), functools.partial(_has_compiled, actor))

    def save_buffer(self) -> None:
        """Has the replay buffer written to a checkpoint, from whichever role holds it."""
        save, learner, holders = self._checkpoints.save_replay, self.learner, self._buffer_holders
        if not all(role.ready for role in holders):
            return
        if self.replay:
            save(*(_snapshot(role.process, self._config.faults.silence) for role in holders))
        elif self._plan.saves_buffer:
            learner.expect(learner.process.call(BufferHolder.whole_snapshot), lambda pieces: save(iter(pieces)))

    def ask_replay_for_reports(self, on_report: Callable[[Report], None]) -> None:
        """Asks the replay actor and each shard. A shard's report is passed on with the metrics of the whole buffer."""

        def on_shard_report(name: str, report: Report) -> None:
            self._shard_metrics[name] = report.metrics
            on_report(Report(report.effort, joint_metrics(self._shard_metrics.values())))

        if self.replay and self.replay.ready:
            self.replay.expect(self.replay.process.call(ReplayActor.report), on_report)
        for shard in self.shards:
            if shard.ready and not shard.calls:
                shard.expect(shard.process.call(Shard.report), functools.partial(on_shard_report, shard.name))

    def shards_of_learner(self) -> list[Handle | None]:
        return [shard.process if shard.ready else None for shard in self.shards]

    def shards_of_actor(self, index: int) -> dict[range, Handle] | None:
        """The shards that hold the actor's lanes, as `Actor.work` takes them. None while one is being replaced."""
        experience, own = self._plan.learner.experience, {}
        first, width = index * experience.sizes.width, experience.sizes.width
        for shard, lanes in zip(self.shards, experience.shards, strict=True):
            if lanes.start < first + width and first < lanes.stop:
                own[range(lanes.start - first, lanes.stop - first)] = shard
        return {lanes: shard.process for lanes, shard in own.items()} if all(s.ready for s in own.values()) else None

    @property
    def _buffer_holders(self) -> list[WorkerHandle]:
        return self.shards or [self.replay or self.learner]

    def _server(
        self, name: str, role: type[Server], memory: int, prepare: Callable[[WorkerHandle], Preparation]
    ) -> WorkerHandle:
        return WorkerHandle(name, lambda: self.launcher.launch_server(role, memory), prepare, lambda: self.now)

    def _worker(
        self, name: str, role: type[Worker], share: Share, prepare: Callable[[WorkerHandle], Preparation]
    ) -> WorkerHandle:
        return WorkerHandle(name, lambda: self.launcher.launch_worker(role, share), prepare, lambda: self.now)

    def _learner(
        self, role: type[Worker], prepare: Callable[[WorkerHandle], Preparation], first: Process | None = None
    ) -> WorkerHandle:
        launch = functools.partial(self.launcher.launch_worker, role, self._plan.learner_share)
        if self._config.learner.count == 1:
            return WorkerHandle("learner", launch, prepare, lambda: self.now, first)
        from stampede.service.supervision.ranks import RanksHandle  # which registers operators with torch

        return RanksHandle(self._plan, self.launcher, "learner", launch, prepare, lambda: self.now, first)

    def _move_misplaced(self) -> None:
        """A new actor plays other episodes, so in lockstep none moves merely to gain speed."""
        stateless = {role.process: role for role in (*self.actors, self.evaluator) if role}
        movable = [] if self._config.run.lockstep else [process for process, role in stateless.items() if role.ready]
        misplaced, self.must_move = self.launcher.misplaced(movable), []
        for role in (role for role in self.roles if any(process in misplaced for process in role.processes)):
            if role.process in stateless or not role.ready:
                self.move(role)
            else:
                self.must_move.append(role)

    def _check_silence(self, role: WorkerHandle) -> None:
        config, works = self._config, role.ready and not role.compiling
        key, limit = ("faults.silence", config.faults.silence) if works else ("run.patience", config.run.patience)
        if role.placed and role.seconds_silent > limit:
            raise Lost(f"has not answered for {key}={limit:g} seconds")

    def _replace(self, role: WorkerHandle, loss: Lost) -> None:
        role.losses = 1 + role.losses * (role.seconds_worked < _SHORT_LIFE)
        role.end()
        if self.leaving:
            return
        details = f"\n\n{loss.details}".rstrip()
        allowed = self._config.faults.restarts
        if role.losses > allowed:
            raise RunFailure(f"The {role.name} {loss.what}, and faults.restarts={allowed} are used up.{details}")
        is_new = loss.what == "failed" or role.incarnation == 0  # each traceback is, but not Ray's account of a death
        log.info(f"The {role.name} {loss.what}, and is being replaced.{details if is_new else ''}")
        self.restarts["actors" if role in self.actors else role.name.split()[0]] += 1
        self._begin_again(role)

    def _begin_again(self, role: WorkerHandle) -> None:
        role.end()
        if self.leaving:
            return
        if role in self.actors and self.replay and self.replay.placed:
            index = self.actors.index(role)
            self.replay.expect(self.replay.process.call(ReplayActor.mark_dead, index, role.incarnation))
        role.begin()


def _has_compiled(role: WorkerHandle, _: None) -> None:
    role.compiling = False


def _snapshot(server: Handle, timeout: float) -> Iterator[Arrays]:
    """The replay buffer's pieces, each fetched when it is wanted."""
    try:
        server.call(BufferHolder.begin_snapshot).result(timeout)
        while piece := server.call(BufferHolder.next_piece).result(timeout):
            yield piece
    except NotReady:
        raise RunFailure("the process that holds it does not answer") from None
    finally:
        with contextlib.suppress(Lost):
            server.call(BufferHolder.end_snapshot)

"""The course of a run: work, logs, checkpoints and evaluations, up to its end. No rollout passes through here."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

from stampede.actors.actor import Actor
from stampede.actors.evaluator import Evaluated, Evaluator
from stampede.actors.replay_server import ReplayServer
from stampede.actors.rpc import Handle, Lost, NotReady
from stampede.actors.worker import Worker
from stampede.errors import RunFailure
from stampede.learner.saved import Saved
from stampede.learner.worker import LearnerWorker, Progress
from stampede.service.config.schema import Config
from stampede.service.dashboard.monitor import Monitor
from stampede.service.files.checkpoint_manager import CheckpointManager
from stampede.service.supervision.group import WorkerGroup
from stampede.service.supervision.handle import WorkerHandle
from stampede.tensors import Arrays

_SECONDS_BEFORE_NOTICE = 20  # that a role waits for room
_SECONDS_TO_CLOSE = 5


class Supervisor:
    def __init__(self, config: Config, group: WorkerGroup, checkpoints: CheckpointManager, monitor: Monitor) -> None:
        self._config, self._group = config, group
        self._checkpoints, self._monitor, self._display = checkpoints, monitor, monitor.display
        self._signal: str | None = None
        self._limit: str | None = None  # of time or return, if one was reached
        self._finished: int | None = None  # the learner's incarnation, if it has spent its steps or updates
        self._final: Saved | None = None
        self._moved_at = 0.0
        self._evaluated_updates: int | None = None  # of the weights that were evaluated last
        self._evaluation_steps = 0  # at which the next is due, with `eval.every_steps`
        self._noticed: set[tuple[str, int]] = set()
        self._due = dict.fromkeys(["log", "report", "checkpoint", "evaluation", "video"], 0.0)

    def interrupt(self, signal: str) -> None:
        self._signal = signal

    def run(self) -> tuple[str, str]:
        """Returns the run's status and the reason for it."""
        while not (self._signal or all(role.ready for role in self._group.roles)):
            self._poll()
        if self._signal:
            return "stopped", self._signal
        try:
            self._train()
        except Exception:
            self._rescue()
            raise
        ending = ("finished", self._reached) if self._reached else ("stopped", str(self._signal))
        self._finish(ending)
        return ending

    def _train(self) -> None:
        """Ends with the learner's final checkpoint, unless a signal finds it gone."""
        config, learner, monitor = self._config, self._group.learner, self._monitor
        self._postpone("log", config.run.log_seconds)
        self._postpone("checkpoint", config.checkpoint.every_seconds)
        self._postpone_evaluation(monitor.counters.env_steps)
        monitor.training_began()
        asked = None
        while not (self._final or (self._signal and not learner.ready)):
            if config.run.seconds is not None and monitor.seconds_trained >= config.run.seconds:
                self._limit = self._limit or "run.seconds"
            if not (self._reached or self._signal):
                self._hand_out_work()
            elif learner.ready and asked != learner.incarnation:
                asked = learner.incarnation
                learner.expect(learner.process.call(LearnerWorker.save), self._keep_final)
            if self._is_due("log"):
                self._postpone("log", config.run.log_seconds)
                monitor.log(self._group.launcher.object_store_bytes())
            self._poll()

    def _rescue(self) -> None:
        """Keeps what a sound learner has learnt when another role has failed the run."""
        learner = self._group.learner
        if learner.ready and self._monitor.counters.updates:
            with contextlib.suppress(Exception):  # which must not hide the first failure
                saved = learner.process.call(LearnerWorker.save).result(self._config.faults.silence)
                self._checkpoints.save_learner(saved)

    def _hand_out_work(self) -> None:
        config, group, monitor = self._config, self._group, self._monitor
        replay, learner, evaluator = group.replay, group.learner, group.evaluator
        if learner.ready and self._is_due("checkpoint"):
            self._postpone("checkpoint", config.checkpoint.every_seconds)
            learner.expect(learner.process.call(LearnerWorker.save), self._keep)
        if not replay.ready:
            return
        if not replay.calls and self._is_due("report"):
            self._postpone("report", min(1, config.run.log_seconds))
            replay.expect(replay.process.call(ReplayServer.report), monitor.add_replay)
        self._keep_busy(learner, LearnerWorker.work, self._hear_learner)
        for actor in group.actors:
            self._keep_busy(actor, Actor.work, monitor.add_actor)
        if evaluator and evaluator.ready and not evaluator.calls and self._evaluation_is_due:
            filmed = config.eval.video_seconds is not None and self._is_due("video")
            evaluator.expect(evaluator.process.call(Evaluator.work, replay.process, filmed), self._hear_evaluator)

    def _keep_busy(self, role: WorkerHandle, work: Callable[[Any, Handle], Any], hear: Callable[[Any], None]) -> None:
        while role.ready and len(role.calls) < 2:  # a second interval is always queued, so that it never waits for us
            role.expect(role.process.call(work, self._group.replay.process), hear)

    def _finish(self, ending: tuple[str, str]) -> None:
        """Writes the summary early too: `ray job stop` leaves three seconds, and a large table may need more."""
        group, monitor = self._group, self._monitor
        if self._signal:
            monitor.write_summary(*ending, self._checkpoints.best_return)
        if not self._final:
            self._display.say("The learner was being replaced, so the newest checkpoint is the last periodic one.")
        if self._final and group.replay.ready:
            self._keep_replay()
            group.replay.expect(group.replay.process.call(ReplayServer.report), monitor.add_replay)
        self._hear_out()
        monitor.log(group.launcher.object_store_bytes())
        if self._final and group.evaluator and not self._is_evaluated(self._final):
            self._evaluate_final(group.evaluator, self._final)
        group.leaving = True
        for role in group.roles:
            if role.ready and role not in (group.replay, group.learner):
                role.expect(role.process.call(Worker.close))
        self._hear_out()
        self._checkpoints.finish(self._config.run.patience)

    def _hear_out(self) -> None:
        """Lets the calls under way end, but not for long: all that matters is saved."""
        group = self._group
        deadline = group.now + _SECONDS_TO_CLOSE
        while group.now < deadline and any(role.ready and role.calls for role in group.roles):
            group.poll()

    def _is_evaluated(self, final: Saved) -> bool:
        if self._limit == "run.target_return":
            return True
        return self._evaluated_updates == final.counters.updates and self._config.eval.video_seconds is None

    def _evaluate_final(self, evaluator: WorkerHandle, final: Saved) -> None:
        scored: list[Evaluated] = []
        begun, filmed = None, self._config.eval.video_seconds is not None

        def hear(evaluated: Evaluated | None) -> None:
            self._moved_at = self._group.now
            scored.extend(filter(None, [evaluated]))

        while not (scored or self._signal):
            if evaluator.ready and not evaluator.calls:
                if begun != evaluator.incarnation:
                    begun = evaluator.incarnation
                    self._display.status("evaluating the final policy")
                    evaluator.expect(evaluator.process.call(Evaluator.begin, final.weights, filmed))
                evaluator.expect(evaluator.process.call(Evaluator.work, None, filmed), hear)
            self._poll()
        for evaluated in scored:
            self._record(evaluated)

    @property
    def _reached(self) -> str | None:
        """A learner that is lost before its final checkpoint has to spend its budget again."""
        if self._limit or self._finished != self._group.learner.incarnation:
            return self._limit
        out_of_updates = self._monitor.counters.updates >= (self._config.run.updates or math.inf)
        return "run.updates" if out_of_updates else "run.steps"

    def _hear_learner(self, progress: Progress) -> None:
        if progress.counters[:2] != self._monitor.counters[:2]:
            self._moved_at = self._group.now
        self._monitor.add_learner(progress)
        if progress.finished:
            self._finished = self._group.learner.incarnation

    def _hear_evaluator(self, evaluated: Evaluated | None) -> None:
        if evaluated is None:
            return
        config = self._config
        self._record(evaluated)
        self._postpone_evaluation(max(evaluated.weights.env_steps, self._evaluation_steps))
        if evaluated.video:
            self._postpone("video", config.eval.video_seconds or 0)
        target = config.run.target_return
        if target is not None and evaluated.score.return_mean >= target and not (self._reached or self._signal):
            self._limit = "run.target_return"

    def _record(self, evaluated: Evaluated) -> None:
        self._evaluated_updates = evaluated.weights.updates
        self._checkpoints.save_if_best(evaluated.weights, evaluated.score.return_mean)
        self._monitor.add_evaluation(evaluated)

    def _keep(self, saved: Saved) -> None:
        self._checkpoints.save_learner(saved)
        self._monitor.flush()
        if self._group.replay.ready and self._checkpoints.replay_is_due:
            self._keep_replay()

    def _keep_final(self, saved: Saved) -> None:
        self._final = saved
        self._checkpoints.save_learner(saved)

    def _keep_replay(self) -> None:
        self._checkpoints.save_replay(_snapshot(self._group.replay.process, self._config.faults.silence))

    @property
    def _evaluation_is_due(self) -> bool:
        if self._config.eval.every_steps and self._group.actors:
            return self._monitor.counters.env_steps >= self._evaluation_steps
        return self._is_due("evaluation")

    def _postpone_evaluation(self, steps: int) -> None:
        config = self._config.eval
        self._postpone("evaluation", config.every_seconds)
        if config.every_steps:
            self._evaluation_steps = (steps // config.every_steps + 1) * config.every_steps

    def _is_due(self, chore: str) -> bool:
        return time.monotonic() >= self._due[chore]

    def _postpone(self, chore: str, seconds: float) -> None:
        self._due[chore] = time.monotonic() + seconds

    def _poll(self) -> None:
        """Also fails a run in which nothing moves."""
        group, patience = self._group, self._config.run.patience
        group.leaving = bool(self._signal)
        try:
            group.poll()
        finally:
            places = {role.name: role.placed | {"ready": role.ready} for role in group.roles if role.placed}
            self._monitor.add_roles(places, group.restarts)
        homeless = [role for role in group.roles if role.calls and not role.placed]
        for role in homeless:
            if role.seconds_silent > _SECONDS_BEFORE_NOTICE and (role.name, role.incarnation) not in self._noticed:
                self._noticed.add((role.name, role.incarnation))
                self._display.say(f"The {role.name} is slow to start, or waiting for room in the cluster.")
        if any(role.placed and not role.ready for role in group.roles):  # a role that starts has its own bound
            self._moved_at = group.now
        if group.now > self._moved_at + patience:
            cause = f": the cluster has no room for the {homeless[0].name}" if homeless else ""
            raise RunFailure(f"Training has made no progress for run.patience={patience:g} seconds{cause}.")


def _snapshot(server: Handle, timeout: float) -> Iterator[Arrays]:
    """The replay table's pieces, each fetched when it is wanted."""
    try:
        server.call(ReplayServer.begin_snapshot).result(timeout)
        while piece := server.call(ReplayServer.next_piece).result(timeout):
            yield piece
    except NotReady:
        raise RunFailure("the replay actor does not answer") from None
    finally:
        with contextlib.suppress(Lost):
            server.call(ReplayServer.end_snapshot)

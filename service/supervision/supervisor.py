"""The course of a run: work, logs, checkpoints and evaluations, up to its end."""

import contextlib
import logging
import math
import time
from collections.abc import Callable
from typing import Any

from stampede.actors.actor import Actor
from stampede.actors.evaluator import Evaluated
from stampede.actors.report import Report
from stampede.actors.rpc import Handle
from stampede.actors.worker import Worker
from stampede.envs.steps.costs import excess_over
from stampede.errors import RunFailure
from stampede.estimation.estimate import Estimate
from stampede.learner.saved import Counters, Saved
from stampede.learner.worker import LearnerWorker, Progress
from stampede.service.callbacks import Callbacks
from stampede.service.config.schema import Config
from stampede.service.dashboard.monitor import Monitor
from stampede.service.files.checkpoint_manager import CheckpointManager
from stampede.service.supervision.evacuation import Evacuation
from stampede.service.supervision.evaluations import EvaluationSchedule
from stampede.service.supervision.group import WorkerGroup
from stampede.service.supervision.handle import WorkerHandle
from stampede.signals import StopRequest

log = logging.getLogger(__name__)

_SECONDS_BEFORE_NOTICE = 20  # for which a role may wait for its process in silence
_SECONDS_TO_CLOSE = 5
_FEW_CPUS = 4  # so many CPUs may stay idle without a notice
_TARGETS = ("run.target_return", "run.target_objective")


class Supervisor:
    def __init__(
        self,
        config: Config,
        group: WorkerGroup,
        checkpoints: CheckpointManager,
        monitor: Monitor,
        stop: StopRequest,
        callbacks: Callbacks,
        schedule: Callable[..., EvaluationSchedule] = EvaluationSchedule,
    ) -> None:
        self._config, self._group, self._stop = config, group, stop
        self._checkpoints, self._monitor, self._display = checkpoints, monitor, monitor.display
        self._callbacks, self._announced = callbacks, checkpoints.written
        self._limit: str | None = None  # the key of the time limit or target, once it is reached
        self._finished: int | None = None  # the learner's incarnation, if it has spent its steps or updates
        self._final: Saved | None = None
        self._progress_at = 0.0
        self._evaluations = schedule(config.eval, group, self._on_evaluation)
        self._evaluations.rungs = checkpoints.ladder.highest
        self._evacuation = Evacuation(group, checkpoints, self._save)
        self._noticed: set[tuple[str, int]] = set()
        self._due = dict.fromkeys(["log", "report", "checkpoint"], 0.0)

    def run(self) -> tuple[str, str]:
        """Returns the run's status and the reason for it."""
        while not (self._signal or all(role.ready for role in self._group.roles)):
            self._poll()
        if self._signal:
            return "stopped", self._signal
        try:
            self._train()
        except (Exception, SystemExit):
            self._save_after_failure()
            raise
        ending = ("finished", self._reached) if self._reached else ("stopped", str(self._stopped))
        self._finish(ending)
        if self._reached and self._final and not self._has_learnt(self._final.counters):
            raise RunFailure(
                f"The run reached {self._reached} after {self._final.counters.env_steps:,} steps, before its first "
                f"update, so it has no policy. Resume it with a higher {self._reached}."
            )
        return ending

    def _train(self) -> None:
        """Trains until the learner's final checkpoint has arrived, or a signal comes while there is no learner."""
        config, learner, monitor = self._config, self._group.learner, self._monitor
        self._postpone("log", config.run.log_seconds)
        self._postpone("checkpoint", config.checkpoint.every_seconds)
        self._evaluations.postpone(monitor.counters.env_steps)
        if (best := self._checkpoints.best) and best.updates == 0 and not config.run.init_from:
            self._checkpoints.forget_best()  # an earlier release evaluated random networks too
        if (former := self._checkpoints.former_best) or (config.run.init_from and not self._checkpoints.saved):
            self._evaluations.begin_with(former)
        monitor.training_began()
        asked = None
        while not (self._final or (self._signal and not learner.ready)):
            if config.run.seconds is not None and monitor.seconds_trained >= config.run.seconds:
                self._limit = self._limit or "run.seconds"
            self._group.send_env_calls()
            self._announce_checkpoint()
            if not (self._reached or self._stopped):
                self._hand_out_work()
            elif learner.ready and asked != learner.incarnation:
                asked = learner.incarnation
                learner.expect(learner.process.call(LearnerWorker.save), self._on_final_checkpoint)
            if self._is_due("log"):
                self._postpone("log", config.run.log_seconds)
                monitor.log(self._group.launcher.object_store_bytes())
                self._announce_idle_cpus()
            self._poll()

    def _save_after_failure(self) -> None:
        """Keeps what a sound learner has learnt when another role has failed the run."""
        learner, newest = self._group.learner, self._checkpoints.saved
        kept = newest.counters if newest else Counters()
        if learner.ready and self._monitor.counters.steps_and_updates != kept.steps_and_updates:
            with contextlib.suppress(Exception):  # a second failure must not hide the first
                saved = learner.process.call(LearnerWorker.save).result(self._config.faults.silence)
                self._save(saved)

    def _hand_out_work(self) -> None:
        config, group, monitor = self._config, self._group, self._monitor
        replay, learner = group.replay, group.learner
        if learner.ready and self._is_due("checkpoint"):
            self._postpone("checkpoint", config.checkpoint.every_seconds)
            learner.expect(learner.process.call(LearnerWorker.save), self._on_checkpoint)
        if config.constraints:
            self._evaluations.hasten(monitor.progress)
        if self._has_learnt(monitor.counters):
            self._evaluations.begin_if_due(monitor.counters.env_steps)
        self._evaluations.go_on()
        self._evacuation.go_on()
        if replay and not replay.ready:
            return
        # Roles that take turns would only delay the score, which may end the run. Copies in processes step at once.
        take_turns = config.run.backend == "local" and not config.actors.processes
        if take_turns and self._evaluations.is_scoring_new_weights(monitor.counters.updates):
            self._progress_at = max(self._progress_at, self._evaluations.heard_at)
            return
        if replay and not replay.calls and self._is_due("report"):
            self._postpone("report", min(1, config.run.log_seconds))
            group.ask_replay_for_reports(monitor.add_replay)
        self._keep_busy(learner, LearnerWorker.work, group.shards_of_learner(), self._on_learner_report)
        for index, actor in enumerate(group.actors):
            if (shards := group.shards_of_actor(index)) is not None:
                self._keep_busy(actor, Actor.work, shards, self._on_actor_report)

    def _keep_busy(
        self, role: WorkerHandle, work: Callable[[Any, Handle, Any], Any], shards: Any, on_report: Callable[[Any], None]
    ) -> None:
        """A second interval is always queued, so that the role never waits for the driver."""
        server: Any = self._group.replay and self._group.replay.process
        while role.ready and list(role.calls.values()).count(on_report) < 2:
            role.expect(role.process.call(work, server, shards), on_report)

    def _finish(self, ending: tuple[str, str]) -> None:
        """Writes the summary early too: `ray job stop` leaves three seconds, and a large buffer may need more."""
        group, monitor = self._group, self._monitor
        if self._signal:
            monitor.write_summary(*ending, self._checkpoints.best_on_disk)
        if not self._final:
            log.info("The learner was being replaced, so the newest checkpoint is the last periodic one.")
        if self._final:
            group.save_buffer()
            group.ask_replay_for_reports(monitor.add_replay)
        self._await_calls()
        monitor.log(group.launcher.object_store_bytes())
        needs_score = self._evaluations.evaluates and self._limit not in _TARGETS
        if self._final and needs_score and self._has_learnt(self._final.counters):
            self._evaluate_final(self._final)
        group.send_env_calls()  # callbacks may have made calls for the last rows, which are saved only if they work
        group.leaving = True
        for role in group.roles:
            if role.ready and role not in (group.replay, *group.shards):
                role.expect(role.process.call(Worker.close))
        self._await_calls()
        self._callbacks.calls.check()
        self._callbacks.save(self._checkpoints.writer)  # their state after the last rows of metrics
        self._checkpoints.finish(self._config.run.patience, hurry=bool(self._signal))
        self._announce_checkpoint()

    def _await_calls(self) -> None:
        """Gives the calls that are under way a few seconds to end."""
        group = self._group
        deadline = group.now + _SECONDS_TO_CLOSE
        while group.now < deadline and any(role.ready and role.calls for role in group.roles):
            group.poll()

    def _evaluate_final(self, final: Saved) -> None:
        if self._evaluations.pending is self._checkpoints.former_best:  # or the final policy would replace it
            self._await_evaluation("the earlier best policy")
        self._evaluations.begin_final(final)
        self._await_evaluation("the final policy")

    def _await_evaluation(self, of: str) -> None:
        if self._evaluations.pending and not self._signal:
            self._display.status(f"evaluating {of}")
        while self._evaluations.pending and not self._signal:
            self._evaluations.go_on(is_last=True)
            self._progress_at = max(self._progress_at, self._evaluations.heard_at)
            self._poll()

    @property
    def _signal(self) -> str | None:
        return self._stop.signal

    @property
    def _stopped(self) -> str | None:
        return self._signal or self._callbacks.run.stop_reason

    @property
    def _reached(self) -> str | None:
        """The key of the limit that ends the run. A learner that is lost before its final checkpoint must go on."""
        if self._limit or self._finished != self._group.learner.incarnation:
            return self._limit
        out_of_updates = self._monitor.counters.updates >= (self._config.run.updates or math.inf)
        return "run.updates" if out_of_updates else "run.steps"

    def _has_learnt(self, counters: Counters) -> bool:
        """A random network is never evaluated, so that it cannot be the best policy or reach a target."""
        return counters.updates > 0 or bool(self._config.run.init_from)

    def _on_learner_report(self, progress: Progress) -> None:
        if progress.counters.steps_and_updates != self._monitor.counters.steps_and_updates:
            self._progress_at = self._group.now
        self._monitor.add_learner(progress)
        self._group.learner.compiling = progress.is_compiling
        if progress.is_compiling:
            self._group.compile_actors()
        if progress.finished:
            self._finished = self._group.learner.incarnation

    def _on_actor_report(self, report: Report) -> None:
        if report.mid_chunk:  # slow environments, whose steps the learner has yet to see
            self._progress_at = self._group.now
        self._monitor.add_actor(report)

    def _on_evaluation(self, saved: Saved, evaluated: Evaluated) -> None:
        run, score, objective = self._config.run, evaluated.score, self._checkpoints.objective
        if not self._has_learnt(saved.counters):  # a learner that was replaced has started over
            return
        if isinstance(score, Estimate):  # too unsure to pick the best policy by
            self._monitor.add_estimate(score, evaluated.weights)
            return
        result = objective.result_of(score, evaluated.weights)
        if result and self._checkpoints.save_if_best(saved, result):
            self._callbacks.save(self._checkpoints.writer, which="best")
        if result and score.rating is not None:
            self._checkpoints.ladder.offer(evaluated.weights, result)
        if not (self._reached or self._stopped or excess_over(objective.limits, score.costs)):
            if run.target_return is not None and score.return_mean >= run.target_return:
                self._limit = "run.target_return"
            elif result and objective.reaches(result.objective, run.target_objective):
                self._limit = "run.target_objective"
        self._monitor.add_evaluation(score, evaluated.weights, result, evaluated.video)

    def _on_checkpoint(self, saved: Saved) -> None:
        self._save(saved)
        self._monitor.flush()
        if self._checkpoints.replay_is_due:
            self._group.save_buffer()

    def _on_final_checkpoint(self, saved: Saved) -> None:
        self._final = saved
        self._save(saved)

    def _save(self, saved: Saved) -> None:
        self._checkpoints.save_learner(saved)
        self._callbacks.save(self._checkpoints.writer)

    def _announce_checkpoint(self) -> None:
        if self._checkpoints.written is not self._announced and not self._checkpoints.writer.busy:
            self._announced = self._checkpoints.written
            self._callbacks.on_checkpoint()

    def _announce_waiting(self, roles: list[WorkerHandle]) -> None:
        new = [role for role in roles if (role.name, role.incarnation) not in self._noticed]
        if any(role.seconds_silent > _SECONDS_BEFORE_NOTICE for role in new):
            self._noticed |= {(role.name, role.incarnation) for role in new}
            others = f" and {len(new) - 1} more" * (len(new) > 1)
            log.info(f"Waiting for the {new[0].name}{others} to start. The machine may be busy, or the cluster full.")

    def _announce_idle_cpus(self) -> None:
        busy, available = self._group.launcher.cpus()
        if self._group.actors and available - busy > max(busy, _FEW_CPUS):
            log.info(
                f"The run can use only about {math.ceil(busy)} of the {available:.0f} free CPUs. If the actors limit "
                "it, stop it and resume it with a higher actors.total_envs or actors.count.",
                extra={"topic": "idle CPUs"},
            )

    def _is_due(self, chore: str) -> bool:
        return time.monotonic() >= self._due[chore]

    def _postpone(self, chore: str, seconds: float) -> None:
        self._due[chore] = time.monotonic() + seconds

    def _poll(self) -> None:
        """Lets the roles work for a moment, notes where they are, and fails a run that makes no progress."""
        group, patience = self._group, self._config.run.patience
        try:
            group.poll(self._stop)
        finally:
            places = {role.name: role.placed | {"ready": role.ready} for role in group.roles if role.placed}
            self._monitor.add_roles(places, group.restarts)
        unscheduled = [role for role in group.roles if role.calls and not role.placed]
        self._announce_waiting(unscheduled)
        if any(role.placed and not role.ready for role in group.roles):  # the group limits the time of a start
            self._progress_at = group.now
        if group.now > self._progress_at + patience:
            cause = f": the cluster has no room for the {unscheduled[0].name}" if unscheduled else ""
            raise RunFailure(f"Training has made no progress for run.patience={patience:g} seconds{cause}.")

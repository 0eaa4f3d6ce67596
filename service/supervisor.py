"""Starting a run's roles on Ray, keeping them at work, and stopping them. No rollout passes through here."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any

import ray

from actors.chunks import DATASET, Chunk
from actors.evaluation import Score
from actors.policies.weights import Weights
from actors.remote import Actor, Evaluator
from actors.replay.exchange import Exchange, Published
from actors.seeds import derive_seed
from learner.remote import LearnerShell, Progress
from service.calls import Calls
from service.display import Display
from service.journal import Journal
from service.placement import Share
from service.plan import Plan


class Supervisor:
    def __init__(self, plan: Plan, journal: Journal, display: Display) -> None:
        self._plan, self._config, self._journal, self._display = plan, plan.config, journal, display
        self._calls = Calls(plan.config.run.patience)
        self._limit: str | None = None  # the one that was reached
        self._signal: str | None = None
        self._next_evaluation = math.inf

    def interrupt(self, signal: str) -> None:
        self._signal = signal

    def run(self) -> tuple[str, str]:
        """Returns the run's status and the reason for it."""
        self._start()
        self._pour_dataset()
        if not self._signal:
            self._train()
            self._finish()
        return ("finished", self._limit) if self._limit else ("stopped", str(self._signal))

    def _start(self) -> None:
        plan, actors = self._plan, self._config.actors
        self._exchange = _launch(Exchange, Share(), actors.envs * actors.chunk, self._config.run.steps)
        self._learner = _launch(LearnerShell, plan.learner_share)
        self._actors = {f"actor {index}": _launch(Actor, plan.actor_share) for index in range(actors.count or 0)}
        self._evaluator: Any = _launch(Evaluator, Share()) if plan.source else None

        def announce(feed: str) -> None:
            self._display.say(f"The learner ({self._config.learner.device}) draws from {feed}.")

        self._calls.add("learner", self._learner.start.remote(plan.learner, self._exchange), announce)
        for index, (role, actor) in enumerate(self._actors.items()):
            self._calls.add(role, actor.start.remote(plan.make_collector(index), self._exchange))
        if self._evaluator:
            self._calls.add("evaluator", self._evaluator.start.remote(plan.make_evaluation()))
        while self._calls and not self._signal:
            self._calls.poll()

    def _pour_dataset(self) -> None:
        """Each piece is dropped here once the replay actor has it."""
        dataset, poured = self._plan.dataset, 0
        while dataset and dataset.pieces and not self._signal:
            rows = dataset.pieces.popleft()
            self._calls.add("replay actor", self._exchange.pour.remote(Chunk(DATASET, 0, 0, rows)))
            self._drain()
            self._display.count("loading rows", poured := poured + len(rows["step"]), dataset.rows)

    def _train(self) -> None:
        config, began = self._config, time.monotonic()
        self._journal.training_began()
        for _ in range(2):  # a second shift is always queued, so that no role waits for the driver
            self._keep_working("learner", self._learner, self._hear_learner)
            for role, actor in self._actors.items():
                self._keep_working(role, actor, self._journal.add_actor)

        next_log, next_save = began + config.run.log_seconds, began + config.checkpoint.every_seconds
        self._next_evaluation = began + config.eval.every_seconds if self._evaluator else math.inf
        while not self._stopping:
            self._calls.poll()
            now = time.monotonic()
            if now >= next_log:
                next_log = now + config.run.log_seconds
                self._calls.add("replay actor", self._exchange.metrics.remote(), self._log)
            if now >= next_save:
                next_save = now + config.checkpoint.every_seconds
                self._with_published(functools.partial(self._journal.save, "latest"))
            if now >= self._next_evaluation:
                self._next_evaluation = math.inf
                self._with_published(self._evaluate_beside)
            if config.run.seconds is not None and now >= began + config.run.seconds:
                self._limit = self._limit or "run.seconds"

    def _finish(self) -> None:
        """Saves the final policy, lets the shifts end, and evaluates unless the run is in a hurry."""
        final: list[Weights] = []

        def keep(weights: Weights) -> None:
            final.append(weights)
            self._journal.save("latest", weights)

        self._calls.add("learner", self._learner.final_weights.remote(), keep)
        self._drain()
        self._calls.add("replay actor", self._exchange.metrics.remote(), self._log)
        if self._evaluator and self._limit != "run.target_return" and not self._signal:
            self._display.status("evaluating the final policy")
            self._evaluate(final[0], wanted=lambda: not self._signal)
        self._drain()
        for role, handle in {**self._actors, "evaluator": self._evaluator}.items():
            if handle:
                self._calls.add(role, handle.close.remote())
        self._drain()

    @property
    def _stopping(self) -> bool:
        return bool(self._limit or self._signal)

    def _keep_working(self, role: str, handle: Any, hear: Callable[[Any], None]) -> None:
        def shift_ended(report: Any) -> None:
            hear(report)
            if not self._stopping:
                self._keep_working(role, handle, hear)

        self._calls.add(role, handle.work.remote(), shift_ended)

    def _hear_learner(self, progress: Progress) -> None:
        self._journal.add_learner(progress)
        if progress.finished and not self._limit:
            self._limit = "run.updates" if progress.updates == self._config.run.updates else "run.steps"

    def _log(self, replay_metrics: dict[str, float]) -> None:
        self._journal.add("replay", replay_metrics)
        self._journal.log()

    def _with_published(self, use: Callable[[Weights], None]) -> None:
        def arrived(published: Published) -> None:
            self._calls.add("learner", published.parcel, use)

        self._calls.add("replay actor", self._exchange.weights.remote(), arrived)

    def _evaluate_beside(self, weights: Weights) -> None:
        self._evaluate(weights, wanted=lambda: not self._stopping)

    def _evaluate(self, weights: Weights, wanted: Callable[[], bool]) -> None:
        """Goes on, shift by shift, until there is a score or it is no longer `wanted`."""

        def shift_ended(score: Score | None) -> None:
            if score is None:
                if wanted():
                    self._calls.add("evaluator", self._evaluator.work.remote(), shift_ended)
                return
            self._journal.add_evaluation(score, weights)
            self._next_evaluation = time.monotonic() + self._config.eval.every_seconds
            target = self._config.run.target_return
            if target is not None and score.return_mean >= target and not self._stopping:
                self._limit = "run.target_return"

        seed = derive_seed(self._config.seed, "evaluator", weights.version)
        self._calls.add("evaluator", self._evaluator.begin.remote(weights, seed), shift_ended)

    def _drain(self) -> None:
        while self._calls:
            self._calls.poll()


def _launch(role: type, share: Share, *args: Any) -> Any:
    return ray.remote(role).options(num_cpus=share.cpus, num_gpus=share.gpus).remote(*args)

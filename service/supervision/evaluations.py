"""When a run's policy is evaluated. What is scored is always a whole checkpoint, so that the best can be trained on."""

import functools
import time
from collections.abc import Callable, Sequence

from stampede.actors.config import EvalConfig
from stampede.actors.evaluator import Evaluated, Evaluator
from stampede.actors.matches import Rung
from stampede.actors.score import Score
from stampede.learner.saved import Saved
from stampede.learner.worker import LearnerWorker
from stampede.service.supervision.group import WorkerGroup

_LATE, _LATE_INTERVAL = 0.75, 0.025  # shares of the budget


class EvaluationSchedule:
    """`on_result` gets each result with its checkpoint."""

    _RESERVED = 2  # evaluations that must still fit into `eval.share`: the next one, and the final one

    def __init__(self, config: EvalConfig, group: WorkerGroup, on_result: Callable[[Saved, Evaluated], None]) -> None:
        self._config, self._group, self._on_result = config, group, on_result
        self._plays = group.actors or not group.replay  # an offline run takes no steps
        self.pending: Saved | None = None  # the checkpoint that is being evaluated
        self.rungs: Sequence[Rung] = ()  # the earlier policies that it plays against, for a rating
        self._scored_updates: int | None = None
        self._asked: int | None = None  # the learner's incarnation, while its checkpoint is on the way
        self._begun: int | None = None  # the evaluator's incarnation, once it has the pending weights
        self._due_at = self._due_steps = self._film_at = 0.0
        self._hastened_at = _LATE
        self._steps_spent = self._steps_of_latest = 0.0  # by evaluations since this start of the run
        self._first_steps: int | None = None  # that training had taken at that start

    @property
    def evaluates(self) -> bool:
        return self._group.evaluator is not None

    @property
    def heard_at(self) -> float:
        """When the evaluation last made progress."""
        return self._group.evaluator.heard_at if self._group.evaluator else 0

    @property
    def _has_evaluator(self) -> bool:
        return bool(self._group.evaluator and self._group.evaluator.ready)

    def is_scoring_new_weights(self, updates: int) -> bool:
        """Whether the evaluator is at work, and the learner has moved on since its last score.

        Evaluations that clients play do not count, since those clients also wait for the actor.
        """
        under_way = self.pending is not None or self._asked == self._group.learner.incarnation
        return self._group.evaluator is not None and under_way and updates != self._scored_updates

    def postpone(self, env_steps: float) -> None:
        self._due_at = time.monotonic() + self._config.every_seconds
        if every := self._config.every_steps:
            self._due_steps = (max(env_steps, self._due_steps) // every + 1) * every

    def begin_with(self, saved: Saved | None) -> None:
        """The first evaluation is of `saved`, or else of the learner's weights before any update."""
        self._due_at = self._due_steps = 0
        self._begin(saved)

    def hasten(self, progress: float) -> None:
        """Evaluates often late in a run with limits. Its policies hover near them, so it needs a choice."""
        if progress >= self._hastened_at:
            self._due_at, self._hastened_at = 0, progress + _LATE_INTERVAL

    def begin_if_due(self, env_steps: int) -> None:
        learner = self._group.learner
        by_steps = self._config.every_steps and self._plays
        due = (
            env_steps >= self._due_steps if by_steps else time.monotonic() >= self._due_at and self._affords(env_steps)
        )
        free = self._has_evaluator and not self.pending and self._asked != learner.incarnation
        if due and free and learner.ready:
            self._asked = learner.incarnation
            learner.expect(learner.process.call(LearnerWorker.save), self._begin)

    def begin_final(self, final: Saved) -> None:
        """Evaluates the final checkpoint, unless its weights have just been scored and need no video."""
        self._film_at = 0
        known = self._scored_updates == final.counters.updates and self._config.video_seconds is None
        self._begin(None if known else final)

    def go_on(self, is_last: bool = False) -> None:
        """Asks the evaluator for its next interval of work. An evaluator that has been replaced starts over.

        An evaluation `is_last` once training has ended.
        """
        evaluator, saved = self._group.evaluator, self.pending
        if saved and evaluator and evaluator.ready and not evaluator.calls:
            if self._begun != evaluator.incarnation:
                self._begun = evaluator.incarnation
                filmed = self._config.video_seconds is not None and time.monotonic() >= self._film_at
                evaluator.expect(evaluator.process.call(Evaluator.begin, saved.weights, filmed, list(self.rungs)))
            evaluator.expect(evaluator.process.call(Evaluator.work), functools.partial(self._end, saved))

    def _affords(self, env_steps: int) -> bool:
        """Whether evaluation stays within its share of all steps."""
        self._first_steps = env_steps if self._first_steps is None else self._first_steps
        share, spent = self._config.share or 1, self._steps_spent + self._RESERVED * self._steps_of_latest
        return not self._plays or spent <= share * (spent + env_steps - self._first_steps)

    def _begin(self, saved: Saved | None) -> None:
        self.pending, self._asked, self._begun = saved, None, None

    def _end(self, saved: Saved, evaluated: Evaluated | None) -> None:
        if evaluated:
            self.pending = None if saved is self.pending else self.pending
            self._scored_updates = saved.counters.updates
            self.postpone(saved.counters.env_steps)
            if isinstance(score := evaluated.score, Score):
                self._steps_of_latest = max(evaluated.steps, score.episodes * score.length_mean)
                self._steps_spent += self._steps_of_latest
            if evaluated.video:
                self._film_at = time.monotonic() + (self._config.video_seconds or 0)
            self._on_result(saved, evaluated)

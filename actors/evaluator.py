"""The evaluator's loop: take the newest weights, and score them over as many intervals as that needs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from stampede.actors.evaluation import Evaluation, Score
from stampede.actors.replay_server import ReplayServer
from stampede.actors.rpc import Handle
from stampede.actors.worker import Worker
from stampede.policies.weights import Weights


@dataclass(frozen=True)
class Evaluated:
    weights: Weights
    score: Score
    video: bytes | None  # MP4


class Evaluator(Worker):
    def start(self, make_evaluation: Callable[[], Evaluation], seed: Callable[[int], int]) -> None:
        """`seed` gives the episodes for a version of the weights."""
        self._evaluation, self._seed = make_evaluation(), seed
        self._resources.callback(self._evaluation.close)
        self._steps: Iterator[Evaluated | None] | None = None

    def begin(self, weights: Weights, filmed: bool) -> None:
        """Drops any unfinished evaluation for one of these weights."""
        self._steps = self._evaluate(weights, filmed)

    def work(self, server: Handle | None, filmed: bool) -> Evaluated | None:
        """Goes on with an evaluation, or begins one of the newest weights. None if it needs another interval."""
        with self._interval(server) as interval:
            if server and self._steps is None:
                if published := interval.wait(server.call(ReplayServer.weights)):
                    self.begin(interval.fetch(published), filmed)
                else:  # the learner has yet to attach
                    interval.sit_out()
            while self._steps and interval:
                if evaluated := next(self._steps):
                    self._steps = None
                    return evaluated
        return None

    def _evaluate(self, weights: Weights, filmed: bool) -> Iterator[Evaluated | None]:
        evaluation, seed = self._evaluation, self._seed(weights.version)
        weights.copy_into(evaluation.policy)
        score = yield from evaluation.play(seed)
        video = (yield from evaluation.film(seed)) if filmed else None
        yield Evaluated(weights, score, video)

"""The evaluator's loop: score the weights that it is given, over as many intervals as that needs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from stampede.actors.estimation import Estimation
from stampede.actors.evaluation import Evaluation
from stampede.actors.matches import Matches, Rung
from stampede.actors.score import Score
from stampede.actors.worker import Worker
from stampede.estimation.estimate import Estimate
from stampede.policies.weights import Weights


@dataclass(frozen=True)
class Evaluated:
    weights: Weights
    score: Score | Estimate
    video: bytes | None  # MP4
    steps: int = 0  # that it took, if they were counted


class Evaluator(Worker):
    def start(self, make_evaluation: Callable[[], Evaluation | Estimation], seed: Callable[[int], int]) -> None:
        """`seed` gives the episodes for the weights after a number of updates."""
        self._evaluation, self._seed = make_evaluation(), seed
        self._resources.callback(self._evaluation.close)

    def begin(self, weights: Weights, filmed: bool, rungs: Sequence[Rung] = ()) -> None:
        """Drops any unfinished evaluation for one of these weights. In a game, they are rated against the `rungs`."""
        if isinstance(self._evaluation, Matches):
            self._evaluation.rungs = rungs
        self._steps = self._evaluate(weights, filmed)

    def work(self) -> Evaluated | None:
        """Goes on with the evaluation. None if it needs another interval."""
        with self._interval(None) as interval:
            while interval:
                if evaluated := next(self._steps):
                    return evaluated
        return None

    def _evaluate(self, weights: Weights, filmed: bool) -> Iterator[Evaluated | None]:
        evaluation, seed = self._evaluation, self._seed(weights.updates)
        weights.copy_into(evaluation.policy)
        score = yield from evaluation.play(seed)
        video = (yield from evaluation.film(seed)) if filmed and isinstance(evaluation, Evaluation) else None
        yield Evaluated(weights, score, video, evaluation.count_steps() if isinstance(evaluation, Evaluation) else 0)

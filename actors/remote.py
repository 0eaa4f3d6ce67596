"""The Ray shells of the actor and the evaluator."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import ray

from actors.chunks import Chunk
from actors.collector import Collector
from actors.evaluation import Evaluation, Score
from actors.policies.weights import Weights
from actors.replay.exchange import Turn
from actors.report import SHIFT_SECONDS, Report


class Actor:
    def start(self, make_collector: Callable[[], Collector], exchange: Any) -> None:
        self._collector, self._exchange = make_collector(), exchange
        self._turn: Any = None

    def work(self) -> Report:
        collector, end = self._collector, time.monotonic() + SHIFT_SECONDS
        self._turn = self._turn or self._ask(None)
        while time.monotonic() < end:
            turn: Turn | None = ray.get(self._turn)
            if turn and turn.weights:
                collector.acting.load(ray.get(turn.weights.parcel))
            self._turn = self._ask(collector.collect() if turn else None)
        episodes = [(episode.score, episode.length) for episode in collector.take_episodes()]
        return Report(collector.metrics(), episodes)

    def close(self) -> None:
        self._collector.close()

    def _ask(self, chunk: Chunk | None) -> Any:
        return self._exchange.next_turn.remote(self._collector.index, self._collector.acting.version, chunk)


class Evaluator:
    def start(self, make_evaluation: Callable[[], Evaluation]) -> None:
        self._evaluation = make_evaluation()

    def begin(self, weights: Weights, seed: int) -> Score | None:
        """Drops any unfinished evaluation and works a first shift on this one."""
        weights.copy_into(self._evaluation.policy)
        self._steps: Iterator[Score | None] = self._evaluation.play(seed)
        return self.work()

    def work(self) -> Score | None:
        """None if the evaluation needs another shift."""
        end = time.monotonic() + SHIFT_SECONDS
        return next(score for score in self._steps if score or time.monotonic() > end)

    def close(self) -> None:
        self._evaluation.close()

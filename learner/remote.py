"""The Ray shell of the learner."""

import time
from dataclasses import dataclass, field
from typing import Any

import ray

from actors.policies.weights import Weights
from actors.replay.exchange import Published
from actors.report import SHIFT_SECONDS
from learner.learner import Learner, LearnerPlan


@dataclass(frozen=True)
class Progress:
    env_steps: int = 0
    updates: int = 0
    skipped: int = 0
    finished: bool = False
    metrics: dict[str, float] = field(default_factory=dict)
    rates: tuple[float, float] = (0, 0)  # steps and updates a second since the first update


class LearnerShell:
    def start(self, plan: LearnerPlan, exchange: Any) -> str:
        self._learner, self._exchange = Learner(plan), exchange
        ray.get(exchange.open.remote(self._learner.feed.make_store))
        self._sent = self._send()
        ray.get(self._sent)
        self._delivery: Any = None
        self._warm: tuple[float, int, int] | None = None
        self._rates = (0.0, 0.0)
        return self._learner.feed.description

    def work(self) -> Progress:
        learner, end = self._learner, time.monotonic() + SHIFT_SECONDS
        self._delivery = self._delivery or self._exchange.next_delivery.remote()
        while time.monotonic() < end and not learner.finished:
            delivery, _ = ray.get([self._delivery, self._sent])  # an unfetched call would hide its error
            self._delivery = self._exchange.next_delivery.remote()  # travels while this block runs
            before = learner.updates
            learner.learn(delivery)
            self._sent = self._send() or self._sent
            if learner.updates > before:
                self._measure()
        return Progress(
            learner.env_steps,
            learner.updates,
            learner.skipped,
            learner.finished,
            learner.take_metrics(),
            self._rates,
        )

    def final_weights(self) -> Weights:
        return self._learner.publish()

    def _send(self) -> Any:
        learner, published = self._learner, None
        if learner.has_news:
            weights = learner.publish()
            published = Published(weights.version, ray.put(weights))
        feedback = learner.feed.feedback()
        return self._exchange.publish.remote(published, feedback) if published or feedback else None

    def _measure(self) -> None:
        now, steps, updates = time.monotonic(), self._learner.env_steps, self._learner.updates
        if self._warm is None:
            self._warm = now, steps, updates
        else:
            seconds = now - self._warm[0]
            self._rates = (steps - self._warm[1]) / seconds, (updates - self._warm[2]) / seconds

"""What a server tells Prometheus."""

import contextlib

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector, Summary

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5, 10)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Histogram(
            "stampede_request_seconds", "Time to answer.", ["route", "status"], registry=registry, buckets=_SECONDS
        )
        self.version = Info("stampede_policy", "The version that new episodes get.", registry=registry)
        self.rewards = Summary("stampede_rewards", "The rewards that clients have reported.", registry=registry)
        self.episodes = Gauge("stampede_running_episodes", "Episodes that have not ended.", registry=registry)
        self.forgotten = Gauge("stampede_forgotten_episodes", "Those dropped to make room.", registry=registry)
        self._decisions = Counter("stampede_decisions", "Decisions by version.", ["version"], registry=registry)
        self._batches = Histogram(
            "stampede_batch_size", "Decisions made at once.", registry=registry, buckets=[2**n for n in range(9)]
        )

    def count_batch(self, version: str, size: int) -> None:
        self._decisions.labels(version).inc(size)
        self._batches.observe(size)

    def forget(self, version: str) -> None:
        with contextlib.suppress(KeyError):
            self._decisions.remove(version)

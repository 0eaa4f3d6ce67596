"""The actor's loop: get a permit and the newest weights, collect a chunk, hand it in."""

from collections.abc import Callable, Sequence

from stampede.actors.collector import Collector
from stampede.actors.replay_actor import Permit, ReplayActor
from stampede.actors.report import Report
from stampede.actors.rpc import Future, Handle
from stampede.actors.worker import Worker
from stampede.envs.calls import EnvCall, FailedCall, make_calls
from stampede.replay.chunks import Chunk

_LONGEST_SILENCE = 2.0  # seconds; a chunk that takes longer is broken off for a report


class Actor(Worker):
    def start(self, make_collector: Callable[[], Collector], incarnation: int) -> None:
        self.collector, self._incarnation = make_collector(), incarnation
        self._resources.callback(self.collector.close)
        self._permit: Future | None = None

    def work(self, server: Handle) -> Report:
        collector = self.collector
        with self._interval(server) as interval:
            self._permit = self._permit or self._hand_in(server, None)
            while interval:
                permit: Permit | None = interval.wait(self._permit)
                if permit and permit.weights and not collector.mid_chunk:
                    collector.load(interval.fetch(permit.weights))
                chunk = collector.collect(_LONGEST_SILENCE) if permit else None
                if collector.mid_chunk:
                    break
                self._permit = self._hand_in(server, chunk)
        episodes, warnings = collector.take_episodes(), collector.bounds.warnings
        return Report(interval.effort(), collector.metrics(), episodes, warnings, collector.mid_chunk)

    def call_envs(self, calls: Sequence[EnvCall], start_over: bool = False) -> FailedCall | None:
        """Before any work it can `start_over`, so that the first episodes already begin under the calls."""
        failed = make_calls(calls, self.collector.call)
        if start_over and not failed:
            self.collector.start_over()
        return failed

    def _hand_in(self, server: Handle, chunk: Chunk | None) -> Future:
        index, version = self.collector.index, self.collector.version
        return server.call(ReplayActor.next_permit, index, self._incarnation, version, chunk)

    def _detach(self) -> None:
        self._permit = None
        self.collector.start_over()

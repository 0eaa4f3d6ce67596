"""The actor's loop: get a permit and the newest weights, collect chunks, hand them in."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from stampede.actors.host_collector import HostCollector
from stampede.actors.parameter_server import Published
from stampede.actors.replay_actor import Permit, ReplayActor, Request
from stampede.actors.report import Report
from stampede.actors.rpc import Future, Handle, is_settled
from stampede.actors.shard import Shard
from stampede.actors.worker import Worker, WorkInterval
from stampede.capture.compiler import surviving_failure
from stampede.envs.calls import EnvCall, FailedCall
from stampede.importing import collecting_rarely
from stampede.replay.chunks import Chunk, merged
from stampede.replay.sharded import rows_in

_LONGEST_SILENCE = 2.0  # seconds; a chunk that takes longer is broken off for a report
_LONGEST_INSERT = 600  # seconds; the driver replaces a silent shard long before
_SHORTEST_LOOK = 0.02  # seconds between looks for newer weights in the middle of a chunk
_CALLS_PER_SECOND = 500  # that all actors together make of the replay actor, unless they have to wait for it
_REPORTS_PER_SECOND = 200  # that all actors together send to the driver
_LONGEST_INTERVAL = 1.5  # seconds; a run that stops waits for two intervals


@dataclass(frozen=True)
class Pace:
    """How often an actor talks to the other roles. The more actors there are, the more rarely each does."""

    actors: int
    lockstep: bool
    own_process: bool  # or else the roles take turns, and playing ahead would gain nothing

    @property
    def seconds_between_calls(self) -> float:
        return self.actors / _CALLS_PER_SECOND

    @property
    def seconds_between_reports(self) -> float:
        return min(self.actors / _REPORTS_PER_SECOND, _LONGEST_INTERVAL)


class Actor(Worker):
    """Plays on while its chunks travel, as long as it has credit. All that it has played goes with its next call."""

    def start(self, make_collector: Callable[[], HostCollector], incarnation: int, pace: Pace) -> None:
        self.collector, self._incarnation, self._pace = make_collector(), incarnation, pace
        self._resources.callback(self.collector.close)
        self._shortest_interval = pace.seconds_between_reports
        self._shards: Mapping[range, Handle] = {}
        self._forget_calls()

    def work(self, server: Handle, shards: Mapping[range, Handle] | None = None) -> Report:
        """`shards` hold this actor's rows. Each comes under its lanes, counted from this actor's first."""
        collector = self.collector
        if self._shards and shards != self._shards:  # a new shard lacks the start of the episodes under way
            self._detach()
        self._shards = shards or {}
        with self._interval(server) as interval:
            self._hand_in(server)
            while interval:
                self._receive_permit(interval)
                if self._may_play:
                    self._play(server, interval)
                self._hand_in(server)
                if collector.mid_chunk and not collector.waits_for_lanes:
                    break
        return Report(interval.effort(), collector.metrics(), collector.take_totals(), collector.mid_chunk)

    def call_envs(self, calls: Sequence[EnvCall], start_over: bool = False) -> FailedCall | None:
        return self.collector.make_calls(calls, start_over)

    def compile(self) -> None:
        with surviving_failure(), collecting_rarely():
            self.collector.compile()

    @property
    def _may_play(self) -> bool:
        """On-policy chunks cannot be merged, so each must have left before the next is begun."""
        return self._credit > 0 and not (self._played and self.collector.plan.on_policy)

    @property
    def _may_get_next(self) -> bool:
        """Newer weights in the middle of an on-policy chunk may allow the next, which then needs no round trip."""
        collector, plays_ahead = self.collector, self._pace.own_process and not self._pace.lockstep
        is_last = self._credit == 1 and collector.mid_chunk
        return plays_ahead and collector.plan.on_policy and is_last and collector.version > self._asked_with

    def _forget_calls(self) -> None:
        self._permit: Future | None = None
        self._weights: Future | None = None
        self._inserts: list[Future] = []
        self._played: list[Chunk] = []  # and not yet handed in
        self._credit, self._called_at = 0, 0.0  # the chunks that it may still play, the one in progress included
        self._asked_with = -1  # the version of its weights at the last call

    def _hand_in(self, server: Handle) -> None:
        """Sends what has been played and asks for more credit, unless a call is under way or has just been made."""
        has_news = self._played or self._may_get_next
        is_due = has_news and time.monotonic() > self._called_at + self._pace.seconds_between_calls
        if self._permit or (self._may_play and not is_due):
            return
        # Twice what was played since the last call lasts until the next one, and through its round trip.
        wanted = 2 * len(self._played) + 1 if self._pace.own_process else 1
        request = Request(self.collector.index, self._incarnation, self.collector.version, self._credit, wanted)
        chunk = merged(self._played) if self._played else None
        if chunk and self._shards:
            chunk = self._send_to_shards(chunk)
        self._permit = server.call(ReplayActor.next_permit, request, chunk)
        self._played, self._called_at, self._asked_with = [], time.monotonic(), request.version

    def _send_to_shards(self, chunk: Chunk) -> Chunk:
        """Returns the chunk without its rows, for the replay actor to count."""
        self._inserts = [
            shard.call(Shard.insert, chunk.actor, self._incarnation, rows_in(chunk, lanes))
            for lanes, shard in self._shards.items()
        ]
        for insert in self._inserts if self._pace.lockstep else ():  # or the learner might draw before the rows are in
            insert.result(_LONGEST_INSERT)
        return Chunk(chunk.actor, chunk.version, chunk.steps, {}, episodes=chunk.episodes)

    def _receive_permit(self, interval: WorkInterval) -> None:
        """Waits for it only if the actor may not play."""
        if self._permit and (not self._may_play or all(map(is_settled, [self._permit, *self._inserts]))):
            while self._inserts:
                interval.wait(self._inserts[-1])
                self._inserts.pop()
            permit: Permit = interval.wait(self._permit)
            self._load(permit.weights, interval)
            self._permit, self._credit = None, self._credit + permit.credit

    def _play(self, server: Handle, interval: WorkInterval) -> None:
        """Plays a chunk, or a part of one. A collector that waits for its lanes has time to load weights meanwhile."""
        collector, seconds = self.collector, _LONGEST_SILENCE
        if collector.waits_for_lanes and not self._pace.lockstep:
            if self._weights and is_settled(self._weights):
                self._load(interval.wait(self._weights), interval)
                self._weights = None
            self._weights = self._weights or server.call(ReplayActor.newer_weights, collector.version)
            seconds = max(_SHORTEST_LOOK, self._pace.seconds_between_calls)
        if chunk := collector.collect(seconds):
            self._played.append(chunk)
            self._credit -= 1

    def _load(self, published: Published | None, interval: WorkInterval) -> None:
        if published and published.version > self.collector.version:
            self.collector.load(interval.fetch(published))

    def _detach(self) -> None:
        self._forget_calls()
        self.collector.start_over()

"""The driver's side of the actor's batch: which client's episode has which lane."""

import asyncio
import contextlib
import hmac
import pickle
import secrets
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from stampede.arrays import Array, Arrays
from stampede.service.serving.external.source import Link

_LONGEST_WAIT = 0.1  # seconds; a step then returns with no lane ready, so that the actor can attend to other things


@dataclass(eq=False)
class Play:
    """An episode of a client. If it loses its lane, it goes on in another, where the learner sees a new episode."""

    reward: float = 0  # since the latest decision
    total: float = 0
    answered_at: float = field(default_factory=time.monotonic)  # or, while it waits for a lane, when it asked
    lane: int | None = None
    scored: float = 0  # the part of the total that its lane has been told of
    observed: Arrays = field(default_factory=dict)  # while it waits for a lane
    command: asyncio.Future[Array | None] | None = None  # while it waits for that


class Lanes:
    """A lane is in turn with the actor, which owes it a command, and with its client, who owes it the outcome."""

    def __init__(self) -> None:
        self.waiting: deque[Play] = deque()  # for a lane
        self.holders: dict[int, Play] = {}
        self._free: deque[int] = deque()  # each in turn, since each has its own part of the replay buffer
        self._ended: set[int] = set()  # lanes that still show their episode's final observation
        self._records: dict[int, dict[str, Any]] = {}  # for the actor's next step, by lane
        self._has_records, self._secret = asyncio.Event(), secrets.token_bytes(32)
        self._actor: asyncio.StreamWriter | None = None

    async def open(self, host: str) -> Link:
        self._server = await asyncio.start_server(self._serve, host, 0)
        return Link(host, self._server.sockets[0].getsockname()[1], self._secret)

    async def command_for(self, play: Play, observed: Arrays) -> Array | None:
        """None if the episode has been sent away meanwhile."""
        command = play.command = asyncio.get_running_loop().create_future()
        if play.lane is None:
            play.observed, play.answered_at = observed, time.monotonic()
            self.waiting.append(play)
            self._seat()
        else:
            self._tell(play, observed)
        return await command

    def end(self, play: Play, observed: Arrays, terminated: bool) -> None:
        if play.lane is not None:
            self._tell(play, observed | {"terminated": terminated, "truncated": not terminated})
            self._ended.add(play.lane)
            self._unseat(play)

    def make_room(self, silent_since: float) -> None:
        """For each episode that waits, takes the lane of a client that has been silent since then.

        Its last decision is not learnt from, and the one before that bootstraps.
        """
        silent = [play for play in self.holders.values() if not play.command and play.answered_at < silent_since]
        for play in sorted(silent, key=lambda play: play.answered_at)[: len(self.waiting)]:
            self._tell(play, {"lost": True})
            self._unseat(play)

    def send_away_waiting(self) -> None:
        while self.waiting:
            _answer(self.waiting.popleft(), None)

    def send_away_all(self) -> None:
        self.send_away_waiting()
        self._records = {}
        self._free.clear()
        self._ended.clear()
        for play in list(self.holders.values()):
            self._unseat(play)
            _answer(play, None)

    def close(self) -> None:
        self._server.close()
        self._has_records.set()
        self._change_actor(None)

    def _change_actor(self, actor: asyncio.StreamWriter | None) -> None:
        if self._actor:
            self._actor.close()
        self._actor = actor
        self.send_away_all()

    def _seat(self) -> None:
        while self.waiting and self._free:
            play, lane = self.waiting.popleft(), self._free.popleft()
            self.holders[lane], play.lane = play, lane
            self._tell(play, play.observed)
            play.scored = 0  # so that the score of the lane's episode is that of the client's whole episode

    def _unseat(self, play: Play) -> None:
        assert play.lane is not None
        del self.holders[play.lane]
        play.lane = None

    def _tell(self, play: Play, record: dict[str, Any]) -> None:
        assert play.lane is not None
        self._records[play.lane] = record | {"reward": play.reward, "score": play.total - play.scored}
        play.reward, play.scored = 0, play.total
        self._has_records.set()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Answers each of an actor's messages of commands with the records that have come. The newest actor counts."""
        with contextlib.closing(writer), contextlib.suppress(EOFError, ConnectionError, asyncio.CancelledError):
            if not hmac.compare_digest(await reader.readexactly(len(self._secret)), self._secret):
                return
            self._change_actor(writer)
            while message := await reader.readexactly(int.from_bytes(await reader.readexactly(4))):
                if self._actor is not writer:
                    return
                self._take_commands(*pickle.loads(message))
                self._has_records.clear()
                if not self._records:
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(self._has_records.wait(), _LONGEST_WAIT)
                if self._actor is writer:
                    writer.write(pickle.dumps(self._records))
                    self._records = {}

    def _take_commands(self, lanes: list[int], commands: Array) -> None:
        """The command for a lane without an episode only says that the lane is free.

        A lane first takes one `idle` step after its episode. That ends the row of the final observation, without which
        the episode's last steps could not be learnt from until the lane's next turn.
        """
        for row, lane in enumerate(lanes):
            if play := self.holders.get(lane):
                _answer(play, commands[row, ...])
            elif lane in self._ended:
                self._ended.remove(lane)
                self._records[lane] = {"lost": True, "idle": True}
            else:
                self._free.append(lane)
        self._seat()


def _answer(play: Play, command: Array | None) -> None:
    if play.command and not play.command.done():
        play.command.set_result(command)
    play.command, play.answered_at = None, time.monotonic()

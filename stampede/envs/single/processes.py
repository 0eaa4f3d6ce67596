"""Copies of a slow environment, each in a light process of its own. They step side by side, each at its own pace."""

import contextlib
import logging
import selectors
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import psutil

from stampede.arrays import Array, Arrays
from stampede.envs.batch import EnvBatch, Totals
from stampede.envs.calls import EnvCall
from stampede.envs.single.copies import by_lane
from stampede.envs.single.copy_process import CopyProcess, Failure, blank_records
from stampede.envs.single.fork_server import ForkServer
from stampede.envs.steps.info import Measures
from stampede.envs.steps.observed import Misfit
from stampede.errors import RunFailure
from stampede.forks import Channel, kill_fork
from stampede.seeds import derive_seed

log = logging.getLogger(__name__)

_LONGEST_WAIT = 0.1  # seconds; a step then returns with no lane ready, so that its caller can attend to other things
_SECONDS_TO_FINISH = 30  # for a step that is under way, before a reset or at the end
_LONGEST_PAUSE = 1 / 60  # of the patience, between two tries to make a copy again
_LONG_EPISODE = 10_000  # steps, which outweigh a failure as a finished episode does


@dataclass(frozen=True)
class ProcessSettings:
    in_step: bool = False  # whether a step waits for all copies, which makes what is played independent of timing
    patience: float = 300  # seconds after which a copy hangs
    restarts: int = 5  # failures beyond one for each copy that are borne, even if no episode ends well


@dataclass
class _Slot:
    """The place of one copy. After a failure it has no process until its next request."""

    channel: Channel | None = None
    process: psutil.Process | None = None
    calls: int = 0  # how many of the calls its process has been sent
    failures: int = 0
    has_worked: bool = False
    down_since: float | None = None  # when its resets began to fail
    resetting: bool = True  # whether its next step, or the one under way, begins an episode
    measures: Measures = field(default_factory=dict)


class CopyProcesses(EnvBatch):
    """A copy that raises an exception, dies or hangs is replaced, and only its episode is `lost`."""

    def __init__(self, process: CopyProcess, count: int, settings: ProcessSettings) -> None:
        self.env, self._spec, self._name, self._settings = None, process.spec, process.config.name, settings
        self._records = blank_records(self._spec, count * self._spec.agents, process.config)
        self._bytes = self._records.view(np.uint8).reshape(count, -1)  # of each copy
        self._slots, self._calls = [_Slot() for _ in range(count)], list[EnvCall]()
        self._asked_at: dict[int, float] = {}  # for each copy that owes an answer, oldest first
        self._arrived, self._lost = np.zeros(count, bool), np.zeros(count, bool)  # since the last step was returned
        self._finished = self._failures = self._answers = 0
        self._reported, self._shown = (0, 0), set[str]()
        self._selector = selectors.DefaultSelector()
        try:
            self._server = ForkServer(process.serve, process.libraries, count)
        except (EOFError, ConnectionError):
            raise RunFailure(f"{self._name} cannot be loaded in a new process. Set actors.processes=false.") from None

    def reset(self, seed: int, first: int = 0) -> Arrays:
        self._seed = seed
        self._receive_all(_SECONDS_TO_FINISH)
        for index in list(self._asked_at):  # its episode is dropped anyway, so the others need not wait for it
            self._end(self._slots[index])
            del self._asked_at[index]
        for index, slot in enumerate(self._slots):
            slot.resetting, slot.failures = True, 0
            self._ask(index, "reset", seed, first + index)
        self._receive_all()
        return {key: array.copy() for key, array in self._take_step().items()}

    def step(self, commands: Array | None, acting: Array | None = None) -> Arrays:
        """Returns once any copy is ready, unless they keep in step. Its arrays are overwritten by the next step."""
        if commands is not None:
            by_copy = commands.astype(self._spec.action_tree.dtype).reshape(len(self._slots), -1)
            for index in range(len(by_copy)) if acting is None else self._copies_in(acting):
                if self._slots[index].channel:
                    self._ask(index, "step", by_copy[index].tobytes())
                else:
                    self._begin_anew(index)
        deadline = time.monotonic() + _LONGEST_WAIT
        while self._asked_at and (self._settings.in_step or not self._arrived.any()):
            if not self._receive_until(deadline):
                return self._fields() | {"ready": np.zeros(len(self._records), bool)}
        return self._take_step()

    def measures(self, lanes: Array) -> Arrays:
        measures = {index: self._slots[index].measures for index in self._copies_in(lanes)}
        return by_lane(measures, len(lanes), self._spec.agents)

    def call(self, call: EnvCall) -> None:
        """One copy tries the call at once, so that a mistake is raised here. The others get it with their next step."""
        while len(self._asked_at) == len(self._slots):
            self._receive_until(time.monotonic() + _LONGEST_WAIT)
        self._calls.append(call)
        idle = (slot for index, slot in enumerate(self._slots) if slot.channel and index not in self._asked_at)
        if (slot := next(idle, None)) and slot.channel:
            self._send(slot, "check")
            with contextlib.suppress(EOFError):  # the copy's death shows at its next step
                if (answer := slot.channel.receive()) is not None:
                    slot.calls -= 1
                    self._calls.pop()
                    raise RuntimeError(answer.traceback) if isinstance(answer, Failure) else answer

    def take_totals(self) -> Totals:
        (failures, finished), self._reported = self._reported, (self._failures, self._finished)
        lost, finished = self._failures - failures, self._finished - finished
        return {"train/lost_share": (lost, lost + finished)} if self._failures and lost + finished else {}

    def close(self) -> None:
        """Each copy finishes its step and closes its environment. Those that take too long are killed."""
        slots = [slot for slot in self._slots if slot.channel]
        for slot in slots:
            self._send(slot, "close")
        deadline = time.monotonic() + min(_SECONDS_TO_FINISH, self._settings.patience)
        while self._selector.get_map() and time.monotonic() < deadline:
            for key, _ in self._selector.select(_LONGEST_WAIT):
                if not key.fileobj.recv(1 << 20):  # type: ignore[union-attr]
                    self._end(self._slots[key.data])
        if late := [slot for slot in slots if slot.channel]:
            log.warning(f"{len(late)} copies of {self._name} have not closed in time, and are killed.")
        for slot in late:
            self._end(slot)
        self._selector.close()
        self._server.close()

    def _copies_in(self, lanes: Array) -> list[int]:
        return np.flatnonzero(lanes.reshape(-1, self._spec.agents).any(1)).tolist()

    def _fields(self) -> Arrays:
        return {key: self._records[key] for key in self._records.dtype.names or ()}

    def _take_step(self) -> Arrays:
        step = self._fields()
        step["ready"] = self._arrived.repeat(self._spec.agents) & step.get("ready", True)  # in a game, whose turn it is
        if self._lost.any():
            step["lost"] = self._lost.repeat(self._spec.agents)
            step["ready"] |= step["lost"]
        self._arrived[:] = self._lost[:] = False
        return step

    def _ask(self, index: int, *request: Any) -> None:
        slot = self._slots[index]
        if slot.channel is None:
            (slot.channel, slot.process), slot.calls = self._server.fork(), 0
            self._selector.register(slot.channel.socket, selectors.EVENT_READ, index)
        self._asked_at[index] = time.monotonic()
        self._send(slot, *request)

    def _send(self, slot: _Slot, *request: Any) -> None:
        assert slot.channel
        calls, slot.calls = self._calls[slot.calls :], len(self._calls)
        with contextlib.suppress(ConnectionError):  # the copy's death shows when its answer is read
            slot.channel.send((calls, *request))

    def _begin_anew(self, index: int) -> None:
        slot, longest = self._slots[index], _LONGEST_PAUSE * self._settings.patience
        pause = min(time.monotonic() - slot.down_since, longest) if slot.down_since else 0
        self._ask(index, "reset", derive_seed(self._seed, f"successor of {index}", slot.failures), 0, pause)

    def _receive_all(self, seconds: float = np.inf) -> None:
        deadline = time.monotonic() + seconds
        while self._asked_at and time.monotonic() < deadline:
            self._receive_until(time.monotonic() + _LONGEST_WAIT)

    def _receive_until(self, deadline: float) -> bool:
        """Waits for an answer, and takes all that have come. Returns whether there is time left."""
        for key, _ in self._selector.select(max(0, deadline - time.monotonic())):
            if key.data in self._asked_at:  # a copy that has died between two steps is replaced when it is asked
                self._take_answer(key.data)
        oldest, asked_at = next(iter(self._asked_at.items()), (0, np.inf))
        if (now := time.monotonic()) > asked_at + self._settings.patience:
            self._give_up(oldest, f"has not answered for faults.silence={self._settings.patience:g} seconds")
        return now < deadline

    def _take_answer(self, index: int) -> None:
        slot = self._slots[index]
        assert slot.channel
        try:
            answer = slot.channel.receive()
        except EOFError:
            return self._give_up(index, "has died")
        if isinstance(answer, Failure):
            return self._give_up(index, "has failed", f"\n\n{answer.traceback}".rstrip())
        del self._asked_at[index]
        if isinstance(answer, Exception):
            raise answer.moved(index * self._spec.agents) if isinstance(answer, Misfit) else answer
        data, slot.measures, slot.resetting = answer
        self._bytes[index], self._arrived[index] = np.frombuffer(data, np.uint8), True
        self._finished, self._answers = self._finished + slot.resetting, self._answers + 1
        slot.has_worked, slot.down_since = True, None
        return None

    def _give_up(self, index: int, what: str, details: str = "") -> None:
        """Ends a copy that has failed. If that was in a reset, no episode is lost, and its successor resets next.

        Where a copy has worked before, resets may go on failing for a while, as they do while a server restarts.
        """
        slot, restarts, patience = self._slots[index], self._settings.restarts, self._settings.patience
        self._end(slot)
        asked_at, slot.failures = self._asked_at.pop(index), slot.failures + 1
        if slot.resetting and slot.has_worked:
            slot.down_since = slot.down_since or time.monotonic()
        else:
            self._failures += 1
        if slot.down_since and asked_at > slot.down_since + patience:
            raise RunFailure(
                f"A copy of {self._name} {what}, and none has started in its place for faults.silence={patience:g} "
                f"seconds.{details}"
            )
        borne = max(len(self._slots) + restarts, self._finished, self._answers // _LONG_EPISODE)
        if not restarts or self._failures > borne:
            raise RunFailure(
                f"A copy of {self._name} {what}. With {self._failures} failures and {self._finished} finished "
                f"episodes, faults.restarts={restarts} are used up.{details}"
            )
        if what + details not in self._shown:
            self._shown.add(what + details)
            log.warning(f"A copy of {self._name} {what}. It is replaced, and its episode ends there.{details}")
        if slot.resetting:
            self._begin_anew(index)
        else:
            slot.resetting = self._arrived[index] = self._lost[index] = True

    def _end(self, slot: _Slot) -> None:
        assert slot.channel and slot.process
        kill_fork(slot.process)
        self._selector.unregister(slot.channel.socket)
        slot.channel.close()
        slot.channel = slot.process = None

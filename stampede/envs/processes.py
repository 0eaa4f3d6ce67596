"""Copies of a slow environment, each in a light process of its own. They step side by side, each at its own pace."""

import contextlib
import logging
import multiprocessing.connection
import selectors
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil

from stampede.arrays import Array, Arrays
from stampede.envs.batch import EnvBatch, Totals
from stampede.envs.calls import EnvCall
from stampede.envs.copies import by_lane
from stampede.envs.copy_process import CopyProcess, Failure, blank_records
from stampede.envs.fork_server import Channel, ForkServer
from stampede.envs.info import Measures
from stampede.envs.observed import Misfit
from stampede.errors import RunFailure
from stampede.seeds import derive_seed

log = logging.getLogger(__name__)

_LONGEST_WAIT = 0.1  # seconds; a step then returns with no lane ready, so that its caller can attend to other things
_LINGERING = 0.01  # of a step's time, for which the first copy that is ready waits for others to share a policy call
_SHORTEST_SLEEP = 1e-4  # seconds; a shorter one would take far longer than asked
_SECONDS_TO_CLOSE = 3


@dataclass(frozen=True)
class ProcessSettings:
    step_seconds: float  # as measured
    in_step: bool = False  # whether a step waits for all copies, which makes what is played independent of timing
    patience: float = 300  # seconds after which a copy hangs
    restarts: int = 5  # for each copy, if most episodes are lost


class CopyProcesses(EnvBatch):
    """A copy that raises an exception, dies or hangs is replaced, and only its episode is lost."""

    def __init__(self, process: CopyProcess, count: int, settings: ProcessSettings) -> None:
        self.env, self._spec, self._name, self._settings = None, process.spec, process.config.name, settings
        self._records = blank_records(self._spec, count * self._spec.agents, process.config)
        self._bytes = self._records.view(np.uint8).reshape(count, -1)  # of each copy
        self._measures: list[Measures] = [{}] * count
        self._calls: list[EnvCall] = []
        self._asked_at: dict[int, float] = {}  # for each copy that owes a step, oldest first
        self._arrived, self._lost = np.zeros(count, bool), np.zeros(count, bool)  # since the last step was returned
        self._finished = self._losses = 0  # episodes
        self._reported = 0, 0
        self._selector = selectors.DefaultSelector()
        try:
            self._server = ForkServer(process.serve)
        except (EOFError, ConnectionError):
            raise RunFailure(f"{self._name} cannot be loaded in a new process. Set actors.processes=false.") from None
        self._copies = [self._fork(index) for index in range(count)]

    def reset(self, seed: int, first: int = 0) -> Arrays:
        self._seed = seed
        self._receive_all()
        for index in range(len(self._copies)):
            self._ask(index, "reset", seed, first + index, self._calls)
        self._receive_all()
        return {key: array.copy() for key, array in self._take_step().items()}

    def step(self, commands: Array | None, acting: Array | None = None) -> Arrays:
        """Its arrays are overwritten by the next step."""
        if commands is not None:
            by_copy = commands.astype(self._spec.action_tree.dtype).reshape(len(self._copies), -1)
            for index in range(len(by_copy)) if acting is None else acting[:: self._spec.agents].nonzero()[0].tolist():
                self._ask(index, "step", by_copy[index].tobytes())
        deadline = time.monotonic() + _LONGEST_WAIT
        while self._asked_at and (self._settings.in_step or not self._arrived.any()):
            if (seconds := deadline - time.monotonic()) < 0:
                return self._take_step(hold_back=True)
            self._receive(seconds)
        if self._asked_at and (lingering := _LINGERING * self._settings.step_seconds) > _SHORTEST_SLEEP:
            time.sleep(min(lingering, _LONGEST_WAIT))
            self._receive(0)
        return self._take_step()

    def measures(self, lanes: Array) -> Arrays:
        wanted = lanes[:: self._spec.agents].nonzero()[0].tolist()
        return by_lane({index: self._measures[index] for index in wanted}, len(lanes), self._spec.agents)

    def call(self, call: EnvCall) -> None:
        """A copy that dies meanwhile is replaced at its next step, and its successor gets the call."""
        self._receive_all()
        for answer in self._ask_all(self._settings.patience, "call", call):
            if answer is not None:
                raise RuntimeError(answer.traceback) if isinstance(answer, Failure) else answer
        self._calls.append(call)

    def take_totals(self) -> Totals:
        (losses, finished), self._reported = self._reported, (self._losses, self._finished)
        lost, ended = self._losses - losses, self._losses - losses + self._finished - finished
        return {"train/lost_episodes": (lost, ended)} if self._losses and ended else {}

    def close(self) -> None:
        """Steps that are under way get a moment to end, so that their environments can be closed too."""
        deadline = time.monotonic() + _SECONDS_TO_CLOSE
        while self._asked_at and time.monotonic() < deadline:
            for key, _ in self._selector.select(_LONGEST_WAIT):
                with contextlib.suppress(EOFError):
                    self._copies[key.data][0].receive()
                self._asked_at.pop(key.data, None)
        self._ask_all(_SECONDS_TO_CLOSE, "close")
        for channel, _ in self._copies:
            channel.close()
        self._selector.close()
        self._server.close()

    def _take_step(self, hold_back: bool = False) -> Arrays:
        step, agents = {key: self._records[key] for key in self._records.dtype.names or ()}, self._spec.agents
        if hold_back:
            return step | {"ready": np.zeros(len(self._records), bool)}
        step["ready"], self._arrived = self._arrived.repeat(agents), np.zeros_like(self._arrived)
        if self._lost.any():
            step["lost"] = self._lost.repeat(agents) & step["ready"]
            self._lost &= ~step["ready"][::agents]
        return step

    def _fork(self, index: int) -> tuple[Channel, psutil.Process]:
        channel, process = self._server.fork()
        self._selector.register(channel.socket, selectors.EVENT_READ, index)
        return channel, process

    def _ask(self, index: int, *request: Any) -> None:
        self._asked_at[index] = time.monotonic()
        with contextlib.suppress(ConnectionError):  # the copy's death shows when its answer is read
            self._copies[index][0].send(request)

    def _ask_all(self, seconds: float, *request: Any) -> list[Any]:
        """The answers of the copies that are alive and owe no step. One that has not answered in time is killed."""
        idle = [each for index, each in enumerate(self._copies) if index not in self._asked_at]
        deadline, answers = time.monotonic() + seconds, []
        for channel, _ in idle:
            with contextlib.suppress(OSError):
                channel.send(request)
        for channel, process in idle:
            with contextlib.suppress(EOFError, OSError, ValueError):  # the last is for one that has been closed
                if multiprocessing.connection.wait([channel.socket], max(0, deadline - time.monotonic())):
                    answers.append(channel.receive())
                else:
                    _kill(process)
        return answers

    def _receive_all(self) -> None:
        while self._asked_at:
            self._receive(_LONGEST_WAIT)

    def _receive(self, seconds: float) -> None:
        """Waits so long for an answer, takes all that have come, and replaces the copies that have failed."""
        for key, _ in self._selector.select(seconds):
            try:
                answer = self._copies[key.data][0].receive()
            except EOFError:
                if key.data in self._asked_at:  # or else its last step has yet to be returned, and it is replaced later
                    self._replace(key.data, "has died")
            else:
                self._take_answer(key.data, answer)
        oldest, asked_at = next(iter(self._asked_at.items()), (0, np.inf))
        if time.monotonic() > asked_at + self._settings.patience:
            self._replace(oldest, f"has not answered for faults.silence={self._settings.patience:g} seconds")

    def _take_answer(self, index: int, answer: Any) -> None:
        if isinstance(answer, Failure):
            self._replace(index, "has failed", answer.traceback)
            return
        del self._asked_at[index]
        if isinstance(answer, Exception):
            raise answer.moved(index * self._spec.agents) if isinstance(answer, Misfit) else answer
        data, self._measures[index], over = answer
        self._bytes[index], self._arrived[index] = np.frombuffer(data, np.uint8), True
        self._finished += over

    def _replace(self, index: int, what: str, details: str = "") -> None:
        channel, process = self._copies[index]
        _kill(process)
        self._selector.unregister(channel.socket)
        channel.close()
        del self._asked_at[index]
        self._losses, restarts, details = self._losses + 1, self._settings.restarts, f"\n\n{details}".rstrip()
        if not restarts or self._losses > max(restarts * len(self._copies), self._finished):
            raise RunFailure(
                f"A copy of {self._name} {what}. With {self._losses} episodes lost and {self._finished} finished, "
                f"faults.restarts={restarts} are used up.{details}"
            )
        log.warning(f"A copy of {self._name} {what}. It is replaced, and its episode is lost.{details}")
        self._copies[index], self._lost[index] = self._fork(index), True
        self._ask(index, "reset", derive_seed(self._seed, "replacement", self._losses), 0, self._calls)


def _kill(process: psutil.Process) -> None:
    """Also the processes that it has started."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for each in (*process.children(recursive=True), process):
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()

"""The server's side of `--log`: a request is answered once its event is on the disk."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from stampede.arrays import Arrays
from stampede.datasets.decisions.files import LogFile, Row, frame_type
from stampede.envs.spec import Spec
from stampede.errors import BadInput
from stampede.service.serving.events import Decided, Ended, Event, Rewarded


class DecisionLog:
    """All events that arrive during one commit share the next, so that many clients need few waits for the disk."""

    def __init__(self, folder: str | Path, spec: Spec) -> None:
        if "://" in str(folder):
            raise BadInput(f"A decision log needs a folder on a disk, unlike {folder}.")
        self._file, self._frame = LogFile(Path(folder).expanduser(), spec), frame_type(spec)
        self._thread, self._turn = ThreadPoolExecutor(1, "decision log"), asyncio.Lock()
        self._waiting: list[Row] = []
        self._next: asyncio.Task[None] | None = None

    async def write(self, event: Event) -> None:
        self._waiting.append(self._row_of(event))
        self._next = self._next or asyncio.create_task(self._commit())
        await asyncio.shield(self._next)

    def close(self) -> None:
        self._thread.shutdown()
        self._file.close()

    async def _commit(self) -> None:
        async with self._turn:
            rows, self._waiting, self._next = self._waiting, [], None
            await asyncio.get_running_loop().run_in_executor(self._thread, self._file.append, rows)

    def _row_of(self, event: Event) -> Row:
        place = event.time, event.episode, event.agent, event.step
        match event:
            case Decided():
                action, seen = json.dumps(event.action.tolist()), self._packed(event.observed)
                best = action if event.best is None else json.dumps(event.best.tolist())
                return Row("decision", *place, seen, action, best, event.log_probability, event.version)
            case Rewarded():
                return Row("reward", *place, reward=event.reward, reward_id=event.id)
            case Ended():
                return Row("end", *place, self._packed(event.observed), terminated=event.terminated)

    def _packed(self, observed: Arrays | None) -> bytes | None:
        if observed is None:
            return None
        return np.array(tuple(observed[key] for key in self._frame.names or ()), self._frame).tobytes()

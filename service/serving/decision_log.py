"""The server's side of `--log`: a request is answered once its event is on the disk."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from stampede.arrays import Arrays
from stampede.datasets.decisions.files import LogFile, Row, frame_type
from stampede.envs.spec import Spec
from stampede.errors import BadInput
from stampede.service.files.storage import lasting
from stampede.working_folder import located


class DecisionLog:
    """All events that arrive during one commit share the next, so that many clients need few waits for the disk."""

    def __init__(self, folder: str | Path, spec: Spec) -> None:
        if "://" in str(folder):
            raise BadInput(f"A decision log needs a folder on a disk, unlike {folder}.")
        self._file, self._frame = LogFile(located(lasting(folder)), spec), frame_type(spec)
        self._thread, self._turn = ThreadPoolExecutor(1, "decision log"), asyncio.Lock()
        self._waiting: list[Row] = []
        self._next: asyncio.Task[None] | None = None

    async def write(self, row: Row, observed: Arrays | None = None) -> None:
        """Returns once the event is durable. After an `OSError` the request fails, and its client may repeat it."""
        if observed is not None:
            frame = np.array(tuple(observed[key] for key in self._frame.names or ()), self._frame)
            row = row._replace(observation=frame.tobytes())
        self._waiting.append(row)
        self._next = self._next or asyncio.create_task(self._commit())
        await asyncio.shield(self._next)

    def close(self) -> None:
        self._thread.shutdown()
        self._file.close()

    async def _commit(self) -> None:
        async with self._turn:
            rows, self._waiting, self._next = self._waiting, [], None
            await asyncio.get_running_loop().run_in_executor(self._thread, self._file.append, rows)

"""The meeting point of actors and learner: steps go one way, weights the other, and whoever is ahead waits."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from actors.chunks import Chunk
from actors.replay.store import Delivery, Store
from actors.tensors import Arrays

_LONGEST_WAIT = 0.25  # seconds; then a caller gets "not yet" and can report, or be stopped


@dataclass(frozen=True)
class Published:
    """Weights of `version`. The exchange only hands `parcel` on; on Ray it is a reference to them."""

    version: int
    parcel: Any


@dataclass(frozen=True)
class Turn:
    """An actor's permission to collect one chunk, with newer weights if there are any."""

    weights: Published | None


class Exchange:
    """Runs in the replay actor. Calls interleave on one event loop, so nothing needs a lock.

    An actor asks for a turn before it collects, and its chunk is then always accepted. So no chunk waits
    anywhere but in the store, and each is played with the newest weights that its actor could have had.
    """

    def __init__(self, chunk_rows: int, step_budget: int | None) -> None:
        self._chunk_rows, self._step_budget = chunk_rows, step_budget
        self._changed = asyncio.Event()
        self._weights: Published | None = None
        self._collecting: set[int] = set()
        self._env_steps = 0
        self._lag = 0

    async def open(self, make_store: Callable[[], Store]) -> None:
        """Called by the learner before all else: the store depends on what fits on its device."""
        self._store = make_store()

    async def pour(self, chunk: Chunk) -> None:
        """Takes a piece of a dataset. All pieces come before any work."""
        self._store.insert(chunk)

    async def next_turn(self, actor: int, version: int, chunk: Chunk | None) -> Turn | None:
        """Takes the chunk of `actor`'s last turn, and waits a while for its next."""
        if chunk is not None:
            assert self._weights is not None
            self._store.insert(chunk)
            self._env_steps += chunk.steps
            self._lag = self._weights.version - chunk.version
            self._collecting.discard(actor)
            self._notify()

        def admit() -> Turn | None:
            weights = self._weights
            if weights is None or not self._store.admits(actor, weights.version, self._budget_is_booked()):
                return None
            self._collecting.add(actor)
            return Turn(weights if weights.version > version else None)

        return await self._wait_for(admit)

    async def next_delivery(self) -> Delivery:
        """Waits a while for the learner's next block. It is empty if none came."""
        delivery = await self._wait_for(self._store.take)
        if delivery is not None:
            self._notify()
        return delivery or Delivery(self._store.env_steps)

    async def publish(self, weights: Published | None, feedback: Arrays) -> None:
        if feedback:
            self._store.give_back(feedback)
        if weights is not None:
            self._weights = weights
            self._notify()

    async def weights(self) -> Published | None:
        return self._weights

    async def metrics(self) -> dict[str, float]:
        return {"policy_lag": self._lag} | self._store.metrics()

    def _budget_is_booked(self) -> bool:
        booked = self._env_steps + len(self._collecting) * self._chunk_rows
        return self._step_budget is not None and booked >= self._step_budget

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _wait_for(self, attempt: Callable[[], Any]) -> Any:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_WAIT):
                while (result := attempt()) is None:
                    await self._changed.wait()
                return result
        return attempt()

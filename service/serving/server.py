"""`stampede serve`: a trained policy behind the HTTP protocol."""

import asyncio
import contextlib
import gc
import logging
import os
import posixpath
import re
import time
from collections.abc import Iterator
from pathlib import Path

from stampede.errors import BadInput
from stampede.service.files.lone_policy import run_or_file
from stampede.service.files.stored import stored_policy
from stampede.service.serving.app import App
from stampede.service.serving.decision_log import DecisionLog
from stampede.service.serving.episodes import MOST_EPISODES, Episodes
from stampede.service.serving.listening import Listener
from stampede.service.serving.messages import Change, Reader, Refusal
from stampede.service.serving.metrics import Metrics
from stampede.service.serving.served import Served, Version, name_of
from stampede.service.terminal import without_repeats
from stampede.signals import stop_requests
from stampede.threads import torch_threads

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def serving(
    source: str | Path,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    which: str = "best",
    wrapped: bool = False,
    log: str | Path | None = None,
    explore: float = 0.0,
    sample: bool = False,
    agent: str | None = None,
    bounds: bool = True,
    episodes: int = MOST_EPISODES,
    follow: float | None = None,
    replicas: int = 0,
) -> Iterator[str]:
    """Does what `stampede serve` does for the time of the block, in a thread, and gives the server's URL.

    `source` is a run's folder or a policy's file. Port 0 takes any free one. `log` is the folder of a decision log.
    """

    def open_version(other: str | None = None, other_which: str | None = None) -> Version:
        return Version.open(
            _beside(source, other) if other else source, other_which or which, wrapped, explore, sample, agent
        )

    if episodes < 1 or replicas < 0 or not (follow is None or follow > 0):
        raise BadInput("episodes and follow must be above 0, and replicas must be at least 0.")
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(contextlib.closing(Listener(host, port)))
        first, metrics = open_version(), Metrics()
        stack.enter_context(torch_threads(first.threads))
        compute = None
        if replicas:
            from stampede.service.launchers.replicas import replicas_on_ray  # a server without them never imports Ray

            compute = stack.enter_context(replicas_on_ray(replicas))
        served = Served(first, metrics, open_version, compute, max(1, replicas))
        decisions = stack.enter_context(contextlib.closing(DecisionLog(log, served.spec))) if log else None
        table = Episodes(Reader(served.spec, bounds), served, decisions, episodes)
        loop = stack.enter_context(listener.running(App(table, metrics, listener.token, served.change)))
        if follow:
            stack.callback(asyncio.run_coroutine_threadsafe(_follow(served, source, which, follow), loop).cancel)
        logger.info(f"Serving version {first.name} at {listener.url}: {served.spec}")
        yield listener.url


def _beside(source: str | Path, other: str) -> str:
    """A request may name only what lies in the folder that holds the server's own run or file."""

    def normal(path: str) -> str:
        return path.rstrip("/") if "://" in path else os.path.abspath(Path(path).expanduser())  # noqa: PTH100

    folder = posixpath.dirname(re.sub(r"/checkpoints/[^/]+$", "", normal(str(source)))).rstrip("/")
    if not (other := normal(other)).startswith(f"{folder}/") or re.search(r"::|/\.\.(/|$)", other):
        raise Refusal(403, f"The server changes only to a version that it keeps, or to a policy in {folder}/.")
    return other


async def _follow(served: Served, source: str | Path, which: str, seconds: float) -> None:
    """Changes to each new policy at `source`. So a change by request holds until there is another one."""

    def stored_name() -> str:
        return name_of(stored_policy(run_or_file(source), which)[1].weights)

    seen = served.current.weights_name
    while True:
        await asyncio.sleep(seconds)
        try:
            if (name := await asyncio.to_thread(stored_name)) != seen:
                await served.change(Change(source=None))
                seen = name
        except Exception as error:  # a user's encoder may raise anything, and the next policy may be sound
            logger.warning(f"The server stays at version {served.current.name}. {error}")


def until_stopped(server: contextlib.AbstractContextManager[str]) -> None:
    with stop_requests() as stop, without_repeats(), server:
        gc.freeze()  # or each full collection would walk through torch's objects, and requests would wait for it
        while not stop.signal:
            time.sleep(0.1)

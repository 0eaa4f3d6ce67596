"""`stampede serve`: a trained policy behind the HTTP protocol."""

import asyncio
import contextlib
import gc
import logging
import os
import posixpath
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from stampede.errors import BadInput
from stampede.service.files.lone_policy import policy_stamp
from stampede.service.serving.app import App
from stampede.service.serving.decision_log import DecisionLog
from stampede.service.serving.episodes import MOST_EPISODES, Episodes
from stampede.service.serving.listening import Listener
from stampede.service.serving.messages import ObservationReader, Refusal
from stampede.service.serving.metrics import Metrics
from stampede.service.serving.served import Served, Version
from stampede.service.terminal import without_repeats
from stampede.signals import stop_requests
from stampede.threads import torch_threads
from stampede.working_folder import located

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
        table = Episodes(ObservationReader(served.spec, bounds), served, decisions, episodes)
        loop = stack.enter_context(listener.running(App(table, metrics, listener.token, served.change)))
        if follow:
            following = _follow(served, lambda: policy_stamp(source, which), open_version, follow)
            stack.callback(asyncio.run_coroutine_threadsafe(following, loop).cancel)
        logger.info(f"Serving version {first.name} at {listener.url}: {served.spec}")
        yield listener.url


def _beside(source: str | Path, other: str) -> str:
    """A request may name only what lies in the folder that holds the server's own run or file."""

    def normal(path: str) -> str:
        return path.rstrip("/") if "://" in path else os.path.normpath(located(path))

    folder = posixpath.dirname(re.sub(r"/checkpoints/[^/]+$", "", normal(str(source)))).rstrip("/")
    if not (other := normal(other)).startswith(f"{folder}/") or re.search(r"::|/\.\.(/|$)", other):
        raise Refusal(403, f"The server changes only to a version that it keeps, or to a policy in {folder}/.")
    return other


async def _follow(served: Served, stamp: Callable[[], str], read: Callable[[], Version], seconds: float) -> None:
    """Changes to each new policy at the server's source. So a change by request holds until there is another one."""
    seen_stamp, seen_name = "", served.current.name
    while True:
        await asyncio.sleep(seconds)
        try:
            if (newest := await asyncio.to_thread(stamp)) != seen_stamp:
                version, seen_stamp = await asyncio.to_thread(read), newest
                if version.name != seen_name:
                    seen_name = version.name
                    served.change_to(version)
        except Exception as error:  # a user's encoder may raise anything, and the next policy may be sound
            logger.warning(f"The server stays at version {served.current.name}. {error}")


def until_stopped(server: contextlib.AbstractContextManager[str]) -> None:
    with stop_requests() as stop, without_repeats(), server:
        gc.freeze()  # or each full collection would walk through torch's objects, and requests would wait for it
        while not stop.signal:
            time.sleep(0.1)

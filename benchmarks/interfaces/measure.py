"""The time and memory of every command and of the Python API, on a small input and a large one.

    python -m benchmarks interfaces
    python -m benchmarks interfaces "stampede export" Player

Each measurement has a process of its own. A command is timed from its start, and a function once torch has been
imported. Exits 1 if the CPU time or the memory grows by more than 1.5 times as much as the input.
"""

import contextlib
import functools
import io
import itertools
import multiprocessing
import os
import resource
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil
import torch

from benchmarks.interfaces import cases
from benchmarks.interfaces.cases import Timed
from benchmarks.result_file import ResultFile, parser_for

_SHORTEST = 0.3  # seconds; a quicker call is repeated


def measure(prepare: Callable[[int], Timed], size: int) -> dict[str, float]:
    """One fork prepares, and a second one is timed, so that the memory of preparing does not count."""

    def timed(call: Timed) -> dict[str, float]:
        is_command = getattr(call, "func", None) is subprocess.run
        before, began = _usage(is_command), time.monotonic()
        sampled: dict[int, float] = {}
        if is_command:
            threading.Thread(target=_sample_descendants, args=[sampled], daemon=True).start()
        for calls in itertools.count(1):  # noqa: B007
            call()
            if (seconds := time.monotonic() - began) > _SHORTEST:
                break
        cpu, memory = _usage(is_command) - before
        cpu = max(cpu, sum(sampled.copy().values()))
        return {"seconds": seconds / calls, "cpu_seconds": cpu / calls, "memory_mb": memory}

    return _in_fork(lambda: _in_fork(functools.partial(timed, prepare(size))))


def _sample_descendants(cpu_seconds: dict[int, float]) -> None:
    """Nobody waits for most of Ray's processes, so their time does not count as that of children."""
    while True:
        time.sleep(0.1)
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                cpu_seconds[process.pid] = sum(process.cpu_times()[:2])


def _usage(of_command: bool) -> np.ndarray:
    """The CPU time and the peak memory in MB: of the children, or of this process with their time."""
    peak = resource.getrusage(resource.RUSAGE_CHILDREN if of_command else resource.RUSAGE_SELF).ru_maxrss
    return np.array([sum(os.times()[2 * of_command : 4]), peak / 1000])


def _in_fork(function: Callable[[], dict[str, float]]) -> dict[str, float]:
    def answer() -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            theirs.send(function())

    ours, theirs = multiprocessing.Pipe()
    (process := multiprocessing.get_context("fork").Process(target=answer)).start()
    theirs.close()
    result = ours.recv()
    process.join()
    return result


def main() -> int:
    parser = parser_for("interfaces", __doc__)
    parser.add_argument("names", nargs="*", default=[""], help="the beginnings of the cases' names")
    results, scales = ResultFile(options := parser.parse_args()), True
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        cases.folder = Path(scratch)
        for name, case in ((name, case) for name, case in cases.CASES.items() if name.startswith(tuple(options.names))):
            measured = [measure(case.prepare, size) for size in case.sizes]
            result = {key: [float(f"{each[key]:.3g}") for each in measured] for key in measured[0]}
            if case.bare:
                bare = [measure(case.bare, size) for size in case.sizes]
                result["bare_cpu_seconds"] = [float(f"{each['cpu_seconds']:.3g}") for each in bare]
            results.add({"name": name, "unit": case.unit, "sizes": case.sizes} | result)
            allowed = 1.5 * case.sizes[-1] / case.sizes[0]
            scales &= result["cpu_seconds"][-1] <= allowed * result["cpu_seconds"][0]
            scales &= result["memory_mb"][-1] <= allowed * max(10, result["memory_mb"][0])
    return int(not scales)

"""Running the jobs of a check side by side, each in a new Python process. Those processes run this module."""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from gymnasium.vector.utils import CloudpickleWrapper

from stampede.importing import command_running
from stampede.working_folder import starting_folder

T = TypeVar("T")
_PATIENCE = 60  # seconds


def in_children(jobs: Sequence[Callable[[], T]], variables: Sequence[Mapping[str, str]] = ()) -> list[T | None]:
    """Each job has its own environment `variables`. A job that cannot be sent, fails or hangs gives None."""
    with ThreadPoolExecutor() as pool:
        return list(pool.map(_in_child, jobs, variables or [{}] * len(jobs)))


def _in_child(job: Callable[[], T], variables: Mapping[str, str]) -> T | None:
    environment = {**os.environ, **variables}
    # Each object that cannot be pickled raises an error of its own choice.
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(Exception):
        sent, result = pickle.dumps(CloudpickleWrapper(job)), Path(folder, "result")
        command = [*command_running(__name__), str(result)]
        with contextlib.suppress(subprocess.TimeoutExpired):  # a simulator may hang only when its process ends
            subprocess.run(
                command, input=sent, env=environment, cwd=starting_folder(), capture_output=True, timeout=_PATIENCE
            )
        return pickle.loads(result.read_bytes())  # which the child has just written
    return None


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(pickle.dumps(pickle.loads(sys.stdin.buffer.read())()))

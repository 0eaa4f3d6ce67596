"""The life of a process that holds one copy of an environment. It answers each request with one message."""

import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from stampede.arrays import Array
from stampede.envs.calls import EnvCall
from stampede.envs.config import EnvConfig
from stampede.envs.copies import Copy, blank_step
from stampede.envs.fork_server import Channel
from stampede.envs.info import Measures
from stampede.envs.observed import Misfit
from stampede.envs.spec import Spec
from stampede.errors import BadInput
from stampede.seeds import derive_seed, seed_globals

Played = tuple[bytes, Measures, bool]
"""The answer to a reset or a step: the copy's records, its measures, and whether its episode is over."""


class Failure(NamedTuple):
    """The answer if the user's code has raised an exception."""

    traceback: str


def blank_records(spec: Spec, lanes: int, config: EnvConfig) -> Array:
    """A step as one record for each lane, so that a copy's part of it travels as plain bytes."""
    step = blank_step(spec, lanes, config)
    records = np.zeros(lanes, np.dtype([(key, array.dtype, array.shape[1:]) for key, array in step.items()], True))
    for key, array in step.items():
        records[key] = array
    return records


class CopyProcess:
    """A request is the name of a method and its arguments."""

    def __init__(self, kind: type[Copy], make: Callable[[], Any], spec: Spec, config: EnvConfig) -> None:
        self._kind, self._make, self.spec, self.config = kind, make, spec, config
        self._copy: Copy | None = None

    def serve(self, channel: Channel) -> None:
        while True:
            method, *args = channel.receive()
            try:
                answer = getattr(self, method)(*args)
            except (Misfit, BadInput) as error:
                answer = error
            except Exception:
                answer = Failure(traceback.format_exc())
            sys.stdout.flush()  # what the environment has printed
            channel.send(answer)

    def reset(self, seed: int, episode: int, calls: Sequence[EnvCall]) -> Played:
        """The first one makes the environment, and makes the `calls` that the copies before it have had."""
        if self._copy is None:
            seed_globals(derive_seed(seed, "simulators", episode))
            self._records = blank_records(self.spec, self.spec.agents, self.config)
            rows = {key: self._records[key] for key in self._records.dtype.names or ()}
            self._copy = self._kind(self._make(), self.spec, self.config, rows)
            for call in calls:
                self.call(call)
        seed_globals(derive_seed(seed, "simulators at play", episode))
        self._copy.reset(seed, episode)
        return self._records.tobytes(), {}, False

    def step(self, commands: bytes) -> Played:
        assert self._copy
        tree = self.spec.action_tree
        self._copy.step(np.frombuffer(commands, tree.dtype).reshape(-1, *tree.shape))
        return self._records.tobytes(), self._copy.measures(), self._copy.over

    def call(self, call: EnvCall) -> None:
        assert self._copy
        call.apply(self._copy.env)

    def close(self) -> None:
        if self._copy:
            self._copy.env.close()

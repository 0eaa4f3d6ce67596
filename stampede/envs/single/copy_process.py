"""The life of a process that holds one copy of an environment. It answers each request with one message."""

import gc
import pickle
import random
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector.utils import CloudpickleWrapper

from stampede.arrays import Array
from stampede.envs.calls import EnvCall
from stampede.envs.config import EnvConfig
from stampede.envs.single.copies import Copy, blank_step
from stampede.envs.single.generators import seed_generators
from stampede.envs.spec import Spec
from stampede.envs.steps.info import Measures
from stampede.envs.steps.observed import Misfit
from stampede.errors import BadInput
from stampede.forks import Channel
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
    """A request is the calls that the environment has yet to get, the name of a method, and its arguments.

    The simulator's own modules are imported only after the fork, so that what they open belongs to one copy. The
    `libraries` that they use are imported before it, and shared.
    """

    def __init__(
        self, kind: type[Copy], make: Callable[[], Any], libraries: Sequence[str], spec: Spec, config: EnvConfig
    ) -> None:
        self._kind, self._make = kind, pickle.dumps(CloudpickleWrapper(make))
        self.libraries, self.spec, self.config = libraries, spec, config
        self._copy: Copy | None = None

    def serve(self, channel: Channel) -> None:
        try:
            while (request := channel.receive())[1] != "close":
                answer = self._answer(*request)
                sys.stdout.flush()  # what the environment has printed
                channel.send(answer)
        finally:  # also if the owner has been killed, as an actor is that moves to another node
            self._close()

    def _answer(self, calls: Sequence[EnvCall], method: str, *args: Any) -> Any:
        try:
            if self._copy is None:
                self._copy = self._make_copy(*args)
            for call in calls:
                call.apply(self._copy.env)
            return getattr(self, method)(self._copy, *args)
        except (Misfit, BadInput) as error:
            return error
        except Exception:
            failure = Failure(traceback.format_exc())
        if method != "check":  # this copy is about to be replaced
            self._close()
        return failure

    def check(self, copy: Copy) -> None:
        """Only has the calls made."""

    def reset(self, copy: Copy, seed: int, episode: int, *_: float) -> Played:
        self._seed_shared_generators(derive_seed(seed, "simulators at play", episode))
        copy.reset(seed, episode)
        return self._records.tobytes(), {}, False

    def step(self, copy: Copy, commands: bytes) -> Played:
        tree = self.spec.action_tree
        copy.step(np.frombuffer(commands, tree.dtype).reshape(-1, *tree.shape))
        return self._records.tobytes(), copy.measures(), copy.over

    def _make_copy(self, seed: int, episode: int, pause: float = 0) -> Copy:
        time.sleep(pause)
        make = pickle.loads(self._make)
        # The fork server has frozen its objects, so these are the generators that the simulator's modules have made.
        kinds = np.random.Generator, np.random.RandomState, random.Random
        self._generators = [each for each in gc.get_objects() if type(each) in kinds]
        self._seed_shared_generators(derive_seed(seed, "simulators", episode))
        self._records = blank_records(self.spec, self.spec.agents, self.config)
        rows = {key: self._records[key] for key in self._records.dtype.names or ()}
        return self._kind(make(), self.spec, self.config, rows)

    def _seed_shared_generators(self, seed: int) -> None:
        """Copies in one process would share these and draw in turn. Here they would all draw the same numbers."""
        seed_globals(seed)
        seed_generators(self._generators, seed)

    def _close(self) -> None:
        copy, self._copy = self._copy, None
        try:
            if copy:
                copy.env.close()
        except Exception:
            traceback.print_exc()
        sys.stdout.flush()

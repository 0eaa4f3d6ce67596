"""Clients' episodes as the actor plays them: as a batch whose lanes are ready when their clients are."""

import pickle
import socket
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from stampede.arrays import Array, Arrays
from stampede.envs.batch import EnvBatch, Totals
from stampede.envs.calls import EnvCall
from stampede.envs.single.processes import ProcessSettings
from stampede.envs.source import Source
from stampede.envs.spec import Spec, with_keys
from stampede.envs.steps.observed import blank
from stampede.errors import BadInput
from stampede.forks import Channel
from stampede.importing import check_arguments, import_callable, import_module, is_transient

_SPACES = ("observation_space", "action_space")
_OUTCOME = {"reward": np.float32, "score": np.float64, "terminated": bool, "truncated": bool, "lost": bool}


class Link(NamedTuple):
    """How the actor reaches the driver's `Lanes`."""

    host: str
    port: int
    secret: bytes


class ExternalSource(Source):
    """It knows only the spaces. The driver gives it a `link` before it travels to the actor."""

    link: Link
    why_lanes_wait = "env.external"
    why_no_hindsight = "clients cannot be asked for compute_reward"
    processes: ProcessSettings | None = ProcessSettings()  # since each lane has its own pace, as such copies do

    def probe(self) -> Spec:
        """A class is made only if it does not have the spaces itself. It is never reset or stepped."""
        config, (module, _, name) = self.config, self.name.partition(":")
        found = None if is_transient(self.name) else getattr(import_module(module, "env.external"), name, None)
        if config.kwargs or not all(isinstance(getattr(found, space, None), spaces.Space) for space in _SPACES):
            check_arguments(make := import_callable(self.name, "env.external"), self.name, **config.kwargs)
            found = make(**config.kwargs)
            getattr(found, "close", lambda: None)()
        observations, actions = (getattr(found, space, None) for space in _SPACES)
        if not (isinstance(observations, spaces.Space) and isinstance(actions, spaces.Space)):
            raise BadInput(f"env.external: {self.name} must have an observation_space and an action_space.")
        masked = bool(getattr(found, "action_masks", False))
        return Spec(with_keys(observations, config.observation_keys), actions, masked, config.frame_stack)

    def make_batch(self, spec: Spec, count: int) -> "ClientBatch":
        return ClientBatch(spec, count, self.link)


class ClientBatch(EnvBatch):
    """A lane without a client is like an environment that takes long to reset."""

    lost_go_on = True

    def __init__(self, spec: Spec, count: int, link: Link) -> None:
        self.env, self._spec, self._count, self._link = None, spec, count, link
        self._channel: Channel | None = None
        self._lost = self._finished = 0

    def reset(self, seed: int, first: int = 0) -> Arrays:
        """A new connection takes all lanes from their episodes, which then go on as if they were new ones."""
        self.close()
        self._channel = Channel(socket.create_connection(self._link[:2]))
        self._channel.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._channel.socket.sendall(self._link.secret)
        self._observed = blank(self._spec, self._count)
        return self._observed | {"absent": np.ones(self._count, bool)}

    def step(self, commands: Array | None, acting: Array | None = None) -> Arrays:
        assert self._channel
        lanes = range(self._count) if acting is None else np.flatnonzero(acting).tolist()
        message = pickle.dumps(([], None) if commands is None else (lanes, commands[lanes]))
        self._channel.socket.sendall(len(message).to_bytes(4) + message)
        step = {key: values.copy() for key, values in self._observed.items()}
        step |= {key: np.zeros(self._count, kind) for key, kind in (_OUTCOME | {"ready": bool, "idle": bool}).items()}
        for lane, record in self._channel.receive().items():
            for key, value in (record | {"ready": True}).items():
                step[key][lane] = value
        self._observed = {key: step[key] for key in self._observed}
        self._lost += int((step["lost"] & ~step["idle"]).sum())
        self._finished += int((step["terminated"] | step["truncated"]).sum())
        return step

    def measures(self, lanes: Any) -> Arrays:
        return {}

    def call(self, call: EnvCall) -> None:
        raise BadInput("The simulators of env.external call the run, so the run cannot call them.")

    def take_totals(self) -> Totals:
        (lost, finished), self._lost, self._finished = (self._lost, self._finished), 0, 0
        return {"train/lost_share": (lost, lost + finished)} if lost + finished else {}

    def close(self) -> None:
        if self._channel:
            self._channel.close()

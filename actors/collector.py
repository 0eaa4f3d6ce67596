"""An actor's work: play, and cut what happened into chunks."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from stampede.actors.inference import REPORTED, InferencePolicy
from stampede.actors.rollout import rollout
from stampede.arrays import Array, Arrays
from stampede.capture.graph import Speedups
from stampede.envs.bounds import BoundsCheck
from stampede.envs.calls import EnvCall
from stampede.envs.source import Source
from stampede.envs.vector import Envs, Episode
from stampede.policies.base import Policy
from stampede.policies.weights import Weights
from stampede.replay.chunks import Chunk, newest_frames
from stampede.seeds import derive_seed, seed_globals
from stampede.settings import DEVICES, setting


@dataclass
class ActorsConfig:
    """The processes that play."""

    count: int | None = setting(
        None, "Actors; `null` is one for each CPU but two, or half as many for Atari on a GPU.", low=1, high=4096
    )
    envs: int = setting(16, "Environments in each actor.", low=1, high=65_536)
    total_envs: int | None = setting(
        None, "Instead of `envs`: environments in the whole run, which the actors share out.", low=1, high=1 << 20
    )
    chunk: int = setting(32, "Steps of each environment between exchanges with replay.", low=1, high=65_536)
    device: str = setting("auto", "Where the policy runs; `auto` takes a GPU for a large network.", choices=DEVICES)
    compile: bool = setting(True, "Compile the policy on a GPU.")
    capture: bool = setting(True, "Replay the policy as a CUDA graph on a GPU.")
    overlap: bool | None = setting(
        None, "Step half of `envs` while the policy runs for the other half. `null` does on a GPU, if `envs` is even."
    )


class Collector:
    """Actor number `index` of `config.count`. `stampede.replay.chunks` describes its rows, and `whole` chunks."""

    waits_for_lanes = False

    def __init__(
        self,
        config: ActorsConfig,
        index: int,
        source: Source,
        policy: Policy,
        seed: int,
        whole: bool = False,
        bounds: BoundsCheck | None = None,
    ) -> None:
        self._config, self.index, self._spec, self._whole = config, index, policy.spec, whole
        seed_globals(derive_seed(seed, "simulators", index))
        self.bounds = bounds or BoundsCheck(policy.spec)
        names = [f"actor {index}", f"actor {index}'s second half"][: 1 + bool(config.overlap)]
        self._groups = [
            Envs(source, policy.spec, config.envs // len(names), derive_seed(seed, name), name) for name in names
        ]
        if source.config.check_seeding:  # a constructor may have fixed them, alike in every actor
            seed_globals(derive_seed(seed, "simulators at play", index))
        self._width = config.envs * policy.spec.agents
        self._reported: list[Arrays] = [{} for _ in names]
        self._stepping_share = 0.0
        self._unfinished: Iterator[Chunk | None] | None = None
        self._seed, self._restarts = derive_seed(seed, "restart", index), 0

        torch.manual_seed(derive_seed(seed, "actor", index))
        device = torch.device(config.device)
        # Interleaved, so that every actor covers the whole range of ranks.
        rank = torch.linspace(0, 1, (config.count or 1) * config.envs)[index :: config.count]
        rank = rank.repeat_interleave(policy.spec.agents)
        # A policy has few kernels, and a pool of compilers for every actor would cost more than it saves.
        speedups = Speedups.on(device, "actors", config.compile, config.capture, compile_threads=1)
        self.inference = InferencePolicy(policy, rank.view(len(names), -1), device, speedups)
        self.inference.audit()

    @property
    def mid_chunk(self) -> bool:
        return self._unfinished is not None

    @property
    def version(self) -> int:
        return self.inference.version

    def load(self, weights: Weights) -> None:
        self.inference.load(weights)

    def collect(self, seconds: float = math.inf) -> Chunk | None:
        """None if the chunk takes longer than `seconds`. The next call then goes on with it."""
        deadline, steps = time.monotonic() + seconds, self._unfinished or self._play()
        while not (chunk := next(steps)) and time.monotonic() < deadline:
            pass
        self._unfinished = None if chunk else steps
        return chunk

    def start_over(self) -> None:
        """Resets every environment after a chunk may have been lost, so that replay cannot join new rows to an old
        episode. The next permit then brings weights.
        """
        self._reset()
        self.inference.version = -1

    def call(self, call: EnvCall) -> None:
        replaced = [envs.call(call) for envs in self._groups]
        if any(replaced):
            self._reset()

    def take_episodes(self) -> list[Episode]:
        return [episode for envs in self._groups for episode in envs.take_episodes()]

    def metrics(self) -> dict[str, float]:
        """What the latest policy calls really used, and how much of the latest chunk's time the environments took."""
        calls = list(filter(None, self._reported)) or [{}]  # a group may have yet to take its first step
        used = {key.removeprefix(REPORTED): float(np.mean([call[key] for call in calls])) for key in calls[0]}
        return used | {"weight_version": self.inference.version, "stepping_share": self._stepping_share}

    def close(self) -> None:
        for envs in self._groups:
            envs.close()

    def _reset(self) -> None:
        self._restarts, self._unfinished = self._restarts + 1, None
        for group, envs in enumerate(self._groups):
            envs.reset(derive_seed(self._seed, f"envs {group}", self._restarts))

    def _play(self) -> Iterator[Chunk | None]:
        began, stepped = time.monotonic(), sum(envs.seconds_stepping for envs in self._groups)
        first_obs = [envs.obs for envs in self._groups]
        rows = []
        for group, obs, decided, outcome in rollout(self._groups, self.inference.act, self._config.chunk):
            self._reported[group] = {key: decided.pop(key) for key in list(decided) if key.startswith(REPORTED)}
            del decided["command"]
            rows.append(newest_frames(self._spec, obs) | decided | outcome)
            yield None

        columns = {key: [row[key] for row in rows] for key in rows[0]}
        if self._whole:
            self._add_ends(columns, first_obs)
        stacked = {key: _by_time(column, self._width) for key, column in columns.items()}
        self._check_bounds(stacked)
        stepping = sum(envs.seconds_stepping for envs in self._groups) - stepped
        self._stepping_share = stepping / (time.monotonic() - began)
        yield Chunk(self.index, self.inference.version, int((~stacked["final"]).sum()), stacked)

    def _check_bounds(self, rows: Arrays) -> None:
        first = self._spec.frames - 1 if self._whole else 0
        played = {part.key: rows[part.key][first : first + self._config.chunk] for part in self._spec.parts}
        self.bounds.check_limits(played, ~rows["final"])

    def _add_ends(self, columns: dict[str, list[Array]], first_obs: list[Arrays]) -> None:
        for envs in self._groups:
            for key, array in newest_frames(self._spec, envs.obs).items():
                columns[key].append(array)
        if "memory" in columns:
            columns["memory"].extend(self.inference.memory.numpy(force=True))
        for part in self._spec.all_parts:
            older = range(self._spec.frames - 1)
            columns[part.key][:0] = [obs[part.key][:, frame] for frame in older for obs in first_obs]


def _by_time(column: list[Array], lanes: int) -> Array:
    """From each step's groups, one after the other, to [time, lane, ...]."""
    joined = np.concatenate(column)
    return joined.reshape(-1, lanes, *joined.shape[1:])

"""A trained policy behind the protocol: its versions, and the batches in which it decides."""

import asyncio
import dataclasses
import hashlib
import logging
from collections import OrderedDict, defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stampede.arrays import Arrays
from stampede.envs.spaces.dummy import random_observations
from stampede.envs.spec import AGENT, Spec
from stampede.envs.steps.observed import stack_frames
from stampede.envs.wrapping.conversion import Conversion
from stampede.errors import BadInput
from stampede.policies.decider import MEMORY, Decider
from stampede.policies.weights import Weights
from stampede.redaction import redacted
from stampede.service.serving.episodes import Episode, Reply
from stampede.service.serving.messages import Change, Refusal
from stampede.service.serving.metrics import Metrics
from stampede.service.trained.handover import Handover

log = logging.getLogger(__name__)

_LARGEST_BATCH, KEPT_VERSIONS = 256, 8


def _name_of(weights: Weights, conversion: Conversion) -> str:
    """A hash, so that a version has the same name wherever it is served from."""
    digest = hashlib.sha256(repr(conversion).encode())
    for key in sorted(weights.arrays):
        digest.update(weights.arrays[key].tobytes())
    return digest.hexdigest()[:12]


@dataclass(eq=False)
class Version:
    name: str
    decider: Decider
    origin: dict[str, Any] = dataclasses.field(default_factory=dict)
    threads: int = 1  # of torch. More gain a small network little.

    @classmethod
    def open(
        cls, source: str | Path, which: str, wrapped: bool, explore: float, sample: bool, agent: str | None = None
    ) -> "Version":
        handover = Handover(source, which, wrapped)
        decider, weights = handover.decider(explore, sample, "--wrapped"), handover.file.weights
        if agent is not None:
            decider = decider.of_agent(agent)
        elif (team := handover.policy.spec.team) and team.own:
            raise BadInput(f"The agents' spaces are unequal, so a server is for one: --agent {'|'.join(team.agents)}")
        config, trained = handover.config, {"env_steps": weights.env_steps, "updates": weights.updates}
        origin = {"source": redacted(str(source)), "algorithm": config.algorithm.name} | trained
        version = cls(_name_of(weights, handover.conversion), decider, origin, handover.threads_for(handover.policy))
        version._try_out()
        return version

    @property
    def spec(self) -> Spec:
        return self.decider.policy.spec

    @property
    def blank_memory(self) -> Arrays:
        size = self.decider.policy.memory_size
        return {MEMORY: np.zeros(size, np.float32)} if size else {}

    @property
    def remembers(self) -> bool:
        """Whether a decision depends on the episode's earlier observations."""
        return bool(self.blank_memory) or self.spec.frames > 1

    def _try_out(self) -> None:
        """The first call is also the slowest, and no request should wait for it."""
        memory = {key: zeros[None] for key, zeros in self.blank_memory.items()}
        decided = self.decider.decide(random_observations(self.spec, 1) | memory, np.random.default_rng())
        if not _is_finite(decided):
            raise BadInput(f"The policy in {self.origin['source']} gives actions that are NaN or infinite.")


Compute = Callable[[Version, Arrays, bool], Awaitable[Arrays]]
"""Decides for a batch, as `Decider.decide` does."""


class Carried(NamedTuple):
    """What an episode carries from one decision to the next, without an axis for the batch."""

    version: Version
    frames: Arrays
    memory: Arrays


class _Asked(NamedTuple):
    obs: Arrays
    with_value: bool
    answer: asyncio.Future[Arrays]


class Served:
    """All requests that have arrived by the time that the policy is free make one batch, so that none waits for more.

    `compute` has so many `slots`, and is by default this thread. `open_version` takes a source, and `best` or `latest`.
    """

    def __init__(
        self,
        first: Version,
        metrics: Metrics,
        open_version: Callable[[str | None, str | None], Version] | None = None,
        compute: Compute | None = None,
        slots: int = 1,
    ) -> None:
        self.spec, self._metrics, self._open = first.spec.with_critic("own"), metrics, open_version
        self._compute, self._slots, self._rng = compute or self._compute_here, slots, np.random.default_rng()
        self._waiting: defaultdict[Version, list[_Asked]] = defaultdict(list)
        self._working: set[asyncio.Task[None]] = set()
        self._kept: OrderedDict[str, Version] = OrderedDict()
        self._changing = asyncio.Lock()
        self._use(first)

    @property
    def joins_late(self) -> bool:
        return not self.current.remembers

    def _use(self, version: Version) -> None:
        self.current = self._kept[version.name] = version
        self._kept.move_to_end(version.name)
        if len(self._kept) > KEPT_VERSIONS:
            self._metrics.forget(self._kept.popitem(last=False)[0])
        self._metrics.version.info({"version": version.name})

    async def change(self, message: Change) -> dict[str, Any]:
        """The old version answers until the new one has been read and tried."""
        assert self._open
        async with self._changing:
            version = self._kept.get(message.source or "")
            self.change_to(version or await asyncio.to_thread(self._open, message.source, message.policy))
            return self.describe()

    def change_to(self, version: Version) -> None:
        own, other = (dataclasses.replace(spec.with_critic("own"), frames=1) for spec in (self.spec, version.spec))
        if not (other.fits(own) and other.observations == own.observations and other.padded == own.padded):
            shown = (own, other) if str(own) != str(other) else (own.padded, other.padded)
            raise Refusal(409, f"The spaces differ. The server has {shown[0]}, and that policy has {shown[1]}.")
        if version.name != self.current.name:
            log.info(f"Serving version {version.name}, from {version.origin['source']}.")
            self._use(version)

    def describe(self) -> dict[str, Any]:
        kept = [{"version": name} | version.origin for name, version in reversed(self._kept.items())]
        return kept[0] | {"earlier": kept[1:]}

    async def decide(self, episode: Episode, observed: Arrays, with_value: bool) -> Reply:
        version, frames, memory = self._carried_by(episode)
        if version.spec.frames > 1:
            newest = {key: values[None] for key, values in observed.items()}
            stacked = stack_frames(version.spec, newest, np.array([episode.steps * bool(frames)]), frames)
            frames = {part.key: stacked[part.key] for part in self.spec.parts}
        obs = observed | {key: values[0] for key, values in frames.items()} | memory
        obs["step"] = np.array(episode.steps, np.int32)
        if self.spec.team and version.spec.team:
            obs[AGENT] = np.array(version.spec.team.agents.index(self.spec.team.agents[episode.agent]))

        answer: asyncio.Future[Arrays] = asyncio.get_running_loop().create_future()
        self._waiting[version].append(_Asked(obs, with_value, answer))
        if len(self._working) < self._slots:
            self._working.add(asyncio.create_task(self._work()))
        decided = await answer
        memory = {key: decided[key].copy() for key in memory}  # a view would keep its whole batch alive
        value = float(decided["value"]) if "value" in decided else None
        carried = Carried(version, frames, memory) if frames or memory else None
        return Reply(
            decided["command"], version.name, float(decided["log_probability"]), value, carried, decided["best"]
        )

    def pay(self, episode: Episode | None, reward: float) -> None:
        self._metrics.rewards.observe(reward)

    def end(self, episode: Episode, observed: Arrays | None, terminated: bool) -> None:
        pass

    def _carried_by(self, episode: Episode) -> Carried:
        """A running episode moves to the current version, unless that cannot use its memory or lacks its frames."""
        current = self.current
        if episode.state is None:
            if episode.steps and not self.joins_late:  # it began under a version that remembers nothing
                current = next((each for each in reversed(self._kept.values()) if not each.remembers), current)
            return Carried(current, {}, current.blank_memory)
        carried: Carried = episode.state
        moves = not (carried.memory or current.blank_memory) and current.spec.frames == carried.version.spec.frames
        return carried._replace(version=current) if moves else carried

    async def _work(self) -> None:
        while self._waiting:
            version = next(iter(self._waiting))
            waiting = self._waiting.pop(version)
            if waiting[_LARGEST_BATCH:]:
                self._waiting[version] = waiting[_LARGEST_BATCH:]
            await self._answer(version, waiting[:_LARGEST_BATCH])
        self._working.discard(asyncio.current_task())

    async def _answer(self, version: Version, batch: list[_Asked]) -> None:
        """If a batch fails, each of its requests is tried alone, so that only the one at fault fails."""
        try:
            obs = {key: np.array([asked.obs[key] for asked in batch]) for key in batch[0].obs}
            decided = await self._compute(version, obs, any(asked.with_value for asked in batch))
            if not _is_finite(decided):
                raise BadInput("The policy gives NaN or infinity for this observation.")
        except Exception as error:  # a user's encoder may raise anything
            if len(batch) > 1:
                for asked in batch:
                    await self._answer(version, [asked])
            elif not batch[0].answer.done():
                batch[0].answer.set_exception(error)
            return
        self._metrics.count_batch(version.name, len(batch))
        for row, asked in enumerate(batch):
            if not asked.answer.done():  # a server that stops may have cancelled it
                asked.answer.set_result({key: values[row, ...] for key, values in decided.items()})

    async def _compute_here(self, version: Version, obs: Arrays, with_value: bool) -> Arrays:
        return version.decider.decide(obs, self._rng, with_value)


def _is_finite(decided: Arrays) -> bool:
    return all(np.isfinite(values).all() for values in decided.values())

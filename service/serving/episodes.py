"""The protocol's rules: the order of an episode's requests, repeated requests, and how many episodes are remembered."""

import asyncio
import json
import time
import uuid
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from stampede.arrays import Array, Arrays
from stampede.datasets.decisions.files import Row
from stampede.errors import BadInput, nearest
from stampede.service.serving.decision_log import DecisionLog
from stampede.service.serving.messages import Act, End, ObservationReader, Refusal, Reward, Start

MOST_EPISODES = 10_000
_KEPT_REWARD_IDS = 32  # of each episode


@dataclass(eq=False)
class Episode:
    name: str
    steps: int = 0  # decisions so far
    agent: int = 0  # in a team
    state: Any = None  # the `Responder`'s own
    asked: int | None = None  # a hash of the latest request for an action
    answer: dict[str, Any] = field(default_factory=dict)  # to that
    paid: bool = False  # whether any decision has had a reward
    reward_ids: list[str] = field(default_factory=list)
    ended: bool = False
    earlier_steps: int = 0  # the most that an ended episode of the same name has had
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class Reply(NamedTuple):
    command: Array
    version: str
    log_probability: float | None = None
    value: float | None = None
    state: Any = None  # the episode's from now on, if the decision counts
    best: Array | None = None  # the command without exploration

    def as_logged(self) -> dict[str, Any]:
        """The reply's columns in a decision log."""
        actions = {"action": self.command, "best_action": self.command if self.best is None else self.best}
        texts = {name: json.dumps(command.tolist()) for name, command in actions.items()}
        return texts | {"log_probability": self.log_probability, "version": self.version}


class Responder(Protocol):
    """What decides: a trained policy, or a run that is training."""

    @property
    def joins_late(self) -> bool:
        """Whether it can take over in the middle of an episode that it knows nothing of."""

    async def decide(self, episode: Episode, observed: Arrays, with_value: bool) -> Reply: ...

    def pay(self, episode: Episode | None, reward: float) -> None:
        """`episode` is None if it is not running."""

    def end(self, episode: Episode, observed: Arrays | None, terminated: bool) -> None: ...

    def describe(self) -> dict[str, Any]: ...


class Episodes:
    """Beyond `capacity` running episodes, the one that has been silent for longest is forgotten."""

    def __init__(
        self,
        reader: ObservationReader,
        responder: Responder,
        log: DecisionLog | None = None,
        capacity: int = MOST_EPISODES,
    ) -> None:
        self.reader, self.responder, self._log, self.capacity = reader, responder, log, capacity
        self.running: OrderedDict[str, Episode] = OrderedDict()
        self._ended: OrderedDict[str, Episode] = OrderedDict()  # kept apart, so that they push no running one out
        self.forgotten = 0

    async def start(self, message: Start) -> dict[str, Any]:
        name = message.episode or uuid.uuid4().hex
        if (episode := self.running.get(name)) and episode.steps:
            raise Refusal(409, f"The episode {name} is running. End it, or choose another name.")
        return {"episode": (episode or self._add(Episode(name))).name}

    async def act(self, name: str, message: Act) -> dict[str, Any]:
        observed, agent = self.reader.observed(message), self._index_of(message.agent)
        asked = hash((message.step, message.id, *(values.tobytes() for values in observed.values())))
        if message.step == 0 and name in self._ended:
            self._add(Episode(name))
        episode = self._find(name, message.step, message.step == 0 or self.responder.joins_late)
        async with episode.lock:
            step = episode.steps
            name_is_reused = message.step == 0 and episode.paid and not message.id
            if asked == episode.asked and (message.step is not None or message.id) and not name_is_reused:
                return episode.answer
            if episode.ended:
                raise Refusal(409, f"The episode {name} has ended. Start a new one.")
            _check_order(episode, message.step)
            if episode.asked is not None and agent != episode.agent:
                raise BadInput(f"The episode {name} is another agent's. Each agent has an episode of its own.")
            episode.agent = agent
            await self._pay_along(episode, message.reward)
            reply = await self.responder.decide(episode, observed, message.value)
            if self._log is not None:
                await self._write("decision", episode, step, observed, **reply.as_logged())
            episode.steps, episode.asked, episode.state = step + 1, asked, reply.state
            episode.answer = {
                "action": _to_json(self.reader.action(reply.command)),
                "probability": None if reply.log_probability is None else float(np.exp(reply.log_probability)),
                "log_probability": reply.log_probability,
                "version": reply.version,
                "step": step,
            } | ({"value": reply.value} if message.value else {})
            return episode.answer

    async def reward(self, name: str, message: Reward) -> dict[str, Any]:
        known = self.running.get(name) or self._ended.get(name)
        if message.step is None or (known and not known.steps <= message.step < known.earlier_steps):
            async with (episode := self._find(name, None, False)).lock:
                return {"step": await self._pay(episode, message)}
        return {"step": await self._pay(Episode(name, message.step + 1, ended=True), message)}

    async def end(self, name: str, message: End) -> dict[str, Any]:
        if message.observation is None and not message.terminated:
            raise BadInput("Give the final observation, or say that the episode has terminated.")
        observed = None if message.observation is None else self.reader.observed(message)
        async with (episode := self._find(name, message.step, True)).lock:
            _check_order(episode, message.step)
            await self._pay_along(episode, message.reward)
            if not episode.ended:
                if episode.steps:
                    await self._write("end", episode, episode.steps, observed, terminated=message.terminated)
                self.responder.end(episode, observed, message.terminated)
                episode.ended, episode.state, episode.asked, episode.answer = True, None, None, {}
                self.running.pop(name, None)
                self._ended[name] = episode
                if len(self._ended) > self.capacity:
                    self._ended.popitem(last=False)
        return {"steps": episode.steps}

    def _find(self, name: str, step: int | None, may_add: bool) -> Episode:
        if episode := self.running.get(name):
            self.running.move_to_end(name)
            return episode
        if episode := self._ended.get(name):
            return episode
        if step is None or not may_add:
            raise Refusal(
                404,
                f"There is no episode {name}. It has not been started, or the server has restarted, or it was the "
                f"longest silent of more than {self.capacity:,}. Start a new one.",
            )
        return self._add(Episode(name, step))

    def _add(self, episode: Episode) -> Episode:
        if earlier := self._ended.pop(episode.name, None):
            episode.earlier_steps = max(earlier.steps, earlier.earlier_steps)
        self.running[episode.name] = episode
        if len(self.running) > self.capacity:
            self.running.popitem(last=False)
            self.forgotten += 1
        return episode

    async def _pay_along(self, episode: Episode, reward: float | None) -> None:
        """Pays a reward that has come with another request. Its id keeps a repeat of that from paying again."""
        if reward is not None:
            await self._pay(episode, Reward(reward=reward, step=None, id=f"along:{episode.steps}:{reward}"))

    async def _pay(self, episode: Episode, message: Reward) -> int:
        step = episode.steps - 1 if message.step is None else message.step
        if not 0 <= step < episode.steps:
            raise Refusal(409, f"A reward follows its decision, and {episode.name} has had {episode.steps} of them.")
        if message.id not in episode.reward_ids:
            await self._write("reward", episode, step, reward=message.reward, reward_id=message.id)
            self.responder.pay(None if episode.ended else episode, message.reward)
            episode.paid = True
            if message.id:
                episode.reward_ids = [*episode.reward_ids[1 - _KEPT_REWARD_IDS :], message.id]
        return step

    async def _write(self, kind: str, episode: Episode, step: int, seen: Arrays | None = None, **columns: Any) -> None:
        try:
            if self._log is not None:
                await self._log.write(Row(kind, time.time(), episode.name, episode.agent, step, **columns), seen)
        except OSError as error:
            raise Refusal(503, f"The log cannot be written, so this request has not counted: {error}") from None

    def _index_of(self, agent: str | None) -> int:
        if not (team := self.reader.spec.team):
            if agent is not None:
                raise BadInput("The policy plays no team, so it takes no agent.")
            return 0
        if agent not in team.agents:
            raise BadInput(f"agent must be one of {', '.join(team.agents)}.{nearest((agent or '')[:99], team.agents)}")
        return team.agents.index(agent)


def _check_order(episode: Episode, step: int | None) -> None:
    if step not in (None, episode.steps):
        raise Refusal(409, f"The episode {episode.name} is at step {episode.steps}, not {step}.")


def _to_json(action: Any) -> Any:
    if isinstance(action, dict):
        return {str(name): _to_json(inner) for name, inner in action.items()}
    if isinstance(action, tuple):
        return list(map(_to_json, action))
    return action.tolist() if isinstance(action, np.ndarray | np.generic) else action

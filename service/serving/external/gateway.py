"""A run's answer to its clients: each of their episodes is for training or for an evaluation."""

import asyncio
import contextlib
import copy
import logging
import math
import statistics
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

from stampede.actors.score import Score
from stampede.arrays import Arrays
from stampede.policies.decider import Decider
from stampede.policies.weights import Weights
from stampede.service.serving.app import App
from stampede.service.serving.episodes import Episode, Episodes, Reply
from stampede.service.serving.external.lanes import Lanes, Play
from stampede.service.serving.external.source import ExternalSource
from stampede.service.serving.external.trial import Trial
from stampede.service.serving.listening import Listener
from stampede.service.serving.messages import ObservationReader, Refusal
from stampede.service.serving.metrics import Metrics
from stampede.service.serving.served import Served, Version
from stampede.service.training.plan import Plan

log = logging.getLogger(__name__)

TRAINING, EVALUATION = "training", "evaluation"  # in place of a version
# A client counts as silent after the time that so many steps usually take, but only after these seconds.
_USUAL_STEPS = 20
_SILENCE_FOR_LANE, _SILENCE_FOR_TRIAL = 1.0, 10.0  # losing a lane costs one step, and leaving a trial a whole episode
_SECONDS_BEFORE_WARNING = 10
_SECONDS_BETWEEN_LOOKS, _SECONDS_OF_FAREWELL = 0.1, 1.0


class Gateway:
    """Only `open` and `evaluate` are called in the driver's own thread, and all else in the server's."""

    joins_late = True

    def __init__(self, plan: Plan) -> None:
        self._plan, self._lanes, self._metrics = plan, Lanes(), Metrics()
        self._trial: Trial | None = None
        self._trains = self._is_open = True
        self._heard_at, self._step_seconds = -math.inf, deque([0.0], maxlen=101)  # that clients have lately taken
        self._decider = Decider(copy.deepcopy(plan.policy), sample=plan.config.eval.sample)

    @contextlib.contextmanager
    def open(self, driver_address: str) -> Iterator["Gateway"]:
        """Listens for clients, and for the actor at the address under which that knows this machine."""
        source, env = self._plan.source, self._plan.config.env
        assert isinstance(source, ExternalSource)
        episodes = Episodes(ObservationReader(self._plan.declared), self)
        with (
            contextlib.closing(Listener(env.host, env.port)) as listener,
            listener.running(App(episodes, self._metrics, listener.token)) as self._loop,
        ):
            source.link = asyncio.run_coroutine_threadsafe(self._lanes.open(driver_address), self._loop).result()
            source.notices.append(f"Its clients call {listener.url}.")
            self._loop.call_soon_threadsafe(self._look)
            try:
                yield self
            finally:
                self._loop.call_soon_threadsafe(self._close)
                if self._heard_at > self._silent_since(_SILENCE_FOR_TRIAL) or self._lanes.holders:
                    time.sleep(_SECONDS_OF_FAREWELL)  # in which clients learn that the run has ended

    def evaluate(self, weights: Weights, is_last: bool) -> Future[Score | None]:
        """Gives up any earlier evaluation. The last one ends training, and is given up if the clients have gone."""
        weights.copy_into((decider := copy.deepcopy(self._decider)).policy)
        trial = Trial(self._plan.config.eval, Served(Version(EVALUATION, decider), Metrics()))
        self._loop.call_soon_threadsafe(self._begin, trial, is_last)
        return trial.result

    def describe(self) -> dict[str, Any]:
        return {"version": TRAINING, "algorithm": self._plan.config.algorithm.name}

    async def decide(self, episode: Episode, observed: Arrays, with_value: bool) -> Reply:
        play = episode.state = episode.state or Play()
        self._heard_at = time.monotonic()
        if episode.asked is not None:
            self._step_seconds.append(self._heard_at - play.answered_at)
        while self._is_open:
            trial = self._trial
            # After training, the episodes that are under way are still played, or their clients could begin no others.
            finishes = not self._trains and episode.steps < self._plan.config.eval.max_steps
            if trial and (trial.counts(play, episode.steps) or finishes):
                play.answered_at = time.monotonic()
                return (await trial.decide(play, observed))._replace(state=play)
            if not self._trains:
                break
            if (command := await self._lanes.command_for(play, observed)) is not None:
                return Reply(command, TRAINING, state=play)
        raise Refusal(410, "The run has ended.")

    def pay(self, episode: Episode | None, reward: float) -> None:
        """A reward for an earlier step counts for the latest, since the learner may have had the earlier one."""
        if episode is None:
            raise Refusal(409, "That episode is not running, so the run cannot learn from this reward.")
        play = episode.state = episode.state or Play()
        play.reward, play.total = play.reward + reward, play.total + reward
        self._metrics.rewards.observe(reward)

    def end(self, episode: Episode, observed: Arrays | None, terminated: bool) -> None:
        if play := episode.state:
            self._lanes.end(play, observed or {}, terminated)
            if self._trial:
                self._trial.end(play, episode.steps)

    def _silent_since(self, least: float) -> float:
        return time.monotonic() - max(least, _USUAL_STEPS * statistics.median_high(self._step_seconds.copy()))

    def _begin(self, trial: Trial, is_last: bool) -> None:
        if self._trial:
            self._trial.give_up()
        self._trial = trial
        if is_last:
            self._trains, self._heard_at = False, time.monotonic()
            self._lanes.send_away_all()
        self._lanes.send_away_waiting()

    def _look(self) -> None:
        since, lanes = self._silent_since(_SILENCE_FOR_TRIAL), self._lanes
        lanes.make_room(self._silent_since(_SILENCE_FOR_LANE))
        if self._trial:
            self._trial.drop(lambda play: play.answered_at < since)
            if not self._trains and self._heard_at < since:
                self._trial.give_up()
        count, long_ago = self._plan.config.actors.envs, time.monotonic() - _SECONDS_BEFORE_WARNING
        if lanes.waiting and len(lanes.holders) == count and lanes.waiting[0].answered_at < long_ago:
            log.warning(f"Clients wait, because only {count} episodes are played at once. Raise actors.envs.")
        self._loop.call_later(_SECONDS_BETWEEN_LOOKS, self._look)

    def _close(self) -> None:
        self._is_open = False
        self._lanes.close()

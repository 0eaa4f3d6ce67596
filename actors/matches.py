"""Measuring a policy against opponents. In a game that one agent wins and another loses, the return says nothing."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from stampede.actors.collector import Act
from stampede.actors.evaluation import EvalConfig, Evaluation, Score, Stepwise
from stampede.actors.inference import InferencePolicy
from stampede.arrays import Array, Arrays, Batch, select, to_numpy
from stampede.capture.graph import Speedups
from stampede.envs.source import Source
from stampede.envs.spec import AGENT, Spec
from stampede.envs.vector import Envs
from stampede.policies.base import Policy
from stampede.policies.weights import Weights
from stampede.seeds import derive_seed, own_random_state

RANDOM = "random"
_OPENING = 4  # moves of each agent
_DECIDED_TRIALS, _MOST_TRIAL_STEPS, _TRIAL_SECONDS = 5, 3000, 1.0
_ELO = 400 / math.log(10)  # points for a factor of e in the odds

Side = Callable[[Arrays, Array], Array]
"""Gives commands for all lanes' observations. Only those of the lanes in the mask count."""


class Rung(NamedTuple):
    """An earlier policy that stays a fixed opponent, with the rating that it had."""

    weights: Weights
    rating: float


class Matches(Evaluation):
    """The policy takes the seats in turn, one in each episode, and an opponent takes the others.

    Two policies that always play their best would repeat one game. So against a policy, both sides draw their opening
    moves as they do in training.
    """

    def __init__(
        self,
        config: EvalConfig,
        source: Source,
        policy: Policy,
        opponent: Policy | None,
        rated: bool = False,
        limits: Mapping[str, float] | None = None,
    ) -> None:
        """Without an `opponent`, it plays against random moves. If it is `rated`, it plays against those and against
        each of its `rungs`, whose weights it loads into `opponent`.
        """
        super().__init__(config, source, policy, limits=limits)
        self._opponent, self._rated = opponent, rated
        self.rungs: Sequence[Rung] = ()

    def play(self, seed: int) -> Stepwise[Score]:
        score, points = yield from self._match(seed, None if self._rated else self._opponent)
        self.trace = None  # which is of that match alone
        if self.policy.spec.costs:  # a limit is on all agents' costs, so the policy takes every seat
            score = dataclasses.replace(score, costs=(yield from super().play(seed)).costs)
        if not (self._rated and self._opponent):
            return score
        results, win_rates = [(0.0, points)], {}
        for rung in self.rungs:
            rung.weights.copy_into(self._opponent)
            against, points = yield from self._match(seed, self._opponent)
            results.append((rung.rating, points))
            win_rates[rung.weights.env_steps] = against.win_rate or 0
        rating, error = rating_from(results)
        return dataclasses.replace(score, rating=rating, rating_error=error, earlier_win_rates=win_rates)

    def _match(self, seed: int, opponent: Policy | None) -> Stepwise[tuple[Score, Array]]:
        """The score of the policy's own seat, and each episode's points: the share of the others that it has beaten."""
        spec, lanes, device = self.policy.spec, self._envs.lanes, self._inference.rank.device
        drawn = math.inf if self._config.sample else _OPENING if opponent else 0
        rng = np.random.default_rng(derive_seed(seed, "random opponent"))

        def begin(first: int) -> Act:
            own = _side(self.policy, spec, lanes, drawn, device)
            other = _side(opponent, spec, lanes, drawn, device) if opponent else _random_side(spec, rng)
            env, agent = np.divmod(np.arange(lanes), spec.agents)
            return _seated(own, other, agent == (first + env) % spec.agents)

        played, cut = yield from self._play_episodes(seed, begin, {})
        scores, seats = np.array([episode.scores for episode in played]), np.arange(len(played)) % spec.agents
        own = scores[np.arange(len(played)), seats]
        ahead = np.sign(own[:, None] - scores)  # [episode, agent]
        lost, drew = (ahead < 0).any(1), (ahead == 0).all(1)
        assert spec.team
        by_seat = {name: float(own[seats == i].mean()) for i, name in enumerate(spec.team.agents[: len(played)])}
        score = dataclasses.replace(
            self._score(played, cut, own),
            agent_returns=by_seat,
            win_rate=float((~lost & ~drew).mean()),
            draw_rate=float(drew.mean()),
            loss_rate=float(lost.mean()),
        )
        return score, (1 + ahead.sum(1) / (spec.agents - 1)) / 2


def rating_from(results: Sequence[tuple[float, Array]]) -> tuple[float, float]:
    """The Elo rating that expects the points which were won against opponents of those ratings, and its standard error.

    One draw is added against each opponent, so that winning every game gives a finite rating.
    """
    ratings = np.array([rating for rating, _ in results])
    points = [np.append(each, 0.5) for _, each in results]
    games, won = np.array(list(map(len, points))), sum(map(np.sum, points))
    low, high = ratings.min() - 1e4, ratings.max() + 1e4
    while high - low > 1e-3:
        rating = (low + high) / 2
        expected = 1 / (1 + np.exp((ratings - rating) / _ELO))
        low, high = (rating, high) if games @ expected < won else (low, rating)
    spread = math.sqrt(games @ list(map(np.var, points)))
    return float(rating), float(_ELO * spread / (games @ (expected * (1 - expected))))


def is_zero_sum(source: Source, spec: Spec) -> bool:
    """Whether a few episodes of random play all pay some agents exactly what they cost the others."""
    rng, decided = np.random.default_rng(0), 0
    with own_random_state(), contextlib.closing(Envs(source, spec, 1, 0, "a trial")) as envs:
        for _ in range(min(_MOST_TRIAL_STEPS, int(_TRIAL_SECONDS / max(source.step_time.seconds, 1e-9)))):
            envs.step(spec.action_tree.sample(spec.agents, rng, spec.allowed(envs.obs)))
            for episode in envs.episodes(envs.ended[:1]):
                size = sum(map(abs, episode.scores))
                if abs(episode.score) > 1e-6 * size:
                    return False
                if (decided := decided + (size > 0)) == _DECIDED_TRIALS:
                    return True
    return False


def _seated(own: Side, other: Side, seats: Array) -> Act:
    """`own` plays the lanes in the mask `seats`."""

    def act(obs: Batch, _: int, acting: Array | None) -> Callable[[], Batch]:
        obs, moving = {key: to_numpy(values) for key, values in obs.items()}, True if acting is None else acting
        commands = select(seats, own(obs, seats & moving), other(obs, ~seats & moving))
        return lambda: {"command": commands, "by_opponent": ~seats}

    return act


def _random_side(spec: Spec, rng: np.random.Generator) -> Side:
    return lambda obs, acting: spec.action_tree.sample(len(acting), rng, spec.allowed(obs))


def _side(policy: Policy, spec: Spec, lanes: int, drawn: float, device: torch.device) -> Side:
    """It draws each agent's first moves, as many as `drawn`. The policy may know the agents in another order."""
    assert spec.team and policy.spec.team
    places = np.array([policy.spec.team.agents.index(name) for name in spec.team.agents])
    rank = torch.full((1, lanes), float(policy.evaluation_rank))
    best, drawing = (InferencePolicy(policy, rank, device, Speedups("eval"), samples) for samples in (False, True))

    def decide(obs: Arrays, acting: Array) -> Array:
        obs, draws = obs | {AGENT: places[obs[AGENT]]}, acting & (obs["step"] < drawn)
        commands = best.act(obs, 0, acting)()["command"].astype(spec.action_tree.dtype)
        return select(draws, drawing.act(obs, 0, draws)()["command"], commands) if draws.any() else commands

    return decide

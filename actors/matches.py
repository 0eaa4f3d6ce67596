"""Measuring a policy against opponents. In a game that one agent wins and another loses, the return says nothing."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from stampede.actors.collector import Act
from stampede.actors.config import EvalConfig
from stampede.actors.evaluation import Evaluation, Stepwise
from stampede.actors.inference import InferencePolicy
from stampede.actors.score import Score
from stampede.arrays import Array, Arrays, Batch, select, to_numpy
from stampede.capture.graph import Speedups
from stampede.envs.source import Source
from stampede.envs.spec import AGENT, Spec
from stampede.envs.vector import Envs
from stampede.policies.base import Policy
from stampede.policies.weights import Weights
from stampede.seeds import derive_seed, own_random_state

RANDOM = "random"
_CHANCE_TRIALS, _CHANCE_STEPS = 16, 30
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

    Both play as they would when shipped. In a game without chance, two policies would then repeat one game. So there
    each agent's first move is random, and each such opening is played once with the policy in each seat.
    """

    def __init__(
        self,
        config: EvalConfig,
        source: Source,
        policy: Policy,
        opponent: Policy | None,
        rated: bool = False,
        limits: Mapping[str, float] | None = None,
        capture: bool = False,
    ) -> None:
        """Without an `opponent`, it plays against random moves. If it is `rated`, it plays against those and against
        each of its `rungs`, whose weights it loads into `opponent`.
        """
        super().__init__(config, source, policy, capture, limits)
        self._opponent, self._rated = opponent, rated
        self.rungs: Sequence[Rung] = ()
        with own_random_state():
            self._opens_at_random = opponent is not None and not config.sample and self._needs_openings()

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

    def _needs_openings(self) -> bool:
        """Whether the same moves give the same game with any seed, and leave each agent a move after its first."""
        first = self._trial(0)
        if sum(step == 1 for step, _ in first) < self.policy.spec.agents:
            return False
        return all(self._trial(number) == first for number in range(1, _CHANCE_TRIALS))

    def _trial(self, number: int) -> list[tuple[int, list[bytes]]]:
        """Each mover's step and observation early in one game. All trials draw the same moves."""
        spec, seen = self.policy.spec, list[tuple[int, list[bytes]]]()
        moves = _random_side(spec, np.random.default_rng(0))

        def watch(obs: Arrays, acting: Array) -> Array:
            for lane in np.flatnonzero(acting[: spec.agents]):
                seen.append((int(obs["step"][lane]), [values[lane].tobytes() for values in obs.values()]))
            return moves(obs, acting)

        self._envs.reset(derive_seed(number, "trial"))
        act = _seated(watch, moves, np.ones(self._envs.lanes, bool))
        list(itertools.islice(self._first_episodes(np.arange(self._envs.count) == 0, act, 0), _CHANCE_STEPS))
        return seen

    def _filmed_act(self, envs: Envs, seed: int) -> Act:
        return self._act(envs.lanes, seed, None if self._rated else self._opponent, 0)

    def _act(self, lanes: int, seed: int, opponent: Policy | None, first: int) -> Act:
        """How to play a batch of games, from number `first` on."""
        spec, samples, device = self.policy.spec, self._config.sample, self._inference.rank.device
        env, agent = np.divmod(np.arange(lanes), spec.agents)
        opening, seat = np.divmod(first + env, spec.agents)
        # The policy's own graph has been audited, and a side's has the same operations.
        speedups = Speedups.on(device, "actors", compile=False, capture=self._capture and device.type == "cpu")
        sides = [_side(each, spec, lanes, samples, device, speedups) for each in (self.policy, opponent) if each]
        if opponent is None:
            sides.append(_random_side(spec, np.random.default_rng(derive_seed(seed, "random opponent", first))))
        elif self._opens_at_random:
            seeds = [derive_seed(seed, "opening", int(each)) for each in opening * spec.agents + agent]
            sides = [_opened(side, spec, seeds) for side in sides]
        return _seated(sides[0], sides[1], agent == seat)

    def _match(self, seed: int, opponent: Policy | None) -> Stepwise[tuple[Score, Array]]:
        """The score of the policy's own seat, and each episode's points: the share of the others that it has beaten."""
        spec, begin = self.policy.spec, functools.partial(self._act, self._envs.lanes, seed, opponent)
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
    """Whether a few episodes of random play all pay some agents exactly what they cost the others.

    In a turn-based game, they may also share any fixed sum, as 1 for a win and 0 for a loss. Elsewhere, that may be a
    penalty that only random play always earns.
    """
    rng, decided = np.random.default_rng(0), list[list[float]]()
    with own_random_state(), contextlib.closing(Envs(source, spec, 1, 0, "a trial")) as envs:
        for _ in range(min(_MOST_TRIAL_STEPS, int(_TRIAL_SECONDS / max(source.step_time.seconds, 1e-9)))):
            envs.step(spec.action_tree.sample(spec.agents, rng, spec.allowed(envs.obs)))
            for episode in envs.episodes(envs.ended[:1]):
                if not (size := sum(map(abs, episode.scores))):
                    continue
                decided.append(episode.scores)
                total = sum(decided[0]) if spec.turns else 0
                if abs(episode.score - total) > 1e-6 * size:
                    return False
                if len(decided) >= _DECIDED_TRIALS and (abs(total) <= 1e-6 * size or episode.scores != decided[0]):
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


def _side(policy: Policy, spec: Spec, lanes: int, samples: bool, device: torch.device, speedups: Speedups) -> Side:
    """The policy may know the agents in another order."""
    assert spec.team and policy.spec.team
    places = np.array([policy.spec.team.agents.index(name) for name in spec.team.agents])
    rank = torch.full((1, lanes), float(policy.evaluation_rank))
    inference = InferencePolicy(policy, rank, device, speedups, samples)

    def decide(obs: Arrays, acting: Array) -> Array:
        return inference.act(obs | {AGENT: places[obs[AGENT]]}, 0, acting)()["command"].astype(spec.action_tree.dtype)

    return decide


def _opened(side: Side, spec: Spec, seeds: Sequence[int]) -> Side:
    """Each lane's first move is an allowed one that its seed picks. `side` still sees that turn, for its memory."""

    def decide(obs: Arrays, acting: Array) -> Array:
        commands = side(obs, acting)
        for lane in np.flatnonzero(acting & (obs["step"] == 0)).tolist():
            allowed = spec.allowed({key: values[[lane]] for key, values in obs.items()})
            commands[lane] = spec.action_tree.sample(1, np.random.default_rng(seeds[lane]), allowed)[0]
        return commands

    return decide

"""Measuring a policy's play on fresh episodes."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import torch

from stampede.actors.collector import Act, Collector
from stampede.actors.inference import InferencePolicy
from stampede.actors.trace import Trace
from stampede.actors.video import MOST_FRAMES, Camera
from stampede.arrays import Array
from stampede.capture.graph import Speedups
from stampede.envs.batched.source import VectorSource
from stampede.envs.source import Source
from stampede.envs.steps.info import MOST_KEYS, mean_measures, values_by_key
from stampede.envs.vector import Envs, Episode
from stampede.networks.config import ModelConfig
from stampede.networks.fitting import is_large
from stampede.policies.base import Policy
from stampede.seeds import derive_seed, own_random_state, seed_globals
from stampede.settings import DEVICES, setting

T = TypeVar("T")
Stepwise = Generator[None, None, T]
"""Yields after each step, so that a caller can keep time."""

OF_MATCHES = ("rating", "win_rate")
"""The objectives that are measured against opponents."""
_MOST_ROUNDS = 10  # of `eval.episodes` each, while a limit is too close to call


@dataclass
class EvalConfig:
    """Evaluation, which runs beside training."""

    every_seconds: float = setting(10.0, "Time from the end of one evaluation to the next.", low=0)
    every_steps: int | None = setting(
        None, "Instead: evaluate at each multiple of so many steps, unless one is under way.", low=1
    )
    share: float | None = setting(
        None,
        "With `every_seconds`: evaluation's largest share of all steps. `null` is 0.1 for a slow simulator, "
        "and 0.3 with `env.external`.",
        above=0,
        high=1,
    )
    sample: bool = setting(False, "Draw actions as training does just then, instead of playing the best.")
    objective: str = setting(
        "return",
        "What picks the best policy: `return`, your `info/KEY`, or a game's `rating` or `win_rate`.",
    )
    minimize: bool = setting(False, "A lower objective is better, as for a cost.")
    env_kwargs: dict[str, Any] = setting({}, "Changes to `env.kwargs` for evaluation.")
    device: str = setting("auto", "Where the policy runs; `auto` follows the actors.", choices=DEVICES)
    episodes: int = setting(10, "Episodes in each evaluation; 0 turns evaluation off.", low=0, high=1_000_000)
    envs: int = setting(10, "Episodes played side by side.", low=1, high=4096)
    same_episodes: bool = setting(
        True, "A seed gives the same episodes whatever `envs` is. Runs of the first release keep false."
    )
    max_steps: int = setting(27_000, "An episode that has not ended by then is truncated, and scored as it is.", low=1)
    max_idle_steps: int | None = setting(None, "So is one that has had no reward for this long; `null` never.", low=1)
    video_seconds: float | None = setting(None, "Least time between videos; `null` makes none.", low=0)


@dataclass(frozen=True)
class Score:
    """The result of an evaluation."""

    return_mean: float
    return_std: float
    length_mean: float
    episodes: int
    cut_episodes: int
    """How many did not end by `eval.max_steps` or `eval.max_idle_steps`, or ended because their environment failed."""
    agent_returns: dict[str, float]
    """Each agent's part of a team's return."""
    info: dict[str, float] = field(default_factory=dict)
    """Means of the numbers and flags in the episodes' last infos. It lacks a key that a cut episode lacks, and a flag
    that any episode lacks.
    """
    returns: list[float] = field(default_factory=list)
    """Each episode's return, in an order that only the seed decides."""
    info_values: dict[str, list[float]] = field(default_factory=dict)
    """What each mean in `info` is of. An episode is left out if it lacks the key, or its value is not finite."""
    env_kwargs: dict[str, Any] = field(default_factory=dict, compare=False)
    """The conditions under which it was played."""
    policy: str | None = field(default=None, compare=False)
    """Whether it is the run's `best` or `latest` policy. `env_steps` and `updates` say how long that had trained."""
    env_steps: int | None = field(default=None, compare=False)
    updates: int | None = field(default=None, compare=False)
    against: str | None = field(default=None, compare=False)
    """In a match, `random` or the opponent's run. The returns are then those of the policy's own seat."""
    win_rate: float | None = None
    draw_rate: float | None = None
    loss_rate: float | None = None
    rating: float | None = None
    """During training, in Elo points above random play. It is measured against that and against earlier policies."""
    rating_error: float | None = None
    earlier_win_rates: dict[int, float] = field(default_factory=dict)
    """Against each of those policies, under the steps that it had trained for."""
    costs: dict[str, float] = field(default_factory=dict)
    """For each key of `constraints`, the mean over the episodes of their sums. Empty if all episodes were cut."""

    def value_of(self, objective: str) -> float | None:
        """None unless every episode had it. A mean of the others could hide nearly all failures."""
        if objective == "return":
            return self.return_mean
        if objective in OF_MATCHES:
            return getattr(self, objective)
        key = objective.removeprefix("info/")
        return self.info.get(key) if len(self.info_values.get(key, ())) == self.episodes else None


class Evaluation:
    def __init__(
        self,
        config: EvalConfig,
        source: Source,
        policy: Policy,
        capture: bool = False,
        limits: Mapping[str, float] | None = None,
    ) -> None:
        """While it is unsure whether the policy keeps the `limits`, it plays further episodes."""
        self._limits = limits or {}
        source = source.on(config.device).with_threads(0)  # the end of a run waits for the longest game
        self._config, self._source, self._capture = config, source, capture
        self.policy = policy.eval()
        spec = replace(policy.spec.with_critic("own"), hindsight=0)
        self._envs = Envs(source, spec, min(config.envs, config.episodes), 0, "evaluation")
        self._inference = self._inference_for(self._envs)
        self.trace: Trace | None = None

    def score(self, seed: int) -> Score:
        with own_random_state():
            return to_the_end(self.play(seed))

    def play(self, seed: int) -> Stepwise[Score]:
        def begin(_: int) -> Act:
            self._inference.memory.zero_()
            return self._inference.act

        played, cut = yield from self._play_episodes(seed, begin, self._limits)
        return self._score(played, cut, np.array([episode.score for episode in played]))

    def film(self, seed: int) -> Stepwise[bytes]:
        """One episode, or its first `MOST_FRAMES` steps, as an MP4."""
        has_one_batch = isinstance(self._source, VectorSource)  # its simulator may allow no second one
        camera = Camera(self._source, self.policy.spec, envs=self._envs if has_one_batch else None)
        videos: list[bytes] = []
        closing = contextlib.nullcontext if has_one_batch else contextlib.closing
        with closing(camera.envs) as envs, camera.recording(videos.append) as shoot:
            envs.reset(derive_seed(seed, "evaluation"))
            shoot()
            collector = Collector([envs], self._filmed_act(envs, seed))
            for _ in range(min(MOST_FRAMES, self._config.max_steps)):
                collector.step()
                shoot()
                if envs.ended[0]:
                    break
                yield None
        return videos[0]

    def close(self) -> None:
        self._envs.close()

    def _filmed_act(self, envs: Envs, seed: int) -> Act:
        return self._inference_for(envs).act

    def _play_episodes(
        self, seed: int, begin: Callable[[int], Act], limits: Mapping[str, float]
    ) -> Stepwise[tuple[list[Episode], list[Episode]]]:
        """All episodes, and those that were cut. `begin` says how to act in a batch of them, from that number on."""
        wanted = self._config.episodes
        played: list[Episode] = []
        cut: list[Episode] = []
        seed_globals(derive_seed(seed, "evaluation draws"))
        while len(played) < wanted:
            first, batch = (len(played), 0) if self._config.same_episodes else (0, len(played))
            self._envs.reset(derive_seed(seed, "evaluation", batch), first)
            ended, unfinished = yield from self._first_episodes(wanted - len(played), begin(len(played)), len(played))
            played += sorted(ended + unfinished, key=lambda episode: episode.env)
            cut += unfinished
            if len(played) == wanted < _MOST_ROUNDS * self._config.episodes and _is_unsure(_costs(played, cut), limits):
                wanted += self._config.episodes
        return played, cut

    def _score(self, played: list[Episode], cut: list[Episode], returns: Array) -> Score:
        scores, team = np.array([episode.scores for episode in played]), self.policy.spec.team
        length = float(np.mean([episode.length for episode in played]))
        by_agent = dict(zip(team.agents, scores.mean(0).tolist(), strict=True)) if team else {}
        values = dict(itertools.islice(values_by_key(episode.info for episode in played).items(), MOST_KEYS))
        info = {key: float(np.mean(own)) for key, own in values.items() if _has_mean(key, own, played, cut)}
        costs = mean_measures(_costs(played, cut))
        mean, spread = float(returns.mean()), float(returns.std())
        return Score(mean, spread, length, len(played), len(cut), by_agent, info, returns.tolist(), values, costs=costs)

    def _first_episodes(self, count: int, act: Act, first: int) -> Stepwise[tuple[list[Episode], list[Episode]]]:
        """One from each of up to `count` environments, ended or cut. The first to end would be the short ones."""
        envs, config = self._envs, self._config
        playing, idle = np.arange(envs.count) < count, np.zeros(envs.count, int)
        ended: list[Episode] = []
        cut: list[Episode] = []
        collector = self.trace.collector(envs, act, first, playing) if self.trace else Collector([envs], act)
        while playing.any():
            yield None
            envs.pause(~playing)
            collector.step()
            if not envs.on_host:
                envs.start_review()()  # which raises the faults that were counted on the device
            moved = playing & (True if envs.ready is None else envs.by_env(envs.ready).any(1))
            over, length = (envs.by_env(envs.state[key]).max(1) for key in ("over", "length"))
            paid = envs.by_env(envs.latest["reward"]).any(1)
            idle = np.where(moved, np.where(paid, 0, idle + 1), idle)
            stuck = ~over & ((idle == config.max_idle_steps) | (length >= config.max_steps))
            failed = envs.by_env(envs.latest["lost"])[:, 0] if "lost" in envs.latest else np.zeros_like(over)
            ended += envs.episodes(moved & over & ~failed)
            cut += envs.episodes(moved & (stuck | failed))
            playing &= ~(moved & (over | stuck))
        return ended, cut

    def _inference_for(self, envs: Envs) -> InferencePolicy:
        """Captured, but not compiled: that would take longer than it saves."""
        device = torch.device("cuda" if self._config.device == "cuda" else "cpu")
        speedups = Speedups.on(device, "actors", compile=False, capture=self._capture or device.type == "cpu")
        rank = torch.full((1, envs.lanes), float(self.policy.evaluation_rank))
        inference = InferencePolicy(self.policy, rank, device, speedups, self._config.sample)
        inference.audit()
        return inference


def evaluates_on_gpu(source: Source, policy: Policy, model: ModelConfig) -> bool:
    """Where there is one. A `TensorEnv` runs anywhere, but another library's batch may need it."""
    return is_large(policy, model) or (isinstance(source, VectorSource) and not source.captured)


def to_the_end(steps: Stepwise[T]) -> T:
    try:
        while True:
            next(steps)
    except StopIteration as stop:
        return stop.value


def _costs(played: list[Episode], cut: list[Episode]) -> list[dict[str, float]]:
    """Each episode's, or none if all were cut. A cut one would look cheap, so it costs at least the others' mean."""
    unfinished = set(map(id, cut))
    whole = [dict(episode.costs) for episode in played if id(episode) not in unfinished]
    means = mean_measures(whole)
    return whole + [{key: max(mean, episode.costs[key]) for key, mean in means.items()} for episode in cut if whole]


def _is_unsure(played: list[dict[str, float]], limits: Mapping[str, float]) -> bool:
    """Whether no limit is clearly broken, and one may be. The best of many evaluations would be one that had luck."""
    if not played:
        return False
    costs = np.array([[episode[key] for key in limits] for episode in played])
    room, error = np.array([*limits.values()]) - costs.mean(0), 3 * costs.std(0) / np.sqrt(len(played))
    unseen = ~costs.any(0)  # a rare cost that has not occurred yet shows no spread
    return bool((room >= -error).all() and ((room < error) | unseen | (len(played) < 5)).any())


def _has_mean(key: str, values: list[float], played: list[Episode], cut: list[Episode]) -> bool:
    """A number such as the time to the goal may be of some episodes only. A rate of success would then be too high."""
    return all(key in episode.info for episode in (played if set(values) <= {0, 1} else cut))

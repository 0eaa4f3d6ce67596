"""Measuring a policy's play on fresh episodes."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Mapping
from dataclasses import replace
from typing import TypeVar

import numpy as np
import torch

from stampede.actors.collector import Act, Collector
from stampede.actors.config import EvalConfig
from stampede.actors.inference import InferencePolicy
from stampede.actors.score import Score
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

T = TypeVar("T")
Stepwise = Generator[None, None, T]
"""Yields after each step, so that a caller can keep time."""

_MOST_ROUNDS = 10  # of `eval.episodes` each, while a limit is too close to call
_NEAR, _ROUGH = 0.15, 0.03  # shares of a limit: the room that is left, and three standard errors of the cost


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

    def count_steps(self) -> int:
        """The agents' steps on the host since the last call, also in matches and episodes that no score shows."""
        return self._envs.start_review()()

    def close(self) -> None:
        self._envs.close()

    def _filmed_act(self, envs: Envs, seed: int) -> Act:
        return self._inference_for(envs).act

    def _play_episodes(
        self, seed: int, begin: Callable[[int], Act], limits: Mapping[str, float]
    ) -> Stepwise[tuple[list[Episode], list[Episode]]]:
        """All episodes, and those that were cut. `begin` says how to act in a batch of them, from that number on.

        An episode whose environment fails is played once more, since its return so far may be far too good or bad.
        """
        wanted = self._config.episodes
        played: list[Episode] = []
        cut: list[Episode] = []
        seed_globals(derive_seed(seed, "evaluation draws"))
        while len(played) < wanted:
            first, batch = (len(played), 0) if self._config.same_episodes else (0, len(played))
            left, done = np.arange(self._envs.count) < wanted - len(played), list[Episode]()
            for is_last_try in (False, True):
                self._envs.reset(derive_seed(seed, "evaluation", batch), first)
                ended, stuck, failed = yield from self._first_episodes(left.copy(), begin(len(played)), len(played))
                cut += stuck + failed * is_last_try
                done += ended + stuck + failed * is_last_try
                left[[episode.env for episode in done]] = False
                if not failed:
                    break
            played += sorted(done, key=lambda episode: episode.env)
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

    def _first_episodes(self, playing: Array, act: Act, first: int) -> Stepwise[tuple[list[Episode], ...]]:
        """Plays one episode in each environment of the mask `playing`. Taking the first to end would favour short ones.

        Returns those that have ended, those that were cut, and those whose environment has failed.
        """
        envs, config, idle = self._envs, self._config, np.zeros(self._envs.count, int)
        ended, cut, lost = list[Episode](), list[Episode](), list[Episode]()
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
            cut += envs.episodes(moved & stuck)
            lost += envs.episodes(moved & failed)
            playing &= ~(moved & (over | stuck))
        return ended, cut, lost

    def _inference_for(self, envs: Envs) -> InferencePolicy:
        """The policy is captured but not compiled, since compiling would take longer than it saves."""
        device = torch.device("cuda" if self._config.device == "cuda" else "cpu")
        speedups = Speedups.on(device, "actors", compile=False, capture=self._capture)
        rank = torch.full((1, envs.lanes), float(self.policy.evaluation_rank))
        inference = InferencePolicy(self.policy, rank, device, speedups, self._config.sample)
        inference.audit()
        return inference


def evaluates_on_gpu(source: Source, policy: Policy, model: ModelConfig) -> bool:
    """Whether evaluation should take a GPU. A `TensorEnv` runs anywhere, but another library's batch may need one."""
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
    spread = np.vstack([costs, costs.max(0)]).std(0)  # which is higher, if a rare cost has occurred only once or twice
    room, error = np.array([*limits.values()]) - costs.mean(0), 3 * spread / np.sqrt(len(played))
    unseen = ~costs.any(0)  # a rare cost that has not occurred yet shows no spread
    # Policies that are near a limit differ little in their returns, and a rough score would pick one by luck.
    size = np.abs([*limits.values()])
    rough = (room < _NEAR * size) & (error > _ROUGH * size)
    return bool((room >= -error).all() and ((room < error) | rough | unseen | (len(played) < 5)).any())


def _has_mean(key: str, values: list[float], played: list[Episode], cut: list[Episode]) -> bool:
    """A number such as the time to the goal may be of some episodes only. A rate of success would then be too high."""
    return all(key in episode.info for episode in (played if set(values) <= {0, 1} else cut))

"""Measuring a policy's best play on fresh episodes."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from actors.envs.source import EnvSource
from actors.envs.vector import Envs
from actors.policies.base import Policy
from actors.seeds import derive_seed
from actors.settings import setting
from actors.tensors import to_device


@dataclass
class EvalConfig:
    """Evaluation, which runs on a CPU beside training."""

    every_seconds: float = setting(10.0, "Time from the end of one evaluation to the next.", low=0)
    episodes: int = setting(10, "Episodes in each evaluation.", low=1, high=1_000_000)
    envs: int = setting(10, "Episodes played side by side.", low=1, high=4096)
    max_steps: int = setting(27_000, "An episode that has not ended by then is cut, and scored as it is.", low=1)


@dataclass(frozen=True)
class Score:
    return_mean: float
    return_std: float
    length_mean: float
    episodes: int
    cut_episodes: int


class Evaluation:
    def __init__(self, config: EvalConfig, source: EnvSource, policy: Policy) -> None:
        self._config = config
        self.policy = policy.eval()
        self._envs = Envs(source, policy.spec, min(config.envs, config.episodes), 0, "evaluation")

    def score(self, seed: int) -> Score:
        return next(score for score in self.play(seed) if score)

    def play(self, seed: int) -> Iterator[Score | None]:
        """Yields None after each step, so that a caller can keep time, and the score last.

        Only the first episode of each environment counts. Taking the first ones to end would favour
        short episodes.
        """
        envs, wanted = self._envs, self._config.episodes
        played: list[tuple[float, int]] = []
        cut = 0
        while len(played) < wanted:
            envs.reset(derive_seed(seed, "evaluation", len(played)))
            memory = self.policy.blank_memory(envs.count)
            playing = set(range(min(envs.count, wanted - len(played))))
            for _ in range(self._config.max_steps):
                with torch.no_grad():
                    action, memory = self.policy.exploit(to_device(envs.seen, "cpu"), memory)
                    envs.step(self.policy.command(action).numpy())
                for episode in envs.take_episodes():
                    if episode.env in playing:
                        playing.remove(episode.env)
                        played.append((episode.score, episode.length))
                if not playing:
                    break
                yield None
            played += [(envs.scores[env], self._config.max_steps) for env in playing]
            cut += len(playing)
        returns, lengths = np.array(played).T
        yield Score(float(returns.mean()), float(returns.std()), float(lengths.mean()), len(played), cut)

    def close(self) -> None:
        self._envs.close()

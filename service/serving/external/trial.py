"""An evaluation on clients' episodes."""

import concurrent.futures
from collections.abc import Callable

import numpy as np

from stampede.actors.config import EvalConfig
from stampede.actors.score import Score
from stampede.arrays import Arrays
from stampede.service.serving.episodes import Episode, Reply
from stampede.service.serving.external.lanes import Play
from stampede.service.serving.served import Served


class Trial:
    """Scores the next episodes to begin, and waits for all of them: the first to end would be the short ones.

    Its `result` is None if it is given up.
    """

    def __init__(self, config: EvalConfig, served: Served) -> None:
        self._config, self._served = config, served
        self.result: concurrent.futures.Future[Score | None] = concurrent.futures.Future()
        self.playing: dict[Play, int] = {}  # the episodes that count, each with its steps since a reward
        self._episodes: dict[Play, Episode] = {}  # as the policy has seen them, also those that do not count
        self._played: list[tuple[float, int, bool]] = []  # each one's return, its length, and whether it was cut

    def counts(self, play: Play, steps: int) -> bool:
        """Whether the episode's next step is part of the score. It takes a new episode if it needs one."""
        config = self._config
        if not steps and len(self.playing) + len(self._played) < config.episodes and not self.result.done():
            self.playing[play] = 0
        elif play in self.playing:
            self.playing[play] = idle = 0 if play.reward else self.playing[play] + 1
            if steps >= config.max_steps or idle == config.max_idle_steps:
                self.end(play, steps, cut=True)
        return play in self.playing

    async def decide(self, play: Play, observed: Arrays) -> Reply:
        episode, play.reward = self._episodes.setdefault(play, Episode("")), 0
        reply = await self._served.decide(episode, observed, with_value=False)
        episode.steps, episode.state = episode.steps + 1, reply.state
        return reply

    def end(self, play: Play, steps: int, cut: bool = False) -> None:
        self._episodes.pop(play, None)
        if self.playing.pop(play, None) is not None:
            self._played.append((play.total, steps, cut))
        if len(self._played) == self._config.episodes and not self.result.done():
            returns, lengths, cuts = np.array(self._played).T
            means = float(returns.mean()), float(returns.std()), float(lengths.mean())
            self.result.set_result(Score(*means, len(returns), int(cuts.sum()), {}, returns=returns.tolist()))

    def drop(self, is_silent: Callable[[Play], bool]) -> None:
        """Other episodes take the places of those whose clients have fallen silent."""
        for play in list(filter(is_silent, self._episodes)):
            self.playing.pop(play, None)
            del self._episodes[play]

    def give_up(self) -> None:
        self.playing.clear()
        if not self.result.done():
            self.result.set_result(None)

"""A decision log as a dataset, with the spaces and masks of the policy that was served."""

import contextlib
import dataclasses
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from stampede.datasets.checks import Column
from stampede.datasets.config import DatasetConfig
from stampede.datasets.decisions.episodes import Episode, episodes_of
from stampede.datasets.decisions.files import count_events, frame_type, logged_spec, merged
from stampede.datasets.endings import count_as_terminated
from stampede.datasets.reader import PIECE_BYTES, DatasetReader, Steps
from stampede.envs.spec import MASK, Spec
from stampede.errors import BadInput

_MOST_STEPS = 20_000  # in one `Steps`, unless a single episode has more
_MOST_LOST, _FEWEST_LOST = 0.05, 10  # the share and the count of episodes beyond which none is dropped unasked


class DecisionLogReader(DatasetReader):
    def __init__(self, folder: Path, config: DatasetConfig, files: contextlib.ExitStack) -> None:
        counts = config.log_events or count_events(folder)
        self._folder, self._spec = folder, logged_spec(folder, counts)
        if self._spec.team:
            raise BadInput(f"A dataset holds one agent's steps, but {folder} is the log of a team.")
        self._log = files.enter_context(merged(folder, counts))
        episodes, self._left_out = episodes_of(self._log)
        self._unfinished = sum(not episode.ended for episode in episodes)
        self._episodes = _closed(episodes, config)
        if cut := sum(not episode.ended for episode in episodes):
            self._left_out["last decisions of unfinished episodes"] = cut
        self.total_steps = sum(len(episode.decisions) for episode in self._episodes)
        if not self.total_steps:
            raise BadInput(
                f"dataset.path: {folder} holds no step whose outcome is known yet. If nothing follows its "
                "decisions, end their episodes, or set dataset.endings=terminated."
            )

    def spec(self, frames: int) -> Spec:
        return dataclasses.replace(self._spec, frames=frames) if frames > 1 else self._spec

    def steps(self, spec: Spec) -> Iterator[Steps]:
        if not has_units_of(spec, self._spec):
            raise BadInput(
                f"{self._folder} is the log of {self._spec}, but this run has {spec}, or other bounds. A log holds "
                "what clients sent, which is from before env.wrappers. With env.id=null, a run takes the log's spaces."
            )
        most = min(_MOST_STEPS, PIECE_BYTES // frame_type(self._spec).itemsize)
        batch, steps = list[Episode](), 0
        for episode in self._episodes:
            batch.append(episode)
            steps += len(episode.decisions)
            if steps >= most or not episode.ended or episode is self._episodes[-1]:
                yield self._steps_of(batch, spec)
                batch, steps = [], 0

    def describe(self) -> list[str]:
        (versions,) = self._log.execute("SELECT count(DISTINCT version) FROM events").fetchone()
        return [
            f"Versions of the policy in this decision log: {versions:,}. Unfinished episodes: {self._unfinished:,}.",
            *(f"Left out: {count:,} {what}." for what, count in self._left_out.items()),
        ]

    def _steps_of(self, episodes: list[Episode], spec: Spec) -> Steps:
        """Only the last of the `episodes` may be unfinished."""
        rows = [row for episode in episodes for row in episode.decisions.values()]
        last = np.cumsum([len(episode.decisions) for episode in episodes]) - 1
        frames, actions, best_actions, log_probabilities, names, steps, times = self._events(rows)
        observed = np.frombuffer(b"".join(frames), frame_type(self._spec))
        following = observed.copy()
        finals = self._events([episode.final or episode.decisions[0] for episode in episodes])[0]
        following[last] = np.frombuffer(b"".join(finals), observed.dtype)
        for flags in (following[MASK][:, begin:end] for begin, end in spec.action_tree.spans if spec.masked):
            flags |= ~flags.any(1, keepdims=True)  # an ended episode need not offer a move

        ended, terminated, finished, blind = np.zeros((4, len(rows)), bool)
        ended[last] = True
        terminated[last], finished[last], blind[last] = np.transpose(
            [(each.terminated, each.ended, not (each.final or each.terminated)) for each in episodes]
        )
        rewards = [episode.rewards.get(step, 0.0) for episode in episodes for step in episode.decisions]
        paid = Column("", "reward", rewards, locate=lambda row: (f"{self._folder}, episode {names[row]}", steps[row]))
        keys = [part.key for part in spec.parts] + [MASK] * spec.masked
        action, best = (
            spec.action_tree.encode(np.array(json.loads(f"[{','.join(texts)}]"))) for texts in (actions, best_actions)
        )
        return Steps(
            {key: observed[key] for key in keys},
            {key: following[key] for key in keys},
            action,
            paid.numbers(),
            terminated,
            ended,
            finished,
            blind,
            abandoned=not episodes[-1].ended,
            for_estimates={"log_probability": np.array(log_probabilities, np.float32), "served_action": best},
            labels=np.array([[zlib.crc32(f"{each}".encode()) for each in zip(names, times, strict=True)]], np.uint32),
        )

    def _events(self, rows: list[int]) -> list[tuple[Any, ...]]:
        """Some columns of the events in these rows."""
        found = self._log.execute(
            "SELECT observation, action, best_action, log_probability, episode, step, time "
            "FROM json_each(?) AS wanted JOIN events ON events.rowid = wanted.value ORDER BY wanted.key",
            [json.dumps(rows)],
        )
        return list(zip(*found, strict=True))


def has_units_of(spec: Spec, logged: Spec) -> bool:
    """Whether the `logged` steps mean the same to a policy for `spec`. Other bounds may stand for other units."""
    parts = {part.key: part.space for part in logged.parts}
    same = all(parts.get(part.key) == part.space for part in spec.parts)
    return same and (spec.actions, spec.masked) == (logged.actions, logged.masked)


def _closed(episodes: list[Episode], config: DatasetConfig) -> list[Episode]:
    """Decides what becomes of each episode's last step, if the log does not say what followed it.

    The last decision of an unfinished episode may not have been paid yet, so it only serves as a final observation.
    """
    rewards, blind = list[float](), list[bool]()
    ended = [episode for episode in episodes if episode.ended]
    seldom_ended = 2 * len(ended) < len(episodes)  # such clients may mean that nothing follows a decision
    for episode in episodes if seldom_ended else ended:
        last = len(episode.decisions) - 1
        known = range(last + (episode.ended or last in episode.rewards))
        rewards += (episode.rewards.get(step, 0) for step in known)
        blind += (step == last and not (episode.final or episode.terminated) for step in known)
    terminal = count_as_terminated(config, np.array(rewards), np.array(blind, bool), declared=True)
    for episode in episodes:
        if terminal and not episode.final and (episode.ended or seldom_ended or config.endings):
            episode.ended = episode.terminated = True
        elif not episode.ended:
            episode.final = episode.decisions.popitem()[1]
    lost = sum(not episode.decisions for episode in episodes)
    if not config.endings and lost >= _FEWEST_LOST and lost > _MOST_LOST * len(episodes):
        raise BadInput(
            f"dataset.path: {lost:,} of {len(episodes):,} episodes have one decision and no end. If nothing follows "
            "those decisions, set dataset.endings=terminated. To train without them, set dataset.endings=truncated."
        )
    return [episode for episode in episodes if episode.decisions]

"""From a log's events to whole episodes, although events come late or twice and an episode's id may be used again."""

import bisect
import itertools
import sqlite3
from collections import Counter
from dataclasses import dataclass, field

# For each id: the beginnings, the other decisions, the ends and the rewards. Replicas' clocks need not agree.
_EVENTS = """
SELECT episode, rowid, kind, time, step, length(observation), terminated, reward, reward_id FROM events
ORDER BY episode, kind, step > 0 OR kind = 'reward', time, rowid"""


@dataclass(slots=True)
class Episode:
    began: float
    decisions: dict[int, int] = field(default_factory=dict)  # the row of each step's event
    rewards: dict[int, float] = field(default_factory=dict)  # the sum for each step that has been paid
    ended: bool = False
    terminated: bool = False
    final: int | None = None  # the row of the event that holds the final observation


def episodes_of(log: sqlite3.Connection) -> tuple[list[Episode], Counter[str]]:
    """The episodes in the order in which they began, and how many events were left out for each reason."""
    episodes, left_out = list[Episode](), Counter[str]()
    for _, events in itertools.groupby(log.execute(_EVENTS), lambda event: event[0]):
        uses: list[Episode] = []  # of this id
        paid = set[tuple[float, str]]()
        for _, row, kind, time, step, observed, terminated, reward, reward_id in events:
            if kind == "decision" and step == 0:
                uses.append(Episode(time, {0: row}))
                continue
            place = max(0, bisect.bisect(uses, time, key=lambda use: use.began) - 1)
            while kind == "reward" and place and step not in uses[place].decisions:
                place -= 1
            episode = uses[place] if uses else Episode(time)
            if kind == "decision":
                episode.decisions[step] = row  # an earlier answer for this step has not reached the client
                left_out["decisions whose earlier steps are missing"] += not uses
            elif kind == "end":
                if step == len(episode.decisions):
                    episode.ended, episode.terminated, episode.final = True, bool(terminated), observed and row
            elif step not in episode.decisions:
                left_out["rewards for no logged decision"] += 1
            elif reward_id is not None and (episode.began, reward_id) in paid:
                left_out["repeated rewards"] += 1
            else:
                paid.add((episode.began, reward_id))
                episode.rewards[step] = episode.rewards.get(step, 0) + reward
        episodes += [use for use, then in itertools.pairwise(uses) if not _was_asked_again(log, use, then)] + uses[-1:]
    for episode in episodes:
        left_out["decisions whose earlier steps are missing"] += _cut_at_a_gap(episode)
    return sorted(episodes, key=lambda episode: episode.began), +left_out


def _was_asked_again(log: sqlite3.Connection, episode: Episode, following: Episode) -> bool:
    """Whether the `episode` is only a first decision whose answer was lost, so that the client repeated its request."""
    if len(episode.decisions) > 1 or episode.rewards or episode.ended:
        return False
    query = "SELECT count(DISTINCT observation) = 1 FROM events WHERE rowid IN (?, ?)"
    return bool(log.execute(query, [episode.decisions[0], following.decisions[0]]).fetchone()[0])


def _cut_at_a_gap(episode: Episode) -> int:
    """Puts the decisions in their order, and drops those after a missing step. Returns how many it has dropped."""
    steps = itertools.takewhile(episode.decisions.__contains__, itertools.count())
    kept = {step: episode.decisions[step] for step in steps}
    dropped, episode.decisions = len(episode.decisions) - len(kept), kept
    return dropped

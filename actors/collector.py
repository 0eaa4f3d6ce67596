"""The one loop in which a policy plays environments: for training, evaluating and recording alike."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from stampede.actors.inference import REPORTED
from stampede.arrays import Array, Batch
from stampede.envs.steps.observed import newest_frames
from stampede.envs.vector import Envs

Act = Callable[[Batch, int, Array | None], Callable[[], Batch]]
"""Begins to decide for a group's observations, of which only those of the `acting` lanes count. The result waits for
the `command`, what is stored with the step, and what is `REPORTED`.
"""


class Writer(Protocol):
    """Keeps the rows that are played. A lane's row is begun when the lane acts, and ends when it is ready again."""

    def begin_rows(self, group: int, rows: Batch, acting: Array | None) -> None: ...
    def end_rows(self, group: int, outcome: Batch, ready: Array | None) -> None: ...


class Collector:
    """Plays each of the `groups` of environments in turn. While one group steps, a GPU can decide for another."""

    def __init__(self, groups: Sequence[Envs], act: Act, writer: Writer | None = None) -> None:
        self.groups, self.act, self.writer = groups, act, writer
        self._deciding: dict[int, Callable[[], Batch] | None] = {}

    def step(self, more: bool = False) -> None:
        """If `more` steps follow with the same weights, each group's next decision is begun as soon as it can be."""
        for group in range(len(self.groups)):
            if group not in self._deciding:
                self._start_deciding(group)
        for group, envs in enumerate(self.groups):
            deciding = self._deciding.pop(group)
            commands = self.keep_decision(group, deciding()) if deciding else None
            self.keep_outcome(group, envs.send(commands))
            envs.count_measures()
            if more:
                self._start_deciding(group)

    def keep_decision(self, group: int, decided: Batch) -> Any:
        """The half of a step before the environments move. It returns their commands."""
        envs, stored = self.groups[group], {}
        for key, values in decided.items():
            if key.startswith(REPORTED):
                envs.statistics.add(f"actors/{key.removeprefix(REPORTED)}", values, envs.acting)
            elif key != "command":
                stored[key] = values
        if self.writer:
            self.writer.begin_rows(group, newest_frames(envs.spec, envs.obs) | stored, envs.acting)
        return decided["command"]

    def keep_outcome(self, group: int, step: Batch) -> None:
        """The half of a step after the environments have moved."""
        outcome = self.groups[group].advance(step)
        if self.writer:
            self.writer.end_rows(group, outcome, step.get("ready"))

    def _start_deciding(self, group: int) -> None:
        envs = self.groups[group]
        acting = envs.acting
        self._deciding[group] = self.act(envs.obs, group, acting) if acting is None or acting.any() else None

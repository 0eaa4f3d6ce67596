"""Keeping a run's checkpoints and policies up to date, in the background."""

import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Iterator

from stampede.actors.config import EvalConfig
from stampede.arrays import Arrays
from stampede.envs.spec import Spec
from stampede.errors import BadInput, RunFailure
from stampede.learner.saved import Saved
from stampede.networks.rewards.saved import reward_statistics
from stampede.service.config.schema import CheckpointConfig
from stampede.service.files.async_writer import AsyncWriter
from stampede.service.files.checkpoints import Checkpoints
from stampede.service.files.ladder import Ladder
from stampede.service.files.policy_file import PolicyFile
from stampede.service.files.storage import Storage
from stampede.service.files.tensor_file import Damaged
from stampede.service.objective import Objective, Result

log = logging.getLogger(__name__)

_LEARNER, _BEST, _BEST_CHECKPOINT = "the learner's checkpoint", "the best policy", "the best policy's checkpoint"
_LATEST = "the latest policy"
_SECONDS_OF_OUTAGE = 60  # for which the end of a run waits if the storage does not answer
SECONDS_IN_A_HURRY = 5  # a scheduler's SIGKILL follows its SIGTERM soon, and the weights must be rescued before it
_SHARE_FOR_REPLAY = 0.1  # this share of the run's time may go into saving the replay buffer


class CheckpointManager:
    """`saved` is the newest checkpoint, from which a learner starts, whether or not it has reached the disk.

    `writer` takes the small files. Whatever else is given to it, such as the summary, reaches the disk after them.
    """

    def __init__(
        self,
        folder: Storage,
        config: CheckpointConfig,
        spec: Spec,
        objective: Objective | None = None,
        start_from: str = "latest",
        run_files: dict[str, str] | None = None,
    ) -> None:
        """Reads the checkpoint to `start_from`, the `latest` or the `best`, and writes nothing yet.

        Each policy's file carries the `run_files`, with which it opens alone.
        """
        self._run_files = run_files or {}
        self._folder, self._spec, self._keeps_replay = folder, spec, config.replay
        self._checkpoints, self._start_from = Checkpoints(folder, config.keep), start_from
        self.saved = self._checkpoints.read_best() if start_from == "best" else self._checkpoints.read_learner()
        self.written = self.saved
        self.objective = objective or Objective(EvalConfig())
        self.best: Result | None = None
        self.former_best: Saved | None = None  # whose score no longer holds, so that it has to be evaluated again
        self._best_saved: Saved | None = None
        try:
            self._read_best()
        except Damaged as damage:
            with contextlib.suppress(BadInput):
                self.former_best = self._checkpoints.read_best()
            successor = "The best checkpoint's policy" if self.former_best else "The next evaluated policy"
            log.warning(f"{damage}. {successor} replaces it.")
        self._written_best: Result | None = self.best
        self._inherited_best: Result | None = self.best
        self.writer, self._replay_writer = AsyncWriter(), AsyncWriter(retries=False)
        self._next_replay, self._closed = -math.inf, False
        self.ladder = Ladder(folder, self.writer, spec, self.objective)

    def secure_start(self, new_settings: bool = False) -> str | None:
        """Makes sure that the checkpoint from which a run resumes is not lost. Returns the name of any copy of it.

        A start from the best checkpoint saves that as the `latest`. Any other is copied to `best` if there is no such
        checkpoint, or if `new_settings` could ruin all later ones and no evaluation has picked a best one.
        """
        if (first := self.saved) and self._start_from == "best":
            self.save_learner(first)  # or a resume after a kill would start from the earlier latest checkpoint
            return "latest"
        if first and (not self._checkpoints.has_best or (new_settings and not (self.best or self.former_best))):
            self.writer.write(_BEST_CHECKPOINT, lambda: self._checkpoints.write_best(first))
            return "best"
        return None

    @property
    def replay_is_due(self) -> bool:
        return not self._replay_writer.busy and time.monotonic() > self._next_replay

    @property
    def best_on_disk(self) -> Result | None:
        return self._written_best if _BEST in self.writer.failures else self.best

    @property
    def unwritten(self) -> bool:
        """Whether the newest checkpoint or the best policy is only in memory."""
        failed = any(name in self.writer.failures for name in (_LATEST, _BEST_CHECKPOINT))
        return failed or self.written is not self.saved or self._written_best is not self.best

    def read_replay(self, shard: int = 0, shards: int = 1) -> Iterator[Arrays | None]:
        return self._checkpoints.read_replay(shard, shards) if self._keeps_replay else iter(())

    def save_learner(self, saved: Saved) -> None:
        def job() -> None:
            self._checkpoints.write_learner(saved)
            self.written = saved

        self.saved, latest = saved, self._policy_file(saved)
        self.writer.write(_LEARNER, job)
        self.writer.write(_LATEST, lambda: latest.write(self._folder, "latest"))

    @property
    def is_saving_replay(self) -> bool:
        return self._replay_writer.busy

    def save_replay(self, *shards: Iterator[Arrays]) -> None:
        def while_open(pieces: Iterator[Arrays]) -> Iterator[Arrays]:
            for piece in pieces:
                yield piece
                if self._closed:
                    raise RunFailure("the run has ended")

        def job() -> None:
            began = time.monotonic()
            self._checkpoints.write_replay(*map(while_open, shards))
            self._next_replay = began + (time.monotonic() - began) / _SHARE_FOR_REPLAY

        if self._keeps_replay:
            self._replay_writer.write("the replay buffer", job)

    def save_if_best(self, saved: Saved, result: Result) -> bool:
        """Returns whether the policy is the new best. It also wins a tie, except with a policy from before a resume:
        new settings may have ruined a policy that still scores the same.
        """

        def job() -> None:
            self._policy_file(saved, result).write(self._folder, "best")
            self._written_best = result

        if best := self.best:
            ratings_decide = sum(best.excess.values()) == sum(result.excess.values())
            if ratings_decide and best.bar is not None and result.bar is not None:
                # The bar never falls, or a run could get worse by many steps that are each too small to be sure of.
                result = dataclasses.replace(result, bar=max(result.bar, best.bar))
                best = dataclasses.replace(best, objective=best.bar)
            rank, best_rank = self.objective.rank(result), self.objective.rank(best)
            if rank < best_rank or (rank == best_rank and best is self._inherited_best):
                return False
        self._best_saved, self.best = saved, result
        self.writer.write(_BEST, job)
        self.writer.write(_BEST_CHECKPOINT, lambda: self._checkpoints.write_best(saved))
        return True

    def forget_best(self) -> None:
        """Lets the next evaluated policy replace the best one, whatever its score."""
        self.best = self._written_best = None

    def copied_to(self, folder: Storage) -> "CheckpointManager":
        """A manager for another folder, which has begun to write the checkpoints that this one has in memory."""
        other = CheckpointManager(folder, CheckpointConfig(), self._spec, self.objective, run_files=self._run_files)
        if self.saved:
            other.save_learner(self.saved)
        if self._best_saved and self.best:
            other.save_if_best(self._best_saved, self.best)
        return other

    def finish(self, patience: float, hurry: bool = False) -> None:
        """Waits for the last checkpoint."""
        self._replay_writer.wait(patience)
        self.writer.wait(patience, SECONDS_IN_A_HURRY if hurry else _SECONDS_OF_OUTAGE)
        self.writer.check()

    def close(self, patience: float) -> None:
        """Waits for the small files. A replay buffer that is still being written is given up."""
        self._closed = True
        self._replay_writer.close()
        self.writer.close()
        self.writer.wait(patience)

    def _policy_file(self, saved: Saved, result: Result | None = None) -> PolicyFile:
        criteria, rewards = self.objective.criteria if result else None, reward_statistics(saved.state)
        return PolicyFile(saved.weights, self._spec, result, criteria, run_files=self._run_files, rewards=rewards)

    def _read_best(self) -> None:
        if not self._folder.exists(PolicyFile.name("best")):
            return
        file = PolicyFile.read(self._folder, "best")
        if self.objective.is_judged_alike(file.criteria):
            self.best = file.result
        elif near := self._checkpoints.read_best() if self._checkpoints.has_best else self.saved:
            updates = file.weights.updates if file.counts_updates else near.counters.updates
            self.former_best = dataclasses.replace(near, weights=dataclasses.replace(file.weights, updates=updates))

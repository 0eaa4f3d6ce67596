"""Checkpoints, in two numbered series: the learner's state, and the replay buffer.

Any buffer goes with any learner, so a large buffer never holds up the small file that matters most.
"""

import logging
import re
from collections.abc import Iterator
from multiprocessing.pool import ThreadPool

from stampede.arrays import Arrays
from stampede.errors import BadInput
from stampede.learner.saved import Counters, Saved
from stampede.policies.weights import Weights
from stampede.replay.snapshot import cut_out, share_of_lanes
from stampede.service.files.storage import Storage
from stampede.service.files.tensor_file import Damaged, read_tensors, write_tensors

log = logging.getLogger(__name__)

_LEARNER = "checkpoints/learner-{:06}.safetensors"
_BEST = "checkpoints/learner-best.safetensors"  # the best policy's checkpoint, which is never pruned
_REPLAY = "checkpoints/replay-{:06}"
_SHARD = "{}/shard-{:03}"
_INDEX = "{}/index.safetensors"  # written last: a folder without one is no checkpoint
_ROWS = "{}/rows-{:06}.safetensors"
_MOST_WRITERS = 8  # threads


class Checkpoints:
    def __init__(self, storage: Storage, keep: int) -> None:
        self._storage, self._keep = storage, keep
        self._damaged: set[str] = set()
        self._prune_failed = False

    def write_learner(self, saved: Saved) -> None:
        numbers = self._numbers("learner")
        self._write(_LEARNER.format(max(numbers, default=0) + 1), saved)
        self._prune([_LEARNER.format(number) for number in numbers])

    def write_best(self, saved: Saved) -> None:
        self._write(_BEST, saved)

    @property
    def has_best(self) -> bool:
        return self._storage.exists(_BEST)

    def read_best(self) -> Saved:
        if not self.has_best:
            raise BadInput(f"There is no {self._storage.describe(_BEST)}. A run writes it with each new best policy.")
        return self._read(_BEST)

    def read_learner(self) -> Saved | None:
        """The newest checkpoint that is not damaged, or None if the run has saved none."""
        for number in self._numbers("learner"):
            try:
                return self._read(_LEARNER.format(number))
            except Damaged as damage:
                self._pass_over(_LEARNER.format(number), damage)
        if self._numbers("learner"):
            raise BadInput(f"Every checkpoint in {self._storage.describe('checkpoints')} is damaged.")
        return None

    def write_replay(self, *shards: Iterator[Arrays]) -> None:
        """Writes the pieces of each shard's `Snapshot`, side by side. An unsharded buffer is one shard."""
        indexes = [index for pieces in shards if (index := next(pieces, None))]
        if not indexes:
            return
        whole = self._whole_replays()
        for unfinished in set(self._numbers("replay")) - set(whole):
            self._storage.remove(_REPLAY.format(unfinished))
        folder = _REPLAY.format(max(whole, default=0) + 1)
        try:
            if len(shards) == 1:
                self._write_snapshot(folder, indexes[0], shards[0])
            else:
                folders = [_SHARD.format(folder, shard) for shard in range(len(shards))]
                with ThreadPool(min(len(shards), _MOST_WRITERS)) as pool:
                    pool.starmap(self._write_snapshot, zip(folders, indexes, shards, strict=True))
                notes = {"shards": len(shards), "lanes": sum(len(index["head"]) for index in indexes)}
                write_tensors(self._storage, _INDEX.format(folder), {}, notes)
        except Exception:
            self._storage.remove(folder)  # a full disk needs the room
            raise
        self._prune([_REPLAY.format(number) for number in whole])

    def read_replay(self, shard: int = 0, shards: int = 1) -> Iterator[Arrays | None]:
        """The pieces for `ReplayBuffer.restore` in one of `shards`, however many shards have saved them.

        If a piece is damaged, those of the checkpoint before follow.
        """
        for folder in map(_REPLAY.format, self._whole_replays()):
            try:
                saved = self._saved_shards(folder)
                wanted = share_of_lanes(max(lanes.stop for lanes in saved), shard, shards)
                if not wanted:  # fewer lanes were saved than there are shards now
                    return
                needed = {held: saved[held] for held in saved if held.start < wanted.stop and wanted.start < held.stop}
                yield from saved.get(wanted) or cut_out(needed, wanted)
            except Damaged as damage:
                self._pass_over(folder, damage)
                continue
            yield None
            return

    def _write_snapshot(self, folder: str, index: Arrays, pieces: Iterator[Arrays]) -> None:
        count = 0
        for count, piece in enumerate(pieces, 1):
            write_tensors(self._storage, _ROWS.format(folder, count), piece, {})
        write_tensors(self._storage, _INDEX.format(folder), index, {"pieces": count})

    def _read_snapshot(self, folder: str) -> Iterator[Arrays]:
        index, notes = read_tensors(self._storage, _INDEX.format(folder))
        yield index
        for count in range(1, notes["pieces"] + 1):
            yield read_tensors(self._storage, _ROWS.format(folder, count))[0]

    def _saved_shards(self, folder: str) -> dict[range, Iterator[Arrays]]:
        """Each shard's lanes and its snapshot, which is read only when it is iterated."""
        index, notes = read_tensors(self._storage, _INDEX.format(folder))
        if "shards" not in notes:
            return {range(len(index["head"])): self._read_snapshot(folder)}
        return {
            share_of_lanes(notes["lanes"], shard, notes["shards"]): self._read_snapshot(_SHARD.format(folder, shard))
            for shard in range(notes["shards"])
        }

    def _write(self, name: str, saved: Saved) -> None:
        arrays = _prefixed("policy/", saved.weights.arrays) | _prefixed("state/", saved.state)
        notes = {"version": saved.weights.version, "counters": saved.counters._asdict()}
        write_tensors(self._storage, name, arrays, notes)

    def _read(self, name: str) -> Saved:
        arrays, notes = read_tensors(self._storage, name)
        weights = Weights(notes["version"], _inside("policy/", arrays), notes["counters"]["updates"])
        return Saved(Counters(**notes["counters"]), weights, _inside("state/", arrays))

    def _numbers(self, kind: str) -> list[int]:
        """The numbers of the checkpoints of a `kind`, newest first."""
        matches = (re.fullmatch(rf"{kind}-(\d+)(\.safetensors)?", name) for name in self._storage.list("checkpoints"))
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def _whole_replays(self) -> list[int]:
        return [n for n in self._numbers("replay") if self._storage.exists(_INDEX.format(_REPLAY.format(n)))]

    def _pass_over(self, name: str, damage: Damaged) -> None:
        self._damaged.add(name)
        log.warning(f"{damage}. Falling back to the checkpoint before it, if there is one.")

    def _prune(self, older: list[str]) -> None:
        """Removes old checkpoints once a new one is written. A damaged one does not count among those that are kept."""
        kept = [name for name in older if name not in self._damaged][: self._keep - 1]
        try:
            for name in older:
                if name not in kept:
                    self._storage.remove(name)
        except OSError as error:  # as in a bucket that may be written but not deleted from
            if not self._prune_failed:
                log.warning(f"cannot remove old checkpoints: {error}. The new one is saved.")
            self._prune_failed = True


def _prefixed(prefix: str, arrays: Arrays) -> Arrays:
    return {prefix + name: array for name, array in arrays.items()}


def _inside(prefix: str, arrays: Arrays) -> Arrays:
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}

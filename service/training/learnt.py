"""Which logged rows a run's policy has learnt from, so that no estimate judges it on them."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from stampede.arrays import Array, Arrays
from stampede.datasets.config import DatasetConfig
from stampede.datasets.dataset import Dataset, open_dataset
from stampede.datasets.episodes import EpisodeNumbers, Holdout, SplitSample, acted
from stampede.envs.spec import Spec
from stampede.errors import BadInput
from stampede.estimation.fingerprints import Fingerprints, TrainingRows
from stampede.estimation.logs import why_not_estimable
from stampede.service.config.schema import Config
from stampede.service.files.folder import CONFIG, RunFolder
from stampede.service.files.stored import stored_request
from stampede.service.files.tensor_file import read_tensors, write_tensors

_FILE = "learnt-rows.safetensors"
_HOLDOUT = 0.25

Report = Callable[[int, int], None]
"""Is called with the number of steps that have been read, and their total."""


@dataclass(frozen=True)
class Learnt:
    """The rows of the run's own dataset, and of the datasets of the runs that it started from."""

    datasets: tuple[TrainingRows, ...] = ()
    lost: str | None = None  # the path of a further dataset or run, whose rows are no longer known

    def __add__(self, other: "Learnt") -> "Learnt":
        return Learnt(self.datasets + other.datasets, self.lost or other.lost)

    def episodes_in(self, logs: Fingerprints) -> Array:
        """For each episode of `logs`, whether the policy has learnt from it."""
        return np.any([~logs.first[logs.first], *(rows.episodes_in(logs) for rows in self.datasets)], 0)

    @classmethod
    def read(cls, folder: RunFolder) -> "Learnt":
        if not folder.exists(_FILE):
            return cls()
        arrays, notes = read_tensors(folder, _FILE)
        datasets = (
            TrainingRows(arrays[f"codes/{n}"], arrays[f"learnt/{n}"], arrays.get(f"labels/{n}"))
            for n in range(notes["datasets"])
        )
        return cls(tuple(datasets), notes["lost"])

    def write(self, folder: RunFolder) -> None:
        arrays = {f"{name}/{n}": each for n, rows in enumerate(self.datasets) for name, each in rows._asdict().items()}
        present = {name: each for name, each in arrays.items() if each is not None}
        try:
            write_tensors(folder, _FILE, present, {"datasets": len(self.datasets), "lost": self.lost})
        except OSError as error:
            raise BadInput(f"Cannot write to {folder.name}: {error}") from None


def holdout_of(config: Config, spec: Spec, total_steps: int) -> Holdout:
    """By default, a run with an environment holds nothing out: it is scored there, and needs no estimate."""
    share = config.dataset.holdout
    if share is None:
        share = 0 if config.env.name else _HOLDOUT
    return Holdout(0 if why_not_estimable(spec) else share, total_steps)


def learnt_by(run: str, spec: Spec, moved: DatasetConfig | None = None, report: Report = lambda *_: None) -> Learnt:
    """A run of an earlier release has no record of its rows. They are read again, where they were or as `moved`."""
    learnt, visited = Learnt(), set[str]()
    while run not in visited and (folder := RunFolder(run)).exists(CONFIG):
        visited.add(run)
        if folder.exists(_FILE):
            return learnt + Learnt.read(folder)
        config = stored_request(folder).config()
        if config.dataset.path is not None:
            learnt += _read_again(config, folder.read_json("run.json")["dataset_crc32"], spec, moved, report)
        if not config.run.init_from:
            return learnt
        run = config.run.init_from
    return learnt + Learnt(lost=run)


def _read_again(config: Config, checksum: int, spec: Spec, moved: DatasetConfig | None, report: Report) -> Learnt:
    for logs in filter(None, [config.dataset, moved]):
        with contextlib.suppress(BadInput), open_dataset(logs, spec) as reader:
            dataset = Dataset(config.env.clip_reward)
            holdout, recorder = holdout_of(config, spec, reader.total_steps), Recorder(reader.total_steps)
            for piece in dataset.read(reader, spec):
                recorder.add(piece, holdout.of(piece))
                report(dataset.steps, reader.total_steps)
            if dataset.checksum == checksum:
                return recorder.finish(dataset)[1]
    return Learnt(lost=config.dataset.path)


class Recorder:
    """Builds the `Learnt` of a dataset from all its pieces, with at most 18 bytes for each step."""

    def __init__(self, total_steps: int) -> None:
        self._steps, self._codes = 0, np.zeros((2, total_steps), np.uint32)
        self._first, self._held_out = np.zeros((2, total_steps), bool)

    def add(self, piece: Arrays, held_out: Array | None = None) -> None:
        codes, first, _ = Fingerprints.of(piece)
        rows, self._steps = slice(self._steps, self._steps + len(first)), self._steps + len(first)
        if self._steps > len(self._first):
            return  # more steps than were announced, for which the dataset is refused once it has been read
        self._codes[:, rows], self._first[rows] = codes, first
        if held_out is not None:
            self._held_out[rows] = held_out[acted(piece)[:, 0]]

    def finish(self, dataset: Dataset) -> tuple[Fingerprints, Learnt]:
        labels = dataset.take_labels()
        learnt = Learnt((TrainingRows(self._codes, ~self._held_out, labels),))
        return Fingerprints(self._codes, self._first, labels), learnt


def sample_of(logs: DatasetConfig, spec: Spec, learnt: Learnt, most_steps: int) -> Arrays:
    """Episodes for an estimate, with the column `learnt`. Rewards are as logged, even if training clips them."""
    with open_dataset(logs, spec) as reader:
        named = spec if spec.columns else reader.named(spec)
        dataset, recorder = Dataset(clip_reward=False), Recorder(reader.total_steps)
        for piece in dataset.read(reader, named):
            recorder.add(piece)
        prints, _ = recorder.finish(dataset)
        episodes = learnt.episodes_in(prints)
        steps = int(episodes[prints.first.cumsum() - 1].sum())
        sample, numbers = SplitSample(steps, len(prints.first) - steps, most_steps), EpisodeNumbers()
        for piece in Dataset(clip_reward=False, for_estimates=True).read(reader, named):
            sample.add(piece, episodes.take(numbers.of(piece), mode="clip"))
    return sample.rows(episodes)

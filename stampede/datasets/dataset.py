"""A whole dataset as replay rows, laid out as if one environment had played it."""

import contextlib
import zlib
from collections import deque
from collections.abc import Callable, Iterator

import numpy as np

from stampede.arrays import Array, Arrays
from stampede.datasets.config import ColumnsConfig, DatasetConfig
from stampede.datasets.d4rl import D4RLReader
from stampede.datasets.decisions.files import is_decision_log
from stampede.datasets.decisions.reader import DecisionLogReader
from stampede.datasets.episodes import StepNumbers
from stampede.datasets.minari import MinariReader, minari_data, minari_folder
from stampede.datasets.reader import PIECE_BYTES, DatasetReader, Steps
from stampede.envs.spec import Spec
from stampede.errors import BadInput
from stampede.importing import import_extra
from stampede.working_folder import located

_TABLES = (".csv", ".tsv", ".txt", ".parquet", ".gz")
_ARRAYS = (".npz", ".hdf5", ".h5")


@contextlib.contextmanager
def open_dataset(config: DatasetConfig, trained: Spec | None = None) -> Iterator[DatasetReader]:
    """For a policy that is already `trained`, the data's names and actions keep the meaning that they have for it."""
    name = str(config.path)
    path, has_columns = located(minari_folder(name)), config.columns != ColumnsConfig()
    suffix = path.suffix.lower()
    if has_columns and (suffix in _ARRAYS or minari_data(path)):
        raise BadInput(f"dataset.columns is for a .csv or .parquet table, not for {name}.")
    with contextlib.ExitStack() as files:
        if is_decision_log(path):
            yield DecisionLogReader(path, config, files)
        elif has_columns or (suffix in _TABLES and not minari_data(path)):
            import_extra("pyarrow", "data")
            import_extra("duckdb", "data")
            from stampede.datasets.tables.reader import TableReader

            yield TableReader(config, trained, files)
        elif path.is_dir():
            yield MinariReader(path, config)
        elif "://" in name:
            raise BadInput(f"dataset.path: only a table is read from a URI. Set dataset.columns, or download {name}.")
        elif not path.exists():
            fetch = "" if path == located(name) else f" `minari download {name}` fetches a published one."
            raise BadInput(f"dataset.path: there is no file, folder or local Minari dataset {name}.{fetch}")
        elif suffix in _ARRAYS:
            yield D4RLReader(path, config, files, trained)
        else:
            raise BadInput(
                f"dataset.path: {path} must be a .npz, .hdf5, .h5, .csv, .tsv or .parquet file, or a Minari dataset. "
                "For a decision log, name its folder."
            )


class Dataset:
    """Lays a reader's steps out as rows, and keeps count of them."""

    def __init__(self, clip_reward: bool, for_estimates: bool = False) -> None:
        """With `for_estimates`, rows also have the columns that only an estimate uses."""
        self.pieces: deque[Arrays] = deque()  # where the caller of `read` keeps those that it needs
        self.description: list[str] = []  # how the data was understood, for the user
        self._labels: list[Array] = []
        self.rows = self.steps = self.episodes = 0
        self._checksums: dict[str, int] = {}
        self.largest_reward = 0.0  # by its absolute value, after any clipping
        self._clip_reward, self._for_estimates = clip_reward, for_estimates
        self._step_numbers, self._running_return, self._total_return = StepNumbers(), 0.0, 0.0
        self._unfinished_returns: list[float] = []

    @property
    def mean_return(self) -> float:
        """The mean over the finished episodes, or over the unfinished ones if none is finished."""
        return self._total_return / self.episodes if self.episodes else float(np.mean(self._unfinished_returns))

    @property
    def checksum(self) -> int:
        """It is the same however the rows are cut into pieces."""
        return sum(self._checksums.values()) % 2**32

    def take_labels(self) -> Array | None:
        """Those of all steps that have been read. The dataset forgets them, since it is kept while a run trains."""
        labels, self._labels = self._labels, []
        return np.concatenate(labels, 1) if labels else None

    def read(
        self, reader: DatasetReader, spec: Spec, report: Callable[[int], None] = lambda _: None
    ) -> Iterator[Arrays]:
        """Pieces of rows, [time, 1, ...], as `stampede.replay.chunks` describes them. `report` gets the steps read."""
        waiting: list[Arrays] = []
        waiting_bytes = read = 0
        for steps in reader.steps(spec):
            if waiting_bytes >= PIECE_BYTES:
                yield self._piece_of(waiting)
                waiting, waiting_bytes = [], 0
            self._count_returns(steps)
            self._labels += [] if steps.labels is None else [steps.labels]
            waiting.append(self._rows_of(_with_present_rows(steps, spec, read)))
            waiting_bytes += sum(array.nbytes for array in waiting[-1].values())
            report(read := read + len(steps.reward))
        if read != reader.total_steps:
            raise BadInput(
                f"dataset.path: the data lists {reader.total_steps:,} steps, but its episodes hold {read:,}."
            )
        self.description = reader.describe()
        if not self.steps:
            raise BadInput(
                "dataset.path: the data holds no step whose next observation is known. If nothing follows its steps, "
                "set dataset.endings=terminated."
            )
        # A closing row, which belongs to no episode, tells the sampler that the last episode is over.
        stop = {key: np.zeros_like(array[:1]) for key, array in waiting[-1].items()} | {"final": np.ones(1, bool)}
        yield self._piece_of([*waiting, stop])

    def _rows_of(self, steps: Steps) -> Arrays:
        """Each episode gets a row for its final observation. If that is unknown, its last step serves as one."""
        index, step = np.arange(len(steps.reward)), self._step_numbers.of(steps.ended)
        self.steps += int((~steps.blind).sum())

        source = index.repeat(1 + (steps.ended & ~steps.blind))
        added = np.r_[False, source[1:] == source[:-1]]
        rows = {key: values[source] for key, values in steps.observed.items()}
        for key, values in rows.items():
            values[added] = steps.following[key][source[added]]
        if self._for_estimates and steps.for_estimates:
            rows |= {key: values[source] for key, values in steps.for_estimates.items()}
        reward = steps.reward.clip(-1, 1) if self._clip_reward else steps.reward
        self.largest_reward = max(self.largest_reward, float(np.abs(reward).max()))
        return rows | {
            "step": (step[source] + added).astype(np.int32),
            "action": steps.action[source],
            "reward": reward[source] * ~added,
            "terminated": steps.terminated[source] & ~added,
            "truncated": (steps.ended & ~steps.terminated)[source] & ~added,
            "final": added | steps.blind[source],
        }

    def _count_returns(self, steps: Steps) -> None:
        """Uses only sums, so that the mean return is right even if the rows are shuffled."""
        totals = self._running_return + steps.reward.cumsum(dtype=np.float64)
        finished = float(totals[steps.finished][-1]) if steps.finished.any() else 0.0
        self.episodes += int(steps.finished.sum())
        self._total_return += finished
        self._running_return = float(totals[-1]) - finished
        if steps.abandoned:
            self._unfinished_returns.append(self._running_return)
            self._running_return = 0.0

    def _piece_of(self, parts: list[Arrays]) -> Arrays:
        piece = {key: np.concatenate([part[key] for part in parts])[:, None] for key in parts[0]}
        self.rows += len(piece["step"])
        for key, column in piece.items():
            # Stored runs hold the checksum of float32 numbers.
            summed = np.ascontiguousarray(column, np.float32 if column.dtype == np.float64 else None)
            self._checksums[key] = zlib.crc32(summed.data, self._checksums.get(key, 0))
        return piece


def _with_present_rows(steps: Steps, spec: Spec, first: int) -> Steps:
    """Refuses an action that chooses an absent row of a set. Where the set is empty, the policy's own stands in."""
    tree, action = spec.action_tree, steps.action
    for rows, choice in [(each, choice) for each in spec.sets if each.flags for choice in each.choices]:
        allowed, action = spec.allowed(steps.observed), action.copy()
        absent = ~tree.allows(allowed, action)[:, choice]
        for step in np.flatnonzero(absent & spec.present(rows, steps.observed).any(1))[:1]:
            raise BadInput(
                f"dataset.path: the action of step {first + step:,} chooses an absent row of {rows.arrays[0]}. If the "
                f"action does not choose rows, say so in model.sets."
            )
        action.reshape(len(action), -1)[absent, choice] = allowed[absent, slice(*tree.spans[choice])].argmax(1)
    return steps._replace(action=action)

"""Reading logs without a run."""

import csv

import numpy as np

from stampede.datasets.config import ColumnsConfig, DatasetConfig
from stampede.datasets.dataset import Dataset, open_dataset


def read(path, columns=None, trained=None, kind=DatasetConfig, **settings):
    """The spec, the rows that are trained on, and the dataset."""
    with open_dataset(kind(str(path), columns=ColumnsConfig(**columns or {}), **settings), trained) as reader:
        dataset, spec = Dataset(clip_reward=False), reader.spec(1)
        dataset.pieces.extend(dataset.read(reader, spec))
    rows = {key: np.concatenate([piece[key][:, 0] for piece in dataset.pieces]) for key in dataset.pieces[0]}
    return spec, {key: column[~rows["final"]] for key, column in rows.items()}, dataset


def write_table(path, delimiter=",", **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([list(columns), *zip(*columns.values(), strict=True)])
    return path


def read_table(folder, given, columns=None, delimiter=",", trained=None, **settings):
    """`given` are some of the columns id, x, a and r, and any others. By default each row is an episode that ends."""
    count = len(next(iter(given.values())))
    table = {"id": [f"{row:05}" for row in range(count)], "x": [0] * count, "a": [0] * count, "r": [0] * count} | given
    names = {"episode": ["id"], "observations": ["x"], "action": ["a"], "reward": "r"} | (columns or {})
    path = write_table(folder / "logs.csv", delimiter, **table)
    return read(path, names, trained, **{"endings": "terminated"} | settings)

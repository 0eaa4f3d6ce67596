"""Where a collector keeps the rows of a chunk: in a list on the host, or at fixed addresses on a device."""

import numpy as np
import torch
from torch import Tensor

from stampede.arrays import Array, Arrays, Batch, select
from stampede.tensors import Tensors


class RowList:
    """Rows of numpy arrays, in the order in which their lanes were ready. Each group has `width` lanes."""

    def __init__(self, groups: int, width: int) -> None:
        self._lanes_of = np.arange(groups * width).reshape(groups, width)
        self.begun: dict[int, Arrays] = {}  # each group's latest rows, without their outcome
        self.counts = np.zeros(groups * width, int)  # of each lane's rows
        self._rows: list[Arrays] = []
        self._lanes: list[Array] = []

    def begin_rows(self, group: int, rows: Arrays, acting: Array | None) -> None:
        if acting is not None and group in self.begun:
            rows = {key: select(acting, values, self.begun[group][key]) for key, values in rows.items()}
        self.begun[group] = rows

    def end_rows(self, group: int, outcome: Arrays, ready: Array | None) -> None:
        if ready is not None and not ready.any():  # lanes may keep a collector waiting for days
            return
        rows, lanes = self.begun[group] | outcome, self._lanes_of[group]
        if ready is not None:
            rows, lanes = {key: values[ready] for key, values in rows.items()}, lanes[ready]
        self._rows.append(rows)
        self._lanes.append(lanes)
        self.counts[lanes] += 1

    def take(self) -> tuple[Batch, Array]:
        """The rows since the last call, [n, ...], and the lane of each."""
        rows = {key: np.concatenate([each[key] for each in self._rows]) for key in self._rows[0]}
        lanes, self._rows, self._lanes = np.concatenate(self._lanes), [], []
        self.counts[:] = 0
        return rows, lanes


class RowSlots:
    """Tensors [length, width, ...] that a graph can write. Every lane has a row in every step."""

    def __init__(self, length: int, width: int, device: torch.device) -> None:
        self.length, self._lanes = length, np.tile(np.arange(width), length)
        self.cursor = torch.zeros(1, dtype=torch.int64, device=device)
        self._columns: Tensors = {}
        self.counts = np.zeros(width, int)  # which the caller of a graph keeps, since the graph runs no Python

    def begin_rows(self, group: int, rows: Tensors, acting: Array | None) -> None:
        for key, values in rows.items():
            self._column(key, values).index_copy_(0, self.cursor, values[None])

    def end_rows(self, group: int, outcome: Tensors, ready: Array | None) -> None:
        self.begin_rows(group, outcome, ready)
        self.cursor.copy_((self.cursor + 1) % self.length)

    def take(self) -> tuple[Batch, Array]:
        """As `RowList.take`, once all slots are written. The next step overwrites the rows."""
        self.counts[:] = 0
        return {key: column.flatten(0, 1) for key, column in self._columns.items()}, self._lanes

    def _column(self, key: str, example: Tensor) -> Tensor:
        if key not in self._columns:
            self._columns[key] = example.new_zeros(self.length, *example.shape)
        return self._columns[key]

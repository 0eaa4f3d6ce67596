"""A table's columns as a memory-mapped TensorDict, for more rows than fit in memory."""

import ctypes
import mmap
import os
import tempfile
from pathlib import Path

import torch

from stampede.errors import BadInput
from stampede.replay.chunks import Layout
from stampede.tensors import Tensors, torch_type


def mapped_columns(layout: Layout, rows: int, directory: str) -> Tensors:
    """The files lose their names at once, so that their room is given back however the process ends."""
    from tensordict import TensorDict  # takes a second

    columns = {}
    try:
        Path(directory).expanduser().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="stampede-", dir=Path(directory).expanduser()) as folder:
            stored = TensorDict(batch_size=[rows]).memmap_(folder)
            for number, (key, (shape, dtype)) in enumerate(layout.items()):  # a key may be no name for a file
                mapped = stored.make_memmap(str(number), torch.Size([rows, *shape]), dtype=torch_type(dtype))
                with Path(mapped.filename).open("r+b") as file:  # or a full disk would kill the process at some row
                    os.posix_fallocate(file.fileno(), 0, mapped.nbytes)
                columns[key] = mapped.as_subclass(torch.Tensor)
                _expect_random_reads(columns[key])
    except OSError as error:
        raise BadInput(f"replay.directory: cannot keep the buffer in {directory}: {error.strerror}.") from None
    return columns


def _expect_random_reads(column: torch.Tensor) -> None:
    """The system would otherwise read hundreds of kilobytes around each row that is drawn."""
    ctypes.CDLL(None).madvise(ctypes.c_void_p(column.data_ptr()), ctypes.c_size_t(column.nbytes), mmap.MADV_RANDOM)

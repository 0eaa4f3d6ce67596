"""A table's columns as a memory-mapped TensorDict, for more rows than fit in memory."""

import ctypes
import errno
import mmap
import os
import shutil
import tempfile
from pathlib import Path

import torch

from stampede.errors import BadInput
from stampede.replay.chunks import Layout
from stampede.tensors import Tensors, torch_type
from stampede.working_folder import located

_BYTES_AT_ONCE = 1 << 24


def mapped_columns(layout: Layout, rows: int, directory: str) -> Tensors:
    """The files are unlinked once they are mapped, so that their disk space is freed however the process ends."""
    from tensordict import TensorDict  # importing it takes a second

    columns = {}
    try:
        located(directory).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="stampede-", dir=located(directory)) as folder:
            stored = TensorDict(batch_size=[rows]).memmap_(folder)
            for number, (key, (shape, dtype)) in enumerate(layout.items()):  # a key need not be a valid file name
                mapped = stored.make_memmap(str(number), torch.Size([rows, *shape]), dtype=torch_type(dtype))
                _reserve(Path(mapped.filename), mapped.nbytes)
                columns[key] = mapped.as_subclass(torch.Tensor)
                _expect_random_reads(columns[key])
    except OSError as error:
        raise BadInput(f"replay.directory: cannot keep the buffer in {directory}: {error.strerror}.") from None
    return columns


def _reserve(path: Path, size: int) -> None:
    """Takes the file's room on the disk now, since a full disk would otherwise kill the process at some row."""
    with path.open("r+b") as file:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)
        elif size > shutil.disk_usage(path).free:  # macOS has no such call, so the zeros are written
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        else:
            for start in range(0, size, _BYTES_AT_ONCE):
                file.write(bytes(min(_BYTES_AT_ONCE, size - start)))


def _expect_random_reads(column: torch.Tensor) -> None:
    """The system would otherwise read hundreds of kilobytes around each row that is drawn."""
    ctypes.CDLL(None).madvise(ctypes.c_void_p(column.data_ptr()), ctypes.c_size_t(column.nbytes), mmap.MADV_RANDOM)

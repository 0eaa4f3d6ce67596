"""The arrays of a .npz or HDF5 file, read in pieces."""

import contextlib
import math
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from stampede.arrays import Array
from stampede.errors import BadInput
from stampede.importing import import_extra

_DAMAGE = (OSError, EOFError, ValueError, KeyError, RuntimeError, zipfile.BadZipFile, zlib.error, tokenize.TokenError)


class Stored(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[int, int], Array]  # gives the rows from start to stop, which must be asked for in order


class ArrayFile:
    def __init__(self, path: Path, files: contextlib.ExitStack) -> None:
        self._origin = str(path)
        with self._readable("the list of keys"):
            self._openers = (self._open_npz if path.suffix.lower() == ".npz" else self._open_hdf5)(path, files)
        self.keys = list(self._openers)

    def open(self, key: str) -> Stored:
        with self._readable(key):
            return self._openers[key]()

    def pieces(self, key: str, total: int, rows: int) -> Iterator[tuple[int, Array]]:
        """The first `total` rows of that array, `rows` at a time, and where each piece starts."""
        stored = self.open(key)
        for start in range(0, total, rows):
            with self._readable(f"{key}, from row {start}"):
                values = stored.read(start, min(start + rows, total))
            yield start, values

    @contextlib.contextmanager
    def _readable(self, what: str) -> Iterator[None]:
        try:
            yield
        except _DAMAGE as error:
            raise BadInput(f"{self._origin} is cut off or damaged, at {what}: {error}") from None

    def _open_npz(self, path: Path, files: contextlib.ExitStack) -> dict[str, Callable[[], Stored]]:
        archive = files.enter_context(zipfile.ZipFile(path))

        def opener(name: str) -> Callable[[], Stored]:
            return lambda: self._stream_npy(files.enter_context(archive.open(name)), name.removesuffix(".npy"))

        return {name.removesuffix(".npy"): opener(name) for name in archive.namelist()}

    def _stream_npy(self, file: IO[bytes], key: str) -> Stored:
        """`np.load` would read the whole array at once."""
        npy = np.lib.format
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, by_columns, dtype = read_header(file)
        if dtype.hasobject:
            raise BadInput(f"{self._origin}: {key} holds pickled Python objects, which are never loaded. Save numbers.")
        if by_columns:  # in Fortran order, no row is complete before the file's end
            whole = np.frombuffer(file.read(), dtype).reshape(shape, order="F")
            return Stored(shape, dtype, lambda start, stop: whole[start:stop])

        def read(start: int, stop: int) -> Array:
            data = file.read((stop - start) * math.prod(shape[1:]) * dtype.itemsize)
            return np.frombuffer(data, dtype).reshape(stop - start, *shape[1:])

        return Stored(shape, dtype, read)

    def _open_hdf5(self, path: Path, files: contextlib.ExitStack) -> dict[str, Callable[[], Stored]]:
        h5py = import_extra("h5py", "data")
        file = files.enter_context(h5py.File(path, "r"))

        def opener(key: str) -> Callable[[], Stored]:
            return lambda: Stored(file[key].shape, file[key].dtype, lambda start, stop: file[key][start:stop])

        return {key: opener(key) for key in file if isinstance(file[key], h5py.Dataset)}

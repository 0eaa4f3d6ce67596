"""A folder on a disk, at a URI that fsspec can reach, or served by another process."""

import contextlib
import hashlib
import os
import posixpath
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path

from stampede.errors import BadInput
from stampede.service.files.file_system import Files, FileSystem, Outages

_OPEN_FILES = "/proc/self/fd"
_mounts: dict[str, tuple[Files, Path]] = {}  # for each mounted folder, its files and its staging folder


@contextlib.contextmanager
def mounted(folder: str, files: Files) -> Iterator[None]:
    """Inside this context, this process treats `folder` as a remote one that it reaches through `files`."""
    with tempfile.TemporaryDirectory(prefix="stampede-", ignore_cleanup_errors=True) as staging:
        _mounts[folder] = files, Path(staging)
        try:
            yield
        finally:
            del _mounts[folder]


class Storage:
    """Files are named by their path inside it.

    `local` is the folder itself or, for a remote one, a staging folder on this disk for what has to be a real file.
    """

    def __init__(self, where: str | Path, outages: Outages | None = None) -> None:
        self._first_place: Path | None = None
        self._name = str(where) if "://" in str(where) or str(where) in _mounts else str(_lasting(Path(where)))
        digest = hashlib.sha256(self._name.rstrip("/").encode()).hexdigest()[:16]
        self.cache = Path.home() / ".cache" / "stampede" / digest
        self._disk: FileSystem | None = None
        if self._name in _mounts:
            self.files, self._staging = _mounts[self._name]
        else:
            self.files, self._staging = (own := FileSystem(self._name, outages)), self.cache
            self._disk = None if own.remote else own
        self.remote = self._disk is None

    @property
    def local(self) -> Path:
        return Path(os.path.realpath(self._disk.root)) if self._disk else self._staging

    def follow(self) -> None:
        """Keeps using the folder even if it is moved on its disk, through the name that Linux gives an open folder."""
        if self._disk and Path(_OPEN_FILES).is_dir():
            descriptor = os.open(self._disk.root, os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)
            self._disk.root, self._first_place = f"{_OPEN_FILES}/{descriptor}", self.local

    @property
    def name(self) -> str:
        """The path or URI as the user gave it, or the new path if the folder has been moved."""
        moved = self._first_place and self._first_place != self.local and self.local.exists()
        return str(self.local) if moved else self._name

    @property
    def basename(self) -> str:
        return self.name.rstrip("/").rpartition("/")[2]

    def describe(self, name: str) -> str:
        return posixpath.join(self.name, name)

    def exists(self, name: str) -> bool:
        return self.files.call(FileSystem.exists, name)

    def list(self, folder: str) -> list[str]:
        return self.files.call(FileSystem.names, folder)

    def size(self, name: str) -> int:
        return self.files.call(FileSystem.size, name)

    def sizes(self, folder: str) -> dict[str, int]:
        """The size of each file in `folder`, in the order of their names."""
        return {f"{folder}/{name}": size for name, size in self.files.call(FileSystem.sizes, folder).items()}

    def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        return self.files.call(FileSystem.read, name, start, end)

    def write(self, name: str, data: bytes, private: bool = False) -> None:
        """A reader or a crash sees the old file or the new, never a part. Only its owner can read a `private` one."""
        self.files.call(FileSystem.write, name, data, private)

    def remove(self, name: str) -> None:
        """Removes a file, or a folder of files."""
        self.files.call(FileSystem.remove, name)


def write_output(file: str | Path, data: bytes) -> None:
    """Writes a file that the user named."""
    folder, name = posixpath.split(str(file))
    try:
        Storage(folder or ".").write(name, data)
    except OSError as error:
        raise BadInput(f"Cannot write {file}: {error.strerror or error}.") from None


def _lasting(path: Path) -> Path:
    """In a Ray job, whose working folder is deleted when it ends, a relative path starts from the home folder."""
    return Path.home() / path.expanduser() if "runtime_resources" in Path.cwd().parts else path.expanduser()

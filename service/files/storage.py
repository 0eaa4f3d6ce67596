"""A folder on a disk, or at a URI that fsspec can reach."""

import contextlib
import hashlib
import os
import posixpath
import weakref
from pathlib import Path

import fsspec
from fsspec.implementations.local import LocalFileSystem

from stampede.errors import BadInput

_OPEN_FILES = "/proc/self/fd"


class Storage:
    """Files are named by their path inside it. No call is used that would take a name for a pattern.

    `local` is the folder itself or, for a URI, a place on this disk for what has to be a real file.
    """

    def __init__(self, where: str | Path) -> None:
        self._first_place: Path | None = None
        self._name = str(where) if "://" in str(where) else str(_lasting(Path(where).expanduser()))
        root: str
        try:
            files, root = (
                fsspec.url_to_fs(self.name) if "://" in self.name else (LocalFileSystem(), os.path.realpath(self.name))
            )
        except (ValueError, ImportError, OSError) as error:
            raise BadInput(f"Cannot reach {self.name}: {error}") from None
        self._files, self._root = files, root
        self.remote = not isinstance(self._files, LocalFileSystem)
        digest = hashlib.sha256(self.name.rstrip("/").encode()).hexdigest()[:16]
        self.cache = Path.home() / ".cache" / "stampede" / digest

    @property
    def local(self) -> Path:
        return self.cache if self.remote else Path(os.path.realpath(self._root))

    def follow(self) -> None:
        """From now on this is the folder, wherever it is moved on its disk. Linux names an open folder under /proc."""
        if not self.remote and Path(_OPEN_FILES).is_dir():
            descriptor = os.open(self._root, os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)
            self._root, self._first_place = f"{_OPEN_FILES}/{descriptor}", self.local

    @property
    def name(self) -> str:
        """As the user gave it, unless it has been moved."""
        moved = self._first_place and self._first_place != self.local and self.local.exists()
        return str(self.local) if moved else self._name

    @property
    def basename(self) -> str:
        return self.name.rstrip("/").rpartition("/")[2]

    def describe(self, name: str) -> str:
        return posixpath.join(self.name, name)

    def exists(self, name: str) -> bool:
        """Raises if the storage fails. fsspec's own `exists` would say no, and checkpoints would seem to be gone."""
        self._files.invalidate_cache()
        try:
            self._files.info(self._path(name))
        except (FileNotFoundError, NotADirectoryError):
            return False
        except Exception as error:  # each file system has its own
            raise BadInput(f"Cannot look for {self.describe(name)}: {error}") from None
        return True

    def list(self, folder: str) -> list[str]:
        paths = self._files.ls(self._path(folder), detail=False) if self.exists(folder) else []
        return sorted(posixpath.basename(path.rstrip("/")) for path in paths)

    def size(self, name: str) -> int:
        return self._files.size(self._path(name))

    def sizes(self, folder: str) -> dict[str, int]:
        """Of the files in `folder`, by their names in order."""
        files = self._files.ls(self._path(folder), detail=True) if self.exists(folder) else []
        return dict(sorted((f"{folder}/{posixpath.basename(file['name'])}", file["size"]) for file in files))

    def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        return self._files.cat_file(self._path(name), start=start, end=end)

    def write(self, name: str, data: bytes, private: bool = False) -> None:
        """A reader or a crash sees the old file or the new, never a part. Only its owner can read a `private` one."""
        path = self._path(name)
        if self.remote:
            self._upload(path, data)
            return
        self._files.makedirs(posixpath.dirname(path), exist_ok=True)
        partial = Path(f"{path}.partial")
        try:
            partial.unlink(missing_ok=True)
            partial.touch(0o600 if private else 0o666)
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def remove(self, name: str) -> None:
        """A file, or a folder of files."""
        path = self._path(name)
        with contextlib.suppress(FileNotFoundError):  # in an object store, a folder goes with its last file
            if self._files.isdir(path):
                for inner in self.list(name):
                    self._files.rm_file(posixpath.join(path, inner))
                if self.exists(name):
                    self._files.rmdir(path)
            else:
                self._files.rm_file(path)

    def _upload(self, path: str, data: bytes) -> None:
        """An object store shows only whole objects. It needs no folders, and `makedirs` would create a bucket."""
        try:
            self._files.pipe_file(path, data)
        except FileNotFoundError:
            top = path[: path.find("/", 1)]
            if not self._files.exists(top):
                raise FileNotFoundError(f"there is no bucket or top folder named {top}") from None
            self._files.makedirs(posixpath.dirname(path), exist_ok=True)
            self._files.pipe_file(path, data)

    def _path(self, name: str) -> str:
        return posixpath.join(self._root, name)


def write_output(file: str | Path, data: bytes) -> None:
    """Writes a file that the user named."""
    folder, name = posixpath.split(str(file))
    try:
        Storage(folder or ".").write(name, data)
    except OSError as error:
        raise BadInput(f"Cannot write {file}: {error.strerror or error}.") from None


def _lasting(path: Path) -> Path:
    """A Ray job runs in a copy of its working folder that is deleted after it. There, paths start from home."""
    return Path.home() / path if "runtime_resources" in Path.cwd().parts else path

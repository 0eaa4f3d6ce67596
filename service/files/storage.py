"""A folder on a disk, at a URI that fsspec can reach, or served by another process."""

import contextlib
import functools
import hashlib
import logging
import os
import posixpath
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import fsspec
from fsspec.implementations.local import LocalFileSystem

from stampede.errors import BadInput
from stampede.working_folder import located, starting_folder

log = logging.getLogger(__name__)

Method = TypeVar("Method", bound=Callable[..., Any])
Server = Callable[..., Any]
"""Takes the name of a method of `Storage` and its arguments, and calls it in a process that can reach the folder."""

_OPEN_FILES = "/proc/self/fd"
_SECONDS_TO_RETRY = 2.0
_mounts: dict[str, tuple[Server, Path]] = {}  # for each mounted folder, its server and its staging folder


class StorageError(BadInput, OSError):
    """A store has failed. The libraries for S3 and GCS raise errors of their own, many of them no `OSError`."""


class Outages:
    """How long to wait for a remote store. All calls share the wait, so that a store that is gone delays only once."""

    def __init__(self, patience: float = 0) -> None:
        self._patience = patience
        self._began: float | None = None

    def end(self) -> None:
        self._began = None

    def wait(self, error: StorageError, first_try: float) -> None:
        """Sleeps before a call tries again. Raises `error` once the call or the outage has lasted too long."""
        if (began := self._began) is None:
            began = self._began = time.monotonic()
            log.warning(f"{error}. Trying again for up to run.patience={self._patience:g} s.")
        if time.monotonic() >= min(began, first_try) + self._patience:
            raise error from None
        time.sleep(min(_SECONDS_TO_RETRY, self._patience))


@contextlib.contextmanager
def mounted(folder: str, server: Server) -> Iterator[None]:
    """Inside this context, this process treats `folder` as a remote one that it reaches through `server`."""
    with tempfile.TemporaryDirectory(prefix="stampede-", ignore_cleanup_errors=True) as staging:
        _mounts[folder] = server, Path(staging)
        try:
            yield
        finally:
            del _mounts[folder]


def _operation(method: Method) -> Method:
    """Sends the call to a mounted folder's server, or waits out a remote store's outage. Failures are `OSError`s."""

    @functools.wraps(method)
    def call(self: "Storage", *args: Any, **kwargs: Any) -> Any:
        if self._server:
            return self._server(method.__name__, *args, **kwargs)
        first_try = time.monotonic()
        while True:
            self._files.invalidate_cache()
            try:
                result = method(self, *args, **kwargs)
            except Exception as error:
                if not self.remote or isinstance(error, FileNotFoundError):
                    raise
                failure = StorageError(f"Cannot reach {self._name}: {str(error) or type(error).__name__}")
                if isinstance(error, PermissionError):
                    raise failure from None
                self._outages.wait(failure, first_try)
            else:
                self._outages.end()
                return result

    return cast(Method, call)


class Storage:
    """Files are named by their path inside the folder. No call is used that would take a name for a pattern."""

    def __init__(self, where: str | Path, outages: Outages | None = None) -> None:
        self._name = str(where) if "://" in str(where) or str(where) in _mounts else str(lasting(where))
        digest = hashlib.sha256(self._name.rstrip("/").encode()).hexdigest()[:16]
        self.cache = Path.home() / ".cache" / "stampede" / digest
        self._server: Server | None
        self._server, self._staging = _mounts.get(self._name, (None, self.cache))
        self._files, self._root = _file_system(self._name) if self._server is None else (cast(Any, None), "")
        self._outages, self.remote = outages or Outages(), not isinstance(self._files, LocalFileSystem)
        self._first_place: Path | None = None

    @property
    def local(self) -> Path:
        """The folder itself or, for a remote one, a staging folder on this disk for what has to be a real file."""
        return self._staging if self.remote else Path(os.path.realpath(self._root))

    def follow(self) -> None:
        """Keeps using the folder even if it is moved on its disk, through the name that Linux gives an open folder."""
        if not self.remote and Path(_OPEN_FILES).is_dir():
            descriptor = os.open(self._root, os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)
            self._root, self._first_place = f"{_OPEN_FILES}/{descriptor}", self.local

    @property
    def name(self) -> str:
        """The path or URI as the user gave it, or the whole path if the folder or the process has moved."""
        moved = self._first_place and self._first_place != self.local and self.local.exists()
        moved = moved or (not self.remote and os.path.realpath(self._name) != os.path.realpath(located(self._name)))
        return str(self.local) if moved else self._name

    @property
    def basename(self) -> str:
        return self.name.rstrip("/").rpartition("/")[2]

    def describe(self, name: str) -> str:
        return posixpath.join(self.name, name)

    @_operation
    def exists(self, name: str) -> bool:
        return self._exists(self._path(name))

    @_operation
    def list(self, folder: str) -> list[str]:
        paths = self._files.ls(self._path(folder), detail=False) if self._exists(self._path(folder)) else []
        return sorted(posixpath.basename(path.rstrip("/")) for path in paths)

    @_operation
    def size(self, name: str) -> int:
        return self._files.size(self._path(name))

    @_operation
    def stamp(self, name: str) -> str:
        """Text that changes whenever the file does, found without reading the file."""
        return self._files.ukey(self._path(name))

    @_operation
    def sizes(self, folder: str) -> dict[str, int]:
        """The size of each file in `folder`, in the order of their names."""
        files = self._files.ls(self._path(folder), detail=True) if self._exists(self._path(folder)) else []
        return dict(sorted((f"{folder}/{posixpath.basename(file['name'])}", file["size"]) for file in files))

    @_operation
    def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        return self._files.cat_file(self._path(name), start=start, end=end)

    @_operation
    def write(self, name: str, data: bytes, private: bool = False) -> None:
        """A reader or a crash sees the old file or the new, never a part. Only its owner can read a `private` one."""
        if self.remote:
            self._upload(self._path(name), data)
        else:
            _write_atomically(Path(self._path(name)), data, private)

    @_operation
    def remove(self, name: str) -> None:
        """Removes a file, or a folder with all that is in it. A link is removed, and not followed."""
        with contextlib.suppress(FileNotFoundError):
            self._remove(self._files.info(self._path(name)))

    def _remove(self, entry: dict[str, Any]) -> None:
        path = entry["name"]
        if entry["type"] != "directory" or entry.get("islink"):
            self._files.rm_file(path)
            return
        for inner in self._files.ls(path, detail=True):
            self._remove(inner)
        self._files.invalidate_cache()
        if self._exists(path):  # in an object store, a folder goes with its last file
            self._files.rmdir(path)

    def _path(self, name: str) -> str:
        return posixpath.join(self._root, name)

    def _exists(self, path: str) -> bool:
        """fsspec's own `exists` would say no if the store fails, and checkpoints would seem to be gone."""
        try:
            self._files.info(path)
        except (FileNotFoundError, NotADirectoryError):
            return False
        except (OSError, ValueError) as error:
            if self.remote:
                raise
            raise StorageError(f"Cannot look into {self._name}: {error}") from None
        return True

    def _upload(self, path: str, data: bytes) -> None:
        """An object store shows only whole objects. It needs no folders, and `makedirs` would create a bucket."""
        try:
            self._files.pipe_file(path, data)
        except FileNotFoundError:
            top = path[: path.find("/", 1)]
            if not self._exists(top):
                raise FileNotFoundError(f"there is no bucket or top folder named {top}") from None
            self._files.makedirs(posixpath.dirname(path), exist_ok=True)
            self._files.pipe_file(path, data)


def folder_and_name(file: str | Path) -> tuple[Storage, str]:
    folder, name = posixpath.split(str(file))
    return Storage(folder or "."), name


def write_output(file: str | Path, data: bytes) -> None:
    """Writes a file that the user named."""
    folder, name = folder_and_name(file)
    try:
        folder.write(name, data)
    except OSError as error:
        raise BadInput(f"Cannot write {file}: {error.strerror or error}.") from None


def lasting(path: str | Path) -> Path:
    """In a Ray job, whose working folder is deleted when it ends, a relative path starts from the home folder."""
    path = Path(path).expanduser()
    return Path.home() / path if "runtime_resources" in starting_folder().parts else path


def _file_system(where: str) -> tuple[Any, str]:
    """fsspec's file system for a path or a URI, and the folder's path in it."""
    try:
        return fsspec.url_to_fs(where) if "://" in where else (LocalFileSystem(), os.path.realpath(located(where)))
    except Exception as error:  # some file systems connect at once, and each has its own errors
        raise BadInput(f"Cannot reach {where}: {error}") from None


def _write_atomically(path: Path, data: bytes, private: bool) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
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

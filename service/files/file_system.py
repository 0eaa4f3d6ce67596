"""The file operations that a `Storage` needs, with the same errors on all of fsspec's file systems."""

import contextlib
import logging
import os
import posixpath
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol, TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem

from stampede.errors import BadInput

log = logging.getLogger(__name__)

T = TypeVar("T")
_SECONDS_TO_RETRY = 2.0


class StorageError(BadInput, OSError):
    """A store has failed. The libraries for S3 and GCS raise errors of their own, many of them no `OSError`."""


class Files(Protocol):
    def call(self, operation: Callable[..., T], name: str, /, *args: Any) -> T:
        """Runs `operation`, a method of `FileSystem`, in this process or in the one that can reach the files."""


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


class FileSystem:
    """Files are named by their path below `root`. No call is used that would take a name for a pattern."""

    def __init__(self, where: str, outages: Outages | None = None) -> None:
        self.root: str
        try:
            self._files, self.root = (
                fsspec.url_to_fs(where) if "://" in where else (LocalFileSystem(), os.path.realpath(where))
            )
        except Exception as error:  # some file systems connect at once, and each has its own errors
            raise BadInput(f"Cannot reach {where}: {error}") from None
        self._where, self._outages = where, outages or Outages()
        self.remote = not isinstance(self._files, LocalFileSystem)

    def call(self, operation: Callable[..., T], name: str, /, *args: Any) -> T:
        """Tries again during an outage of a remote store. Every failure is raised as an `OSError`."""
        first_try = time.monotonic()
        while True:
            self._files.invalidate_cache()
            try:
                result = operation(self, posixpath.join(self.root, name), *args)
            except Exception as error:
                if not self.remote or isinstance(error, FileNotFoundError):
                    raise
                failure = StorageError(f"Cannot reach {self._where}: {str(error) or type(error).__name__}")
                if isinstance(error, PermissionError):
                    raise failure from None
                self._outages.wait(failure, first_try)
            else:
                self._outages.end()
                return result

    def exists(self, path: str) -> bool:
        """fsspec's own `exists` would say no if the store fails, and checkpoints would seem to be gone."""
        try:
            self._files.info(path)
        except (FileNotFoundError, NotADirectoryError):
            return False
        except (OSError, ValueError) as error:
            if self.remote:
                raise
            raise StorageError(f"Cannot look into {self._where}: {error}") from None
        return True

    def names(self, folder: str) -> list[str]:
        paths = self._files.ls(folder, detail=False) if self.exists(folder) else []
        return sorted(posixpath.basename(path.rstrip("/")) for path in paths)

    def size(self, path: str) -> int:
        return self._files.size(path)

    def sizes(self, folder: str) -> dict[str, int]:
        files = self._files.ls(folder, detail=True) if self.exists(folder) else []
        return dict(sorted((posixpath.basename(file["name"]), file["size"]) for file in files))

    def read(self, path: str, start: int | None, end: int | None) -> bytes:
        return self._files.cat_file(path, start=start, end=end)

    def write(self, path: str, data: bytes, private: bool) -> None:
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

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):  # in an object store, a folder goes with its last file
            if self._files.isdir(path):
                for inner in self.names(path):
                    self._files.rm_file(posixpath.join(path, inner))
                self._files.invalidate_cache()
                if self.exists(path):
                    self._files.rmdir(path)
            else:
                self._files.rm_file(path)

    def _upload(self, path: str, data: bytes) -> None:
        """An object store shows only whole objects. It needs no folders, and `makedirs` would create a bucket."""
        try:
            self._files.pipe_file(path, data)
        except FileNotFoundError:
            top = path[: path.find("/", 1)]
            if not self.exists(top):
                raise FileNotFoundError(f"there is no bucket or top folder named {top}") from None
            self._files.makedirs(posixpath.dirname(path), exist_ok=True)
            self._files.pipe_file(path, data)

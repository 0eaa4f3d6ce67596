"""A folder on a disk, or at a URI that fsspec can reach."""

import contextlib
import hashlib
import os
import posixpath
from pathlib import Path

import fsspec
from fsspec.implementations.local import LocalFileSystem

from stampede.errors import BadInput


class Storage:
    """Files are named by their path inside it. No call is used that would take a name for a pattern.

    `local` is the folder itself or, for a URI, a place on this disk for what has to be a real file.
    """

    def __init__(self, where: str | Path) -> None:
        self.name = str(where) if "://" in str(where) else str(_lasting(Path(where).expanduser()))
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
        self.local = Path.home() / ".cache" / "stampede" / digest if self.remote else Path(self._root)

    def describe(self, name: str) -> str:
        return posixpath.join(self.name, name)

    def exists(self, name: str) -> bool:
        """Raises if the storage fails. fsspec's own `exists` would say no, and checkpoints would seem to be gone."""
        self._files.invalidate_cache()
        try:
            self._files.info(self._path(name))
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError as error:
            raise BadInput(f"Cannot look for {self.describe(name)}: {error.strerror or error}") from None
        return True

    def list(self, folder: str) -> list[str]:
        paths = self._files.ls(self._path(folder), detail=False) if self.exists(folder) else []
        return sorted(posixpath.basename(path.rstrip("/")) for path in paths)

    def read(self, name: str) -> bytes:
        return self._files.cat_file(self._path(name))

    def write(self, name: str, data: bytes) -> None:
        """A reader, or a crash, sees the old file or the new one, never a part."""
        path = self._path(name)
        self._files.makedirs(posixpath.dirname(path), exist_ok=True)
        if self.remote:
            self._files.pipe_file(path, data)  # an object store shows only whole objects
            return
        partial = Path(f"{path}.partial")
        try:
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

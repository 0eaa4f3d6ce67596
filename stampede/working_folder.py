"""Relative paths start from the folder in which a command began, even if a simulator has called `os.chdir` since."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

_began_in: Path | None = None
_moved_to: dict[Path, Path] = {}  # where the last command that began in a folder was taken


def starting_folder() -> Path:
    return _began_in or Path.cwd()


def located(path: str | Path) -> Path:
    """The absolute path of one that the user has named."""
    return starting_folder() / Path(path).expanduser()


def pin_starting_folder() -> None:
    """Makes the working folder the starting folder, for a process that serves one command."""
    global _began_in
    _began_in = Path.cwd()


@contextlib.contextmanager
def as_command() -> Iterator[None]:
    """Pins the starting folder for the time of the block, and then returns there.

    A simulator that moves only when it is imported still needs its folder in a later command, which so goes back there.
    """
    global _began_in
    if _began_in:
        yield
        return
    _began_in = began_in = Path.cwd()
    with contextlib.suppress(KeyError, OSError):
        os.chdir(_moved_to.pop(began_in))
    try:
        yield
    finally:
        _began_in = None
        with contextlib.suppress(OSError):  # the simulator's folder may be gone
            _moved_to[began_in] = Path.cwd()
        with contextlib.suppress(OSError):
            os.chdir(began_in)

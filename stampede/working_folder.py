"""Relative paths start from the folder in which a command began, even if a simulator has called `os.chdir` since."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

_began_in: Path | None = None
_moved_to: dict[str, Path] = {}  # where the import of a module has taken the process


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
    """Pins the starting folder for the time of the block, and then returns there."""
    global _began_in
    if _began_in:
        yield
        return
    _began_in = began_in = Path.cwd()
    try:
        yield
    finally:
        _began_in = None
        with contextlib.suppress(OSError):
            os.chdir(began_in)


@contextlib.contextmanager
def importing(module: str) -> Iterator[None]:
    """A module is imported only once. If that changed the working folder, a later command that names it moves too."""
    before, is_new = Path.cwd(), module not in sys.modules
    yield
    if is_new:
        _moved_to.pop(module, None)
        if Path.cwd() != before:
            _moved_to[module] = Path.cwd()
    elif module in _moved_to and before == _began_in:
        os.chdir(_moved_to[module])

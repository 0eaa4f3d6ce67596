"""The two failures that Stampede explains in a message instead of a traceback."""

import difflib
from collections.abc import Iterable

from stampede.redaction import printable


class _Explained(Exception):
    """Hides secrets and control characters in its message, which may therefore quote settings and data as they are."""

    def __str__(self) -> str:
        return printable(super().__str__())


class BadInput(_Explained):
    """What the user asked for cannot be done. The command line exits with status 2."""


class RunFailure(_Explained):
    """The run cannot go on without training wrong. The command line exits with status 1."""


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the closest of `known`, to append to a message; empty if none is close."""
    by_lower = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(word.lower(), by_lower, n=1)
    return f" Did you mean {by_lower[matches[0]]}?" if matches else ""

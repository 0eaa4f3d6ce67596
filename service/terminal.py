"""Prints the records of the `stampede` logger to standard output, without secrets or control characters."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator

from stampede.redaction import printable

LOGGER = logging.getLogger("stampede")


class _TerminalHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # The record itself is changed, so that the root logger's handlers see no secret either.
        record.msg, record.args = printable(record.getMessage()), None
        if LOGGER.propagate and any(type(handler) is logging.StreamHandler for handler in logging.root.handlers):
            return  # the program prints log records itself, as after `logging.basicConfig()`
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        try:
            print(f"{prefix}{record.msg}\n", end="", flush=True)
        except BrokenPipeError:  # the reader has gone, as with `| head`, and all later output would fail too
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except OSError:  # a full disk must not end the run
            pass


_HANDLER = _TerminalHandler()


def print_logs() -> None:
    """Adds the terminal's handler. A level that the program has already set is kept."""
    LOGGER.addHandler(_HANDLER)
    LOGGER.setLevel(LOGGER.level or logging.INFO)


@contextlib.contextmanager
def without_repeats() -> Iterator[None]:
    """Prints each warning only once. Of the records that have the same `extra={"topic": ...}`, it prints the first."""
    printed: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING and not hasattr(record, "topic"):
            return True
        topic = getattr(record, "topic", record.getMessage())
        repeated = topic in printed
        printed.add(topic)
        return not repeated

    _HANDLER.addFilter(is_new)
    try:
        yield
    finally:
        _HANDLER.removeFilter(is_new)

"""Carries log records from a worker process to the process that called it, attached to the answers of calls."""

import logging
import queue
from dataclasses import dataclass
from logging.handlers import QueueHandler
from typing import Any

_waiting: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()


@dataclass(frozen=True)
class _AnswerWithLogs:
    answer: Any
    records: list[logging.LogRecord]


def hold_logs() -> None:
    """Makes this process keep Stampede's log records for `attach_logs` instead of printing them."""
    logger = logging.getLogger("stampede")
    logger.handlers, logger.propagate = [QueueHandler(_waiting)], False
    logger.setLevel(logging.INFO)


def attach_logs(answer: Any) -> Any:
    """Wraps an answer together with the records that this process holds, if there are any."""
    records = [_waiting.get() for _ in range(_waiting.qsize())]
    return _AnswerWithLogs(answer, records) if records else answer


def detach_logs(received: Any) -> Any:
    """Logs the records that came with an answer in this process, and returns the bare answer."""
    if not isinstance(received, _AnswerWithLogs):
        return received
    for record in received.records:
        if (logger := logging.getLogger(record.name)).isEnabledFor(record.levelno):
            logger.handle(record)
    return received.answer

"""What a role tells the service after each shift of work."""

from dataclasses import dataclass, field

SHIFT_SECONDS = 0.5
"""Roles work in shifts, each one Ray call. Between shifts they report, and can be stopped."""


@dataclass(frozen=True)
class Report:
    metrics: dict[str, float]
    episodes: list[tuple[float, int]] = field(default_factory=list)  # return and length

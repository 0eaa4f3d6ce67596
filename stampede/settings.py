"""Declaring a config field together with its documentation and its range."""

import copy
import dataclasses
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")

DEVICES = ("auto", "cpu", "cuda")


@dataclass(frozen=True)
class Setting:
    """What a field means and which values it takes. The loader enforces it and the reference prints it."""

    doc: str
    low: float | None = None
    above: float | None = None
    high: float | None = None
    choices: tuple[str, ...] = ()

    def allows(self, value: Any) -> bool:
        if self.choices:
            return value in self.choices
        return (
            (self.low is None or value >= self.low)
            and (self.above is None or value > self.above)
            and (self.high is None or value <= self.high)
        )

    @property
    def allowed(self) -> str:
        if self.choices:
            return "one of " + ", ".join(self.choices)
        bounds = {"at least": self.low, "above": self.above, "at most": self.high}
        return " and ".join(f"{word} {bound:,}" for word, bound in bounds.items() if bound is not None)


def setting(default: T, doc: str, **allowed: Any) -> T:
    """A dataclass field described by `Setting(doc, **allowed)`."""
    metadata = {"setting": Setting(doc, **allowed)}
    return dataclasses.field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)


Unused = dict[str, str]
"""Settings that have no effect, each with the reason. A name that ends in a dot stands for a whole section."""


def unused_if(condition: bool, reason: str, *keys: str) -> Unused:
    return dict.fromkeys(keys, reason) if condition else {}

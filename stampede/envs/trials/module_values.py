"""The values in a simulator's modules that a script has changed, and that a new process would therefore not see."""

import contextlib
import dataclasses
import datetime
import enum
import functools
import hashlib
import importlib
import itertools
import numbers
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from stampede.arrays import is_tensor
from stampede.envs.trials.children import in_children
from stampede.importing import is_users_module

_PLAIN = (type(None), numbers.Number, np.generic, str, bytes, range, PurePath, enum.Enum, datetime.date)
_MOST_ITEMS, _MOST_CONTAINERS = 5000, 200  # that are compared in one value, so that large data stays quick


class Place(NamedTuple):
    """A name in a module, or in its class `owner`."""

    module: str
    owner: str
    name: str

    def __str__(self) -> str:
        return ".".join(filter(None, self))

    @property
    def holder(self) -> Any:
        module = importlib.import_module(self.module)
        return getattr(module, self.owner) if self.owner else module


Digests = dict[tuple[Place, str], bytes]
"""A digest of each value. A dict or an object has one for each entry, since only some of those may be settings."""


class ChangedValues:
    """Takes `values` along to any process that it is sent to."""

    def __init__(self, values: dict[Place, Any], are_set: bool = True) -> None:
        self.values, self._are_set = values, are_set

    def __reduce__(self) -> tuple[Any, ...]:
        return ChangedValues, (self.values, False)

    def set(self) -> None:
        """Gives this process's modules the values, the first time that it is called here."""
        for place, value in () if self._are_set else self.values.items():
            if not _changed_in_place(getattr(place.holder, place.name, None), value):
                setattr(place.holder, place.name, value)
        self._are_set = True


def changed_by_script(modules: Sequence[str], ours: Digests, try_out: Callable[[], object]) -> dict[Place, Any]:
    """The values of this process whose digests, `ours`, are not those after an import.

    It leaves out a value that differs with each import, such as a process id. It also leaves out one that changes
    when the simulator is tried out, such as a flag that says that its engine has been started.
    """
    fresh, again = in_children([functools.partial(digests_of, modules)] * 2) if ours else (None, None)
    if fresh is None or not (changed := _differing(fresh, ours) - _differing(fresh, again)):
        return {}
    (tried,) = in_children([functools.partial(_digests_after, try_out, modules)])
    places = {place for place, _ in changed - _differing(fresh, tried)}
    return {place: value for place, value in _values(modules) if place in places}


def digests_of(modules: Sequence[str]) -> Digests:
    return {
        (place, key): hashlib.sha256(repr(_described(entry, set())).encode()).digest()
        for place, value in _values(modules)
        for key, entry in (_entries(value) or {"": value}).items()
    }


def _digests_after(try_out: Callable[[], object], modules: Sequence[str]) -> Digests:
    with contextlib.suppress(Exception):  # the simulator may not work without the script's values
        try_out()
    return digests_of(modules)


def _differing(one: Digests, other: Digests | None) -> set[tuple[Place, str]]:
    return set() if other is None else {key for key, _ in one.items() ^ other.items()}


def _changed_in_place(old: Any, new: Any) -> bool:
    """Where that is possible, it also reaches whatever else holds `old`, such as an argument's default."""
    match old if type(old) is type(new) and old is not new else None:
        case list():
            old[:] = new
        case np.ndarray() if (old.shape, old.dtype, old.flags.writeable) == (new.shape, new.dtype, True):
            old[...] = new
        case dict() | set():
            old.clear()
            old.update(new)
        case object(__dict__=entries) if _holds_data(old):
            entries.update(vars(new))
        case _:
            return False
    return True


def _values(modules: Sequence[str]) -> Iterator[tuple[Place, Any]]:
    for name in (name for name in modules if name != "__main__"):  # whose values are sent along with its code
        names = vars(importlib.import_module(name))
        classes = {key: vars(own) for key, own in names.items() if isinstance(own, type) and own.__module__ == name}
        for owner, held in {"": names, **classes}.items():
            public = {key: value for key, value in held.items() if not key.startswith("__")}
            yield from ((Place(name, owner, key), own) for key, own in public.items() if type(own) is not ModuleType)


def _entries(value: Any) -> dict[str, Any]:
    """Those of a dict, or of an object that holds data. Any other value has none."""
    entries = getattr(value, "__dict__", {}) if _holds_data(value) else value if isinstance(value, dict) else {}
    return {repr(_described(key, set())): entry for key, entry in itertools.islice(entries.items(), _MOST_ITEMS)}


def _holds_data(value: Any) -> bool:
    """Whether it is a namespace, a dataclass or an object of the user's, unlike a library's lock or connection."""
    kind = type(value)
    if isinstance(value, dict | type | enum.Enum):
        return False
    return kind.__name__.endswith("Namespace") or dataclasses.is_dataclass(kind) or is_users_module(kind.__module__)


def _described(value: Any, entered: set[int]) -> Any:
    """Plain data that is equal in any process for equal values. Each container is `entered` only once."""
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, type | FunctionType):
        return value.__module__, value.__qualname__
    if isinstance(value, np.ndarray) or is_tensor(value):
        return value.shape, _sample(value.reshape(-1)).tolist()
    if type(value).__module__.startswith("pandas") and hasattr(value, "iloc"):
        return value.shape, _sample(value).to_numpy().tolist()
    if id(value) in entered or len(entered) == _MOST_CONTAINERS:
        return None
    entered.add(id(value))
    if isinstance(value, set | frozenset):
        return sorted(repr(_described(each, set())) for each in value) if len(value) < _MOST_ITEMS else len(value)
    if isinstance(value, list | tuple):
        return len(value), [_described(each, entered) for each in _sample(value)]
    return type(value).__name__, {key: _described(entry, entered) for key, entry in _entries(value).items()}


def _sample(items: Any) -> Any:
    return items[:: 1 + len(items) // _MOST_ITEMS]

"""Finding the values that a script has changed in its simulator's files, which a new process would import anew."""

import collections
import contextlib
import dataclasses
import enum
import functools
import hashlib
import importlib
import itertools
import numbers
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from datetime import date, timedelta
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from stampede.arrays import is_tensor
from stampede.envs.trials.children import in_children
from stampede.envs.trials.used_code import UsedCode
from stampede.importing import is_users_module

_PLAIN = type(None), numbers.Number, np.generic, str, bytes, range, PurePath, enum.Enum, date, timedelta
_MOST_ITEMS, _MOST_CONTAINERS = 1000, 200  # that are compared in one value, so that large data stays quick

Digests = dict[tuple[str, str], bytes]
"""By a value's dotted name and a key. A dict or an object has one for each entry, since only some may be settings."""


def changed_values(code: object, used: UsedCode, try_out: Callable[[], object]) -> list[str] | None:
    """The names of the `used` values that are not as after an import. None if a new process cannot load `code`.

    It leaves out the values that change by themselves, with each import or when the simulator is tried out, such as a
    process id or a count of steps.
    """
    modules = used.modules
    (fresh,) = in_children([functools.partial(_after_import, code, modules)])
    if fresh is None:
        return None
    ours = _digests(modules)
    added = {name for name in _names(ours) - _names(fresh) if name.rpartition(".")[2] in used.names}
    read = set(filter(used.may_read, (_names(fresh) & _names(ours)) | added))
    if not (changed := {key for key in _differing(fresh, ours) if key[0] in read}):
        return []
    (tried,) = in_children([functools.partial(_after_trying, try_out, modules)])
    tried = fresh if tried is None else tried
    growing = _names(tried.keys() - fresh.keys())  # as a cache does
    by_itself = _differing(fresh, tried) | {key for key in changed - fresh.keys() if key[0] in growing}
    # A value that starts as None is filled when it is first needed, unless the script has filled it otherwise.
    lazy = _names(key for key, digest in fresh.items() if key[1] == "" and digest == _digest(None, set()))
    return sorted(_names(changed - by_itself) | (_names(changed & _differing(ours, tried)) & lazy))


def _after_import(code: object, modules: Collection[str]) -> Digests:
    """`code` is only there to be loaded."""
    return _digests(modules)


def _after_trying(try_out: Callable[[], object], modules: Collection[str]) -> Digests:
    with contextlib.suppress(Exception):  # the simulator may not work without the script's values
        try_out()
    return _digests(modules)


def _names(keys: Iterable[tuple[str, str]]) -> set[str]:
    return {name for name, _ in keys}


def _differing(one: Digests, other: Digests) -> set[tuple[str, str]]:
    return {key for key, _ in one.items() ^ other.items()}


def _digests(modules: Collection[str]) -> Digests:
    digests, loaded = Digests(), list(map(importlib.import_module, modules))
    for name, value in (each for module in loaded for each in _values(vars(module), module.__name__)):
        with contextlib.suppress(Exception):  # a value that cannot be read is not compared
            entered: set[int] = set()
            entries = _entries(value, entered) or {"": value}
            digests |= {(name, key): _digest(entry, entered) for key, entry in entries.items()}
    return digests


def _values(scope: Mapping[str, Any], path: str) -> Iterator[tuple[str, Any]]:
    """Those of a module or a class, and of the classes that are defined in it, with what these inherit."""
    for key, value in list(scope.items()):
        # Gymnasium's vector classes write into an environment's `metadata`.
        if not key.startswith("__") and key != "metadata" and type(value) is not ModuleType:
            yield f"{path}.{key}", value
            if isinstance(value, type) and f"{value.__module__}.{value.__qualname__}" == f"{path}.{key}":
                yield from _values(collections.ChainMap(*map(dict, map(vars, value.__mro__))), f"{path}.{key}")


def _entries(value: Any, entered: set[int]) -> dict[str, Any]:
    """Those of a dict, or of an object that holds data. A library's other objects, such as locks, have none."""
    kind = type(value)
    if isinstance(value, dict):
        entries = value
    elif dataclasses.is_dataclass(kind):
        entries = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    else:
        holds_data = kind.__name__.endswith("Namespace") or is_users_module(kind.__module__)
        entries = getattr(value, "__dict__", {}) if holds_data and not isinstance(value, type | enum.Enum) else {}
    return {repr(_described(key, entered)): entry for key, entry in itertools.islice(entries.items(), _MOST_ITEMS)}


def _digest(value: Any, entered: set[int]) -> bytes:
    return hashlib.sha256(repr(_described(value, entered)).encode()).digest()


def _described(value: Any, entered: set[int]) -> Any:
    """Plain data that is equal in any process for equal values. Each container is `entered` only once."""
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, type):
        return value.__module__, value.__qualname__
    if id(value) in entered or len(entered) >= _MOST_CONTAINERS:
        return type(value).__name__
    entered.add(id(value))
    if isinstance(value, np.ndarray) or is_tensor(value):
        return value.shape, _sample(value.reshape(-1)).tolist()
    if type(value).__module__.startswith("pandas") and hasattr(value, "iloc"):
        return value.shape, _sample(value).to_numpy().tolist()
    if isinstance(value, set | frozenset):
        return sorted(repr(_described(each, entered)) for each in value) if len(value) < _MOST_ITEMS else len(value)
    if isinstance(value, list | tuple | collections.deque):
        return len(value), [_described(each, entered) for each in _sample(list(value))]
    if isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return value.__globals__.get("__name__"), value.__code__.co_qualname, [_described(c, entered) for c in cells]
    if isinstance(value, functools.partial):
        return [_described(each, entered) for each in (value.func, value.args, value.keywords)]
    return type(value).__name__, {key: _described(entry, entered) for key, entry in _entries(value, entered).items()}


def _sample(items: Any) -> Any:
    return items[:: 1 + len(items) // _MOST_ITEMS]

"""The modules that an environment's code is in."""

import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any, NamedTuple

from stampede.importing import is_installed

_FRAMEWORKS = ("gymnasium", "pettingzoo", "stampede")


class Modules(NamedTuple):
    """Names of modules. Importing one of the simulator's `own` may open a connection that only one copy can use."""

    own: list[str]
    libraries: list[str]  # that those have imported


def modules_of(named: Iterable[str]) -> Modules:
    """The simulator's own are the packages of the `named` modules, and the user's files that they import."""
    waiting = [name for name in named if name in sys.modules]
    packages, found = packages_of(waiting), Modules([], [])
    while waiting:
        if (name := waiting.pop()) in found.own or name in found.libraries:
            continue
        package, file = name.partition(".")[0], getattr(sys.modules[name], "__file__", None)
        if package in packages or (package not in _FRAMEWORKS and file and not is_installed(file)):
            found.own.append(name)
            waiting += filter(sys.modules.__contains__, map(_module_of, vars(sys.modules[name]).values()))
        else:
            found.libraries.append(name)
    return found


def packages_of(modules: Iterable[str]) -> set[str]:
    """Those that may be a simulator's own."""
    return {name.partition(".")[0] for name in modules} - {*_FRAMEWORKS, *sys.stdlib_module_names}


def _module_of(value: Any) -> str:
    return value.__name__ if isinstance(value, ModuleType) else str(getattr(value, "__module__", ""))

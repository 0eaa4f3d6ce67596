"""The modules that an environment's code is in, and what a new process would make of them."""

import functools
import importlib
import re
import sys
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from stampede.envs.trials.children import in_children
from stampede.importing import is_installed

_FRAMEWORKS = ("gymnasium", "pettingzoo", "stampede")


class Modules(NamedTuple):
    """Names of modules. Importing one of the simulator's `own` may open a connection that only one copy can use."""

    own: list[str]
    libraries: list[str]  # that those have imported
    state: Sequence[str] = ()  # the values in its own that it changes as it plays, which copies must not share

    def with_state(self, unplayed: dict[str, str]) -> "Modules":
        """`unplayed` is what `settings_of` gave before a copy was played."""
        return self._replace(state=[key for key, value in settings_of(self.own).items() if unplayed.get(key) != value])


def modules_of(named: Iterable[str]) -> Modules:
    """The simulator's own are the packages of the `named` modules, and the user's files that they import."""
    waiting = [name for name in named if name in sys.modules]
    packages = {name.partition(".")[0] for name in waiting} - {*_FRAMEWORKS, *sys.stdlib_module_names}
    found = Modules([], [])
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


def why_a_new_process_differs(make: Any, modules: Modules) -> str | None:
    """A script may have changed its simulator's settings after importing it, which no other process would see."""
    (theirs,) = in_children([functools.partial(settings_of, modules.own, make)])
    if theirs is None:
        return "it cannot be loaded in another process"
    ours = settings_of(modules.own)
    changed = (key for key in ours if theirs.get(key) != ours[key] and key not in modules.state)
    return next((f"{key} would have another value in another process" for key in changed), None)


def settings_of(modules: Sequence[str], make: Any = None) -> dict[str, str]:
    """The plain values in the modules and their classes. `make` is only there to be loaded."""
    settings: dict[str, str] = {}
    for name in (name for name in modules if name != "__main__"):  # whose values are sent along with its code
        module = importlib.import_module(name)
        classes = [each for each in vars(module).values() if isinstance(each, type) and each.__module__ == name]
        for owner_name, owner in [(name, module), *((each.__name__, each) for each in classes)]:
            public = {key: value for key, value in vars(owner).items() if not key.startswith("__")}
            settings |= {f"{owner_name}.{key}": _shown(value) for key, value in public.items() if _is_plain(value)}
    return settings


def _is_plain(value: Any, depth: int = 20) -> bool:
    if isinstance(value, dict | list | tuple) and depth:  # a list may hold itself
        return all(_is_plain(each, depth - 1) for each in (value.items() if isinstance(value, dict) else value))
    return value is None or isinstance(value, int | float | str)


def _shown(value: Any) -> str:
    """Without the addresses that some containers print, such as a defaultdict, since those differ between processes."""
    return re.sub(" at 0x[0-9a-fA-F]+>", ">", repr(value))


def _module_of(value: Any) -> str:
    return value.__name__ if isinstance(value, ModuleType) else str(getattr(value, "__module__", ""))

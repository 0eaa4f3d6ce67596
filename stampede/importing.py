"""Importing what a setting names, and optional packages."""

import contextlib
import functools
import gc
import importlib.util
import inspect
import re
import secrets
import sys
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from stampede.errors import BadInput, nearest
from stampede.working_folder import importing, located, starting_folder

T = TypeVar("T")

_TRANSIENT = re.compile(r"__main__:\S+|[\w.]*:[^\s@]+@[0-9a-f]{8}")
_given: dict[str, Callable[..., Any]] = {}  # by the names that `name_of` made up


def name_of(function: Callable[..., Any]) -> str:
    """The `module:name` under which a config can hold a class or a function.

    One that cannot be imported, such as a lambda or a notebook's class, gets a made-up name that only this process
    knows. That name is never reused, so a run cannot be evaluated with a later environment of the same name.
    """
    module, name = getattr(function, "__module__", ""), getattr(function, "__name__", type(function).__name__)
    if module != "__main__" and getattr(sys.modules.get(module), name, None) is function:
        return f"{module}:{name}"
    known = (path for path, given in _given.items() if given is function)
    path = next(known, f"{module}:{name}@{secrets.token_hex(4)}")
    _given[path] = function
    return path


def is_transient(value: Any) -> bool:
    """Whether a setting's value names code that no other process can import. The code's arguments are ignored."""
    if isinstance(value, list):
        return any(is_transient(next(iter(entry), "") if isinstance(entry, dict) else entry) for entry in value)
    return isinstance(value, str) and bool(_TRANSIENT.fullmatch(value))


def carrying(path: str | None, key: str, function: Callable[[], T]) -> Callable[[], T]:
    """Wraps `function` so that it takes the code named `path` along to any process that it is sent to."""
    if not (path and is_transient(path)):
        return function
    return functools.partial(_call_knowing, {path: import_callable(path, key)}, function)


def _call_knowing(given: dict[str, Callable[..., Any]], function: Callable[[], T]) -> T:
    _given.update(given)
    return function()


@functools.cache
def is_installed(file: str | Path) -> bool:
    """Whether a file is Python's or a package's, also of another environment that is on the path."""
    path = Path(file)
    return path.is_relative_to(sysconfig.get_path("stdlib")) or bool({"site-packages", "dist-packages"} & {*path.parts})


def is_users_module(name: str) -> bool:
    """Whether an imported module is the user's script or one of their files."""
    file = Path(getattr(sys.modules.get(name), "__file__", None) or "")  # torch.ops, for one, makes up a bare name
    is_users = file.is_absolute() and not is_installed(file) and name.partition(".")[0] != "stampede"
    return is_users or name == "__main__"


def command_running(module: str) -> list[str]:
    """Runs `module` in a new Python with this one's path. PYTHONPATH would also reach a simulator's own programs."""
    path = list(map(str, sys.path))
    code = f"import runpy, sys; sys.path[:] = {path!a}; runpy.run_module({module!a}, run_name='__main__')"
    return [sys.executable, "-P", "-c", code]


def import_module(name: str, key: str) -> Any:
    """The module that setting `key` names. An error inside the module keeps its own traceback."""
    if not all(part.isidentifier() for part in name.split(".")):
        raise BadInput(f"{key}: {name!r} is not a module name. For the file envs/maze.py, write envs.maze.")
    top = name.partition(".")[0]
    # The current folder may be someone's run, whose files a library's optional imports must not find.
    needless = located("config.yaml").exists() and (top in sys.modules or importlib.util.find_spec(top))
    if str(starting_folder()) not in sys.path and not needless:
        sys.path.append(str(starting_folder()))  # last, so that the user's files shadow nothing
    try:
        with importing(name):
            return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        if error.name in ("mpe2", "pettingzoo"):  # which a preset and the manual name
            raise BadInput(f"{key}: {name} needs the teams extra: pip install 'stampede-rl[teams]'") from None
        if name.endswith(".py"):
            raise BadInput(f"{key}: write {name.removesuffix('.py')}, the module's name, without .py.") from None
        raise BadInput(f"{key}: no module {name} is installed or in the current folder.") from None


def import_callable(path: str, key: str) -> Any:
    """The function or class that setting `key` names as `module:name`."""
    module_name, _, name = path.partition(":")
    if path in _given:
        return _given[path]
    if "@" in name and is_transient(path):
        raise BadInput(
            f"{key} was given as the Python object {name.partition('@')[0]}, which only its own process knows. "
            f"Give {key} again among the overrides. Or move it into a file, and write its `module:name` into the "
            "run's config.yaml."
        )
    if not name:
        as_id = " For a Gymnasium id, use env.id." * (key == "env.factory" and bool(re.search(r"-v\d+$", path)))
        raise BadInput(f"{key}: {path!r} must have the form module:name.{as_id}")
    module = import_module(module_name, key)
    found = getattr(module, name, None)
    if found is None:
        raise BadInput(f"{key}: {module_name} has no function or class {name}.{nearest(name, dir(module))}")
    if not callable(found):
        raise BadInput(f"{key}: {path} is an instance of {type(found).__name__}. Name a class or a function instead.")
    return found


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise BadInput(f"This needs {module}, from the {extra} extra: pip install 'stampede-rl[{extra}]'") from None


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """A compiled class or function may have no signature. It is then taken to accept any arguments."""
    try:
        return inspect.signature(function)
    except ValueError:
        return inspect.signature(lambda *args, **kwargs: None)


def check_arguments(function: Callable[..., Any], name: str, /, *args: Any, **kwargs: Any) -> None:
    signature = signature_of(function)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        takes = ", ".join(signature.parameters) or "none"
        raise BadInput(f"The arguments for {name} do not fit: {error}. It takes: {takes}.") from None


def named_with_arguments(entry: Any, key: str, kind: str, *args: Any) -> functools.partial[Any]:
    """Imports an entry of the list setting `key`, which is `module:Name` or `{module:Name: {argument: value}}`.

    `args` stand for the positional arguments that the caller will give, and are only checked.
    """
    match list(entry.items()) if isinstance(entry, dict) else [(entry, None)]:
        case [(str(path), dict() | None as kwargs)]:
            function = import_callable(path, key)
            check_arguments(function, path, *args, **kwargs or {})
            return functools.partial(function, **with_tuples(function, kwargs or {}))
    raise BadInput(f"{key}: {entry!r} is neither module:{kind} nor {{module:{kind}: arguments}}.")


def with_tuples(function: Callable[..., Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """YAML has no tuples, so a list becomes one wherever `function` declares a tuple."""
    declared = {name: str(taken.annotation).lower() for name, taken in signature_of(function).parameters.items()}
    tuples = {name for name, kind in declared.items() if "tuple" in kind and "list" not in kind}
    return kwargs | {name: tuple(kwargs[name]) for name in tuples if isinstance(kwargs.get(name), list)}


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """Imports and the compiler's traces make so many objects that looking for garbage would slow them."""
    usual = gc.get_threshold()
    gc.set_threshold(100_000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)

"""Lists the code that a config names, and decides whether it is harmless enough to run for an unknown author."""

import contextlib
import dis
import functools
import importlib.util
import inspect
import re
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from stampede.errors import BadInput
from stampede.importing import import_callable, import_module
from stampede.service.config.schema import ALGORITHMS, Config
from stampede.working_folder import starting_folder

# The classes that a setting may name extend one of these.
_ENVIRONMENTS = ("gymnasium", "pettingzoo", "torchrl.envs", "rsl_rl.env", "stampede.envs")
_BASES = {"model.encoder": ("torch.nn.modules",), "callbacks": ("stampede.service.callbacks",)}
_KINDS = {"model.encoder": "a network", "callbacks": "a callback", "env.wrappers": "a wrapper"}
_MAKERS = ("make", "make_env", "make_vec", "env", "parallel_env", "raw_env")  # as libraries of environments name them
_OUTPUT = re.compile(r"(^|_)(folder|dir|directory|path|filename)$")


class Code(NamedTuple):
    key: str
    name: str
    arguments: Any = None

    @property
    def module(self) -> str:
        """The module that using this code imports. It is empty for an environment that is registered already."""
        return self.name.rpartition(":")[0] if self.key == "env.id" else self.name.partition(":")[0]


def algorithm_code(name: str) -> list[Code]:
    return [] if name.lower() in ALGORITHMS else [Code("algorithm.name", name)]


def named_code(config: Config) -> Iterator[Code]:
    yield from algorithm_code(config.algorithm.name)
    env, arguments = config.env, config.env.with_kwargs(config.eval.env_kwargs).kwargs
    makers = {"env.factory": env.factory, "env.vector_factory": env.vector_factory, "env.external": env.external}
    for key, name in ({"env.id": env.id} | makers).items():
        if name and (":" in name or arguments):
            yield Code(key, name, [env.kwargs, arguments])
    if config.model.encoder:
        yield Code("model.encoder", config.model.encoder, config.model.encoder_kwargs)
    for key, entries in {"env.wrappers": env.wrappers, "callbacks": config.callbacks}.items():
        for entry in entries:
            for name, kwargs in entry.items() if isinstance(entry, dict) else [(entry, None)]:
                yield Code(key, str(name), kwargs)


def objection(code: Code, run: Path) -> str | None:
    """Why `code` must not be run for the run in the folder `run`, as a clause such as "is a part of Python"."""
    if why := _objection_to_import(code.module, run):
        return why
    arguments = list(_leaves(code.arguments))
    for name, text in arguments:
        module, colon, _ = text.partition(":")  # `gymnasium.make` imports the module of a `module:id`
        if colon and module != "http" and _objection_to_import(module, run):
            return f"is given other code to run, in its argument {name}"
    if code.key in ("env.id", "algorithm.name") or not find_module(code.module):
        return None  # these keys can only call a registered environment or an algorithm's `Config`
    try:
        found = import_callable(code.name, code.key)
    except Exception:  # such as a simulator that does not load on this machine
        return None  # code that cannot be imported cannot run either
    if not _makes(found, code.key, code.name.partition(":")[2], set()):
        return f"is not recognisable as {_KINDS.get(code.key, 'an environment')}"
    paths = [name for name, _ in arguments if _OUTPUT.search(name)]
    if paths and code.key == "env.wrappers" and not _is_users(found):  # such as RecordVideo
        return f"may write wherever its argument {paths[0]} points"
    return None


def find_module(name: str) -> ModuleSpec | None:
    """The top-level package of a module, without importing it."""
    if not (top := name.partition(".")[0]).isidentifier():
        return None
    if top in sys.modules:
        return sys.modules[top].__spec__ or ModuleSpec(top, None)
    return importlib.util.find_spec(top) or PathFinder.find_spec(top, [str(starting_folder())])


def _objection_to_import(module: str, run: Path) -> str | None:
    parts = module.split(".")
    if parts[0] in sys.stdlib_module_names or "__main__" in parts[1:]:
        return "is a program or a part of Python itself"
    # `gymnasium.make` also imports from a folder whose name is no identifier, such as their-run.
    names_files = all(part and not {"/", "\0"} & set(part) for part in parts)
    for root in [".", str(starting_folder()), *sys.path] if names_files else ():
        for depth, part in enumerate(parts):
            spec = PathFinder.find_spec(part, [str(Path(root, *parts[:depth]).absolute())])
            if spec and spec.origin and Path(spec.origin).parent.resolve().is_relative_to(run.resolve()):
                return "is code inside the run's folder"
            if spec and any(Path(root, *parts[: above + 1], "run.json").exists() for above in range(depth)):
                return "is code inside another run's folder"
    return None


def _makes(found: Any, key: str, name: str, seen: set[int]) -> bool:
    """Whether `found` is a class of the kind that the setting `key` is for, or a function that uses such a class.

    A function of the user's may use the class through other functions. A library's function must use it directly, or
    most of the library would pass, and must not take an environment, because then it does more than make one.
    """
    found = found.func if isinstance(found, functools.partial) else found
    if id(found) in seen or not callable(found) or _package(found) in sys.stdlib_module_names:
        return False
    if isinstance(found, type):
        extends = any(base.__module__.startswith(_BASES.get(key, _ENVIRONMENTS)) for base in found.__mro__)
        return extends if key in _BASES else hasattr(found, "step") and (extends or _is_users(found))
    try:
        parameters = list(inspect.signature(found).parameters)
    except (ValueError, TypeError):
        return False
    if key == "env.wrappers" and parameters[:1] == ["env"]:
        return True
    if not _is_users(found):
        if key not in _BASES and name in _MAKERS:
            return True
        if seen or _package(found) == "stampede" or any(each.endswith("env") for each in parameters):
            return False
    seen.add(id(found))
    function = inspect.unwrap(found)
    return isinstance(function, FunctionType) and any(
        _makes(used, key, name, seen) for name, used in _used_by(function)
    )


def _used_by(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """The objects that a function's body names, in its own module or in imported ones, and in global dictionaries."""
    yield from inspect.getclosurevars(function).nonlocals.items()
    scopes = [function.__globals__]
    for instruction in dis.get_instructions(function):
        if instruction.opname == "IMPORT_NAME" and _is_users(function):
            with contextlib.suppress(BadInput, ImportError):
                scopes.append(vars(import_module(instruction.argval, "")))
    for scope in scopes:
        for name in scope.keys() & names_in(function.__code__):
            yield name, (value := scope[name])
            if isinstance(value, dict) and scope is function.__globals__:
                yield from (("", entry) for entry in list(value.values()))
            if isinstance(value, ModuleType) and not any(vars(value) is known for known in scopes):
                scopes.append(vars(value))


def names_in(code: CodeType) -> set[str]:
    """The global names and attributes that `code` uses, also in its inner functions and lambdas."""
    return set(code.co_names).union(*(names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _package(found: Any) -> str:
    return str(getattr(found, "__module__", "")).partition(".")[0]


def _is_users(found: Any) -> bool:
    """Whether `found` is defined in the user's own files, and not by an installed package."""
    file = getattr(sys.modules.get(getattr(found, "__module__", "")), "__file__", None) or ""
    return _package(found) != "stampede" and not {"site-packages", "dist-packages"} & set(Path(file).parts)


def _leaves(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """Each text among the arguments, with the name that it is given under."""
    if isinstance(value, str):
        yield name, value
    for key, inner in value.items() if isinstance(value, dict) else ():
        yield from _leaves(inner, str(key))
    for inner in value if isinstance(value, list) else ():
        yield from _leaves(inner, name)

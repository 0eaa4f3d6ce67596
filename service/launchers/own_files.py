"""The user's files, and the environment variables that they name, which the nodes of a cluster may lack."""

import ast
import contextlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import gymnasium as gym

from stampede.envs.trials.used_code import imports_in, source_file
from stampede.importing import is_users_module
from stampede.redaction import holds_secrets
from stampede.working_folder import starting_folder

_OF_A_NODE = ("CUDA_", "RAY_")
_MAY_BE_SECRET = re.compile(r"(?i)key|token|secret|pass|pw|cred|auth|cookie|(^|_)pat(_|$)")


def local_modules() -> list[Path]:
    """The files and packages of the current folder that this process has imported, and those that they could import.

    A factory may import its simulator only when it is called, which this process never does.
    """
    script = source_file("__main__")
    registered = (str(each.entry_point).partition(":")[0] for each in gym.registry.values())
    names = {name.partition(".")[0] for name in (*sys.modules, *registered)} | _imported_by([script] if script else [])
    found: set[Path] = set()
    while new := {path for name in names - {"stampede"} if (path := _in_current_folder(name))} - found:
        found |= new
        names = _imported_by(new)
    return sorted(found)


def named_variables() -> dict[str, str]:
    """This process's environment variables whose names stand in quotes in the user's files. Secrets stay here."""
    imported = filter(None, map(source_file, filter(is_users_module, list(sys.modules))))
    texts = (file.read_text(errors="ignore") for file in _files_of({*imported, *local_modules()}))
    names = {name for text in texts for name in re.findall(r"""["'](\w+)["']""", text)} & os.environ.keys()
    found = {
        name: os.environ[name] for name in names if not (name.startswith(_OF_A_NODE) or _MAY_BE_SECRET.search(name))
    }
    return {name: value for name, value in found.items() if not holds_secrets({name: value})}


def _in_current_folder(name: str) -> Path | None:
    """The file or folder of a top-level module, if the current folder is where Python finds it."""
    for path in (starting_folder() / name, starting_folder() / f"{name}.py"):
        with contextlib.suppress(ImportError, ValueError):
            if name.isidentifier() and path.exists() and (spec := importlib.util.find_spec(name)):
                places = [spec.origin, *(spec.submodule_search_locations or ())]
                if any(place and Path(place).resolve() == path.resolve() for place in places):
                    return path
    return None


def _imported_by(modules: Iterable[Path]) -> set[str]:
    """The top-level names in the import statements of files and packages."""
    names: set[str] = set()
    for file in _files_of(modules):
        with contextlib.suppress(SyntaxError, ValueError):
            names |= {name.partition(".")[0] for name in imports_in(ast.parse(file.read_bytes()), package=None)}
    return names


def _files_of(modules: Iterable[Path]) -> Iterator[Path]:
    files = (file for module in modules for file in (module.rglob("*.py") if module.is_dir() else [module]))
    return (file for file in files if file.is_file() and os.access(file, os.R_OK))

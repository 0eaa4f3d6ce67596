"""Reading a simulator's source, to find the modules, definitions and names that it may use."""

import ast
import contextlib
import importlib.util
import pickletools
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
from gymnasium.vector.utils import CloudpickleWrapper

from stampede.envs.trials.modules import packages_of
from stampede.importing import is_installed

_Definition = ast.FunctionDef | ast.ClassDef
_READ_ANY_NAME = {"getattr", "attrgetter", "getmembers", "vars", "globals", "__dict__"}


class UsedCode(NamedTuple):
    modules: list[str]
    names: set[str]  # without their modules, so a name that is used in one counts in all

    def may_read(self, dotted: str) -> bool:
        """Whether it may read a module's value, such as `shop.PRICE`, or the class of one such as `shop.Shop.RENT`."""
        inner = {dotted.removeprefix(f"{each}.") for each in self.modules if dotted.startswith(f"{each}.")}
        return bool(self.names & {min(inner, key=len).partition(".")[0], *_READ_ANY_NAME})


def code_used_by(code: object, named: Iterable[str]) -> UsedCode:
    """It reads the user's files, Gymnasium's own tasks, and the packages of environments and of the `named` modules."""
    classes = [each for each in _descendants(gym.Env) if not issubclass(each, gym.Wrapper)]
    packages = ("gymnasium.envs", *packages_of([*named, *(each.__module__ for each in classes)]))
    names, known, trees = set(_texts_in(code)), set[str](), dict[str, ast.Module]()
    while names != known:
        known = set(names)
        entry_points = (str(gym.registry[name].entry_point) for name in known & gym.registry.keys())
        names |= {part for each in (*known, *entry_points) for part in each.split(":")}
        names |= {each.__module__ for each in classes if each.__name__ in names}
        for module in names - {"__main__"}:  # the script's own values travel with its code
            _read(module, trees, packages)
        names |= mentioned_in(may_run(list(trees.values()), names))
    return UsedCode(sorted(trees.keys() - {"__main__"}), names)


def trees_of(modules: Iterable[str]) -> dict[str, ast.Module]:
    """The source of those `modules` that are the user's, and of the user's files that they import."""
    trees: dict[str, ast.Module] = {}
    for module in modules:
        _read(module, trees)
    return trees


def may_run(trees: list[ast.Module], names: set[str]) -> list[ast.stmt]:
    """The statements that run on import, and the definitions that they or the `names` lead to."""
    statements = [each for tree in trees for each in tree.body]
    on_import = [each for each in statements if not isinstance(each, _Definition)]
    registered = {each.name for each in statements if isinstance(each, _Definition) and each.decorator_list}
    return on_import + reached(trees, names | registered | mentioned_in(on_import))


def reached(trees: Iterable[ast.Module], mentioned: set[str]) -> list[ast.stmt]:
    """The functions and classes that are `mentioned`, those that they mention, and so on."""
    unread: list[_Definition] = []
    for tree in trees:
        unread += [each for each in tree.body if isinstance(each, ast.FunctionDef)]
        unread += [each for each in ast.walk(tree) if isinstance(each, ast.ClassDef)]
    found: list[ast.stmt] = []
    while new := [each for each in unread if each.name in mentioned]:
        unread = [each for each in unread if each.name not in mentioned]
        found, mentioned = found + new, mentioned | mentioned_in(new)
    return found


def mentioned_in(code: Iterable[ast.AST]) -> set[str]:
    """The names that the statements read, those of their classes, and their texts, which may be names too."""
    nodes = (node for each in code for node in ast.walk(each) if not isinstance(getattr(node, "ctx", None), ast.Store))
    return set(map(name_in, nodes))


def name_in(node: ast.AST) -> str:
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name) | ast.alias(name=name, asname=str()):
            return name
        case ast.ClassDef(name=name) | ast.Constant(value=str(name)):
            return name
    return ""


def imports_in(tree: ast.Module, package: str | None) -> Iterator[str]:
    """The modules that a module of `package` may import, also inside its functions."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):  # the module tries a relative import, and falls back on another
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (base, *(f"{base}.{alias.name}" for alias in node.names))


def source_file(module: str) -> Path | None:
    file = Path(getattr(sys.modules.get(module), "__file__", None) or "")
    return file if file.suffix == ".py" and file.is_file() else None


def _read(module: str, trees: dict[str, ast.Module], packages: tuple[str, ...] = ()) -> None:
    """Adds a module of the user's or of the installed `packages` to `trees`, and those that it imports."""
    if module in trees or not (file := source_file(module)) or module.partition(".")[0] == "stampede":
        return
    if not is_installed(file) or any(f"{module}.".startswith(f"{each}.") for each in packages):
        trees[module] = ast.parse(file.read_bytes())
        for imported in imports_in(trees[module], sys.modules[module].__package__):
            _read(imported, trees, packages)


def _descendants(kind: type[Any]) -> Iterator[type[Any]]:
    for child in kind.__subclasses__():
        yield from (child, *_descendants(child))


def _texts_in(code: Any) -> Iterator[str]:
    """A pickle has the names of what it refers to, and all names in the functions that a script defines."""
    with contextlib.suppress(Exception):  # each object that cannot be pickled raises an error of its own choice
        operations = pickletools.genops(CloudpickleWrapper(code).__getstate__())
        yield from (text for _, text, _ in operations if isinstance(text, str))

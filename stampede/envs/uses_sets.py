"""Reading the user's own code, to see whether the order of a set could reach an environment."""

import ast
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

_INSTALLED = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
_ORDER_FREE = ("sorted", "len", "min", "max", "any", "all")


def may_use_sets(names: Iterable[tuple[str, str]]) -> bool:
    """Starts at these classes and functions, each given with its module, and follows every name that they mention.

    What a module runs when it is imported always counts. Installed packages are not read.
    """
    trees: dict[str, ast.Module] = {}
    for module, _ in (names := list(names)):
        if module == "__main__" and not _file_of(module):  # a notebook's code cannot be read
            return True
        _read(module, trees)
    statements = [statement for tree in trees.values() for statement in tree.body]
    defined = [each for each in statements if isinstance(each, ast.FunctionDef)]
    classes = [node for tree in trees.values() for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    unread: list[ast.FunctionDef | ast.ClassDef] = [*defined, *classes]
    code: list[ast.AST] = [each for each in statements if not isinstance(each, ast.FunctionDef | ast.ClassDef)]
    mentioned = {name for _, name in names}
    while not any(map(_has_ordered_set, code)):
        mentioned |= {_name_of(node) for each in code for node in ast.walk(each)}
        code, unread = [d for d in unread if d.name in mentioned], [d for d in unread if d.name not in mentioned]
        if not code:
            return False
    return True


def _file_of(module: str) -> Path | None:
    file = Path(getattr(sys.modules.get(module), "__file__", None) or "")
    return file if file.suffix == ".py" and file.is_file() else None


def _read(module: str, trees: dict[str, ast.Module]) -> None:
    """Adds a module of the user's to `trees`, and those that it imports."""
    file = _file_of(module)
    if file and module not in trees and not str(file).startswith(_INSTALLED) and module.split(".")[0] != "stampede":
        trees[module] = ast.parse(file.read_bytes())
        for imported in _imports(trees[module], sys.modules[module].__package__):
            _read(imported, trees)


def _imports(tree: ast.Module, package: str | None) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (base, *(f"{base}.{alias.name}" for alias in node.names))


def _name_of(node: ast.AST) -> str:
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name) | ast.alias(name=name, asname=str()):
            return name
    return ""


def _has_ordered_set(node: ast.AST) -> bool:
    """A set that is only compared, counted or sorted does not show its order."""
    ignores_order = isinstance(node, ast.Compare) or (isinstance(node, ast.Call) and _name_of(node.func) in _ORDER_FREE)
    keyed = isinstance(node, ast.Call) and bool(node.keywords)  # a key's ties are broken by the order
    return any(
        (_is_set(child) and (keyed or not ignores_order)) or _has_ordered_set(child)
        for child in ast.iter_child_nodes(node)
    )


def _is_set(node: ast.AST) -> bool:
    match node:
        case ast.Set() | ast.SetComp() | ast.Call(func=ast.Name(id="set" | "frozenset" | "hash")):
            return True
        case ast.Call(args=[ast.Name(id="set"), *_]):  # as in defaultdict(set)
            return True
        case ast.BinOp(left=left, right=right):
            return any(isinstance(side, ast.Call) and _name_of(side.func) == "keys" for side in (left, right))
    return False

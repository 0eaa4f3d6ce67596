"""Prints docs/api.md from the docstrings. A test keeps the two equal; `make docs` rewrites it."""

import ast
import inspect
import itertools
import pkgutil
from collections.abc import Iterator

HEAD = """\
# Python API

These are names in the package `stampede`, apart from `Result`, `Run` and `DoublyRobust`, which you are given and never
make. `make docs` writes this page from their docstrings, and `help()` shows the same text."""

SECTIONS = {
    "Training": "train resume Summary service.objective.Result Callback service.callbacks.Run",
    "Judging a policy": "evaluate Score estimate Estimate estimation.doubly_robust.DoublyRobust compare",
    "Using a policy": "load_policy Player TeamPlayer Answer export record trust",
    "Serving": "serving Client",
    "Environments": "TensorEnv",
    "Errors": "BadInput RunFailure",
}
_MADE_BY_USERS = ("Client", "TensorEnv")
_ONLY = {"TensorEnv": ("__init__", "initial", "transition", "observation", "info")}
_WIDTH = 100


def reference() -> str:
    blocks = [HEAD]
    for title, names in SECTIONS.items():
        blocks.append(f"## {title}")
        for name in names.split():
            [node] = ast.parse(inspect.getsource(pkgutil.resolve_name(f"stampede.{name}"))).body
            assert isinstance(node, ast.ClassDef | ast.FunctionDef)
            blocks += [f"### {node.name}", *(_class(node) if isinstance(node, ast.ClassDef) else _function(node))]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _class(node: ast.ClassDef) -> Iterator[str]:
    yield ast.get_docstring(node) or ""
    if rows := [f"| `{name}` | `{kind}` | {' '.join(meaning.split())} |" for name, kind, meaning in _attributes(node)]:
        yield "\n".join(["| attribute | type | meaning |", "|---|---|---|", *rows])
    for method in _methods(node):
        if method.name == "__init__" or not _is_property(method):
            yield from _function(method, node.name)


def _attributes(node: ast.ClassDef) -> Iterator[tuple[str, str, str]]:
    """The name, type and meaning of each field and property."""
    made = [line for each in node.body if getattr(each, "name", "") == "__init__" for line in each.body]
    for field, after in itertools.pairwise([*node.body, *made * (node.name == "Run"), None]):
        name = ast.unparse(field.target).removeprefix("self.") if isinstance(field, ast.AnnAssign) else "_"
        if not name.startswith("_"):
            meaning = ast.literal_eval(after.value) if isinstance(after, ast.Expr) else ""
            yield name, _type(field.annotation), meaning
    for method in filter(_is_property, _methods(node)):
        yield method.name, _type(method.returns), ast.get_docstring(method) or ""


def _methods(node: ast.ClassDef) -> list[ast.FunctionDef]:
    methods = [each for each in node.body if isinstance(each, ast.FunctionDef)]
    public = [each.name for each in methods if not each.name.startswith("_")]
    shown = _ONLY.get(node.name, [*public, *["__init__"] * (node.name in _MADE_BY_USERS)])
    return [each for each in methods if each.name in shown]


def _function(node: ast.FunctionDef, owner: str = "") -> Iterator[str]:
    given, name = node.args, node.name
    positional = [*given.posonlyargs, *given.args]
    named = zip(positional, [None] * (len(positional) - len(given.defaults)) + given.defaults, strict=True)
    parameters = [_parameter(*each) for each in named if each[0].arg != "self"]
    parameters += [f"*{ast.unparse(given.vararg)}"] if given.vararg else ["*"] * bool(given.kwonlyargs)
    parameters += [_parameter(*each) for each in zip(given.kwonlyargs, given.kw_defaults, strict=True)]
    parameters += [f"**{ast.unparse(given.kwarg)}"] if given.kwarg else []
    name = owner if name == "__init__" else f"{owner}.{name}" if owner else name
    result = "" if name == owner or not node.returns else f" -> {ast.unparse(node.returns)}"
    signature = f"{name}({', '.join(parameters)}){result}"
    if len(signature) > _WIDTH:
        signature = "\n".join([f"{name}(", *(f"    {each}," for each in parameters), f"){result}"])
    yield f"```text\n{signature}\n```"
    yield ast.get_docstring(node) or ""


def _parameter(argument: ast.arg, default: ast.expr | None) -> str:
    return ast.unparse(argument) + (f" = {ast.unparse(default)}" if default else "")


def _is_property(method: ast.FunctionDef) -> bool:
    return any(ast.unparse(each).endswith("property") for each in method.decorator_list)


def _type(annotation: ast.expr | None) -> str:
    """A bar would end a table's cell."""
    return ast.unparse(annotation).replace(" | ", " or ") if annotation else ""


if __name__ == "__main__":
    print(reference(), end="")

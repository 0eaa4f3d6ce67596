"""Reading the user's own code, to see whether the order of a set could reach an environment.

`names` are the classes and functions that an environment is made of, each as its module and its name. The code of
installed packages is not read.
"""

import ast
import sys
from collections.abc import Iterator, Sequence

from stampede.envs.trials.used_code import may_run, mentioned_in, name_in, reached, source_file, trees_of

_ORDER_FREE = ("sorted", "len", "min", "max", "any", "all")


def may_use_sets(names: Sequence[tuple[str, str]]) -> bool:
    """Whether the order of a set can show in code that the environment reaches, or that runs on import."""
    if any(module == "__main__" for module, _ in names) and not source_file("__main__"):
        return True  # a notebook's code cannot be read
    trees = trees_of(module for module, _ in names)
    return any(map(_has_ordered_set, may_run(list(trees.values()), {name for _, name in names})))


def ordered_by_set_in_script(names: Sequence[tuple[str, str]]) -> str | None:
    """The name of a constant in the running script that the environment uses, with strings in the order of a set.

    Playing in other processes would not show it, because they are sent the constant's value and do not run the script.
    """
    if not (script := trees_of(module for module, _ in names).get("__main__")):
        return None
    used = reached([script], {name for _, name in names})
    main, classes = sys.modules["__main__"], [each for each in used if isinstance(each, ast.ClassDef)]
    sets = {name for name, value in vars(main).items() if isinstance(value, set | frozenset)}
    sorted_later = {
        name_in(node.value) for node in ast.walk(script) if isinstance(node, ast.Attribute) and node.attr == "sort"
    }
    mentioned, listed = mentioned_in(used), set[str]()
    for owner, body in [(main, script.body), *((getattr(main, each.name, None), each.body) for each in classes)]:
        for name, expression in _assignments(body):
            if name not in sorted_later and _lists_a_set(expression, sets, listed):
                listed.add(name)
                if name in mentioned and _holds_strings(getattr(owner, name, None)):
                    return name
    return None


def _assignments(body: list[ast.stmt]) -> Iterator[tuple[str, ast.expr]]:
    for statement in body:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                yield name, value


def _lists_a_set(node: ast.AST, sets: set[str], listed: set[str]) -> bool:
    """Whether an expression puts the elements of a set in a row. `listed` names the earlier constants that do."""
    looped: Sequence[ast.AST] = ()
    match node:
        case ast.Call(func=function) if name_in(function) in _ORDER_FREE:
            return False
        case ast.Call(func=ast.Name(id="list" | "tuple" | "enumerate" | "zip")):
            looped = node.args
        case ast.ListComp(generators=loops) | ast.GeneratorExp(generators=loops):
            looped = [loop.iter for loop in loops]
        case ast.Starred(value=value):
            looped = [value]
    left_operands = [each.left for each in looped if isinstance(each, ast.BinOp)]  # as in `GOODS - SOLD`
    if any(_is_set(each) or name_in(each) in sets | listed for each in (*looped, *left_operands)):
        return True
    return any(_lists_a_set(child, sets, listed) for child in ast.iter_child_nodes(node))


def _holds_strings(value: object) -> bool:
    elements = [*value, *value.values()] if isinstance(value, dict) else value
    return isinstance(elements, list | tuple) and sum(isinstance(each, str) for each in elements) > 1


def _has_ordered_set(code: ast.AST) -> bool:
    uses = (node for node in ast.walk(code) if not _ignores_order(node))
    return any(_is_set(operand) for node in uses for operand in ast.iter_child_nodes(node))


def _ignores_order(node: ast.AST) -> bool:
    """Comparing, counting and sorting do not show a set's order. With a `key` they do, since the order breaks ties."""
    is_order_free_call = isinstance(node, ast.Call) and name_in(node.func) in _ORDER_FREE and not node.keywords
    return is_order_free_call or isinstance(node, ast.Compare)


def _is_set(node: ast.AST) -> bool:
    match node:
        case ast.Set() | ast.SetComp() | ast.Call(func=ast.Name(id="set" | "frozenset" | "hash")):
            return True
        case ast.Call(args=[ast.Name(id="set"), *_]):  # as in defaultdict(set)
            return True
        case ast.BinOp(left=left, right=right):  # as in `one.keys() & other.keys()`
            return any(isinstance(side, ast.Call) and name_in(side.func) == "keys" for side in (left, right))
    return False

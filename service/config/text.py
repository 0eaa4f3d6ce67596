"""YAML files and command-line words, as dotted keys with values that are still text.

What `off`, `010` or `1e6` means depends on the key's type, so YAML is not allowed to guess first.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np
import yaml

from stampede.errors import BadInput
from stampede.redaction import remember_secrets

LARGEST_FILE = 1_000_000
DEEPEST_NESTING = 20
MOST_ITEMS = 10_000  # keys and values
MOST_DIGITS = 1_000
_HUGE_NUMBER = re.compile(rf"[-+]?(0[xob][\da-fA-F_]{{{MOST_DIGITS + 1},}}|[\d_]{{{MOST_DIGITS + 1},}})")
_NULL = "tag:yaml.org,2002:null"
# Below these keys, values belong to the user and stay whole.
FREE_FORM = ("env.kwargs.", "eval.env_kwargs.", "model.encoder_kwargs.")
_NO_SPACE = " Does a colon, here or in the line before, lack its space?"
_HINTS = {"'\\t'": " Use spaces, not tabs.", "mapping values are not allowed": _NO_SPACE, "expected ':'": _NO_SPACE}


class Entry(NamedTuple):
    key: str
    node: yaml.Node
    origin: str  # where it was written, to begin a message with

    @property
    def is_null(self) -> bool:
        return self.node.tag == _NULL


class _Loader(yaml.SafeLoader):
    """Reads `1e-3` as a number, `064` as 64, and dates and `12:30` as text. Refuses repeated keys."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            raise ValueError("a key in it is set twice")
        return mapping

    def construct_number(self, node: yaml.ScalarNode) -> Any:
        if ":" in node.value:
            return node.value
        if node.tag.endswith("float"):
            return self.construct_yaml_float(node)
        return int(node.value) if node.value.lstrip("+-").isdigit() else self.construct_yaml_int(node)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d[\d_]*(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


class _Dumper(yaml.SafeDumper):
    """Writes what `_Loader` reads back unchanged; paths and numpy's numbers as the plain values they are."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.yaml_implicit_resolvers = _Loader.yaml_implicit_resolvers
for _text_like in (str, PurePath):
    _Dumper.add_multi_representer(_text_like, lambda dumper, text: dumper.represent_str(str(text)))
for _number_like in (np.integer, np.floating):
    _Dumper.add_multi_representer(_number_like, lambda dumper, number: dumper.represent_data(number.item()))


def write(values: Mapping[str, Any]) -> str:
    return yaml.dump(dict(values), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def read_file(path: Path) -> list[Entry]:
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None
    root = parse(data, str(path))
    if not isinstance(root, yaml.MappingNode):
        raise BadInput(f"{path} must hold `key: value` lines, such as `base: dqn-cartpole`.")
    entries = list(_flatten(root, "", lambda node: f"{path}, line {node.start_mark.line + 1}: "))
    seen: set[str] = set()
    for entry in entries:
        if entry.key in seen:
            raise BadInput(f"{entry.origin}{entry.key} is set twice.")
        seen.add(entry.key)
    return entries


def read_words(words: Sequence[str]) -> list[Entry]:
    """Each word is `key=value` or `--key=value`."""
    entries = []
    for word in words:
        key, equals, text = word.removeprefix("--").partition("=")
        if not (key and equals and text):
            raise BadInput(f"{word!r} is not key=value. Write it without spaces, as in run.steps=1e6.")
        # Marked as not yet parsed, because a text setting must keep its `#`, `:` and brackets.
        entries.append(Entry(key, yaml.ScalarNode(_NULL if text == "null" else "word", text), ""))
    return entries


def read_mapping(values: Mapping[str, Any]) -> list[Entry]:
    """Python values by dotted key, or nested."""
    try:
        text = write(values)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise BadInput(f"Settings must be numbers, text, paths, lists or dictionaries: {error}") from None
    root = parse(text, "The settings")
    assert isinstance(root, yaml.MappingNode)
    return list(_flatten(root, "", lambda _: ""))


def parse(text: str | bytes, where: str) -> yaml.Node | None:
    check_limits(text, where)
    try:
        return yaml.compose(text, _Loader)
    except yaml.YAMLError as error:
        raise _broken(where, error) from None


def check_limits(text: str | bytes, where: str) -> None:
    if len(text) > LARGEST_FILE:
        raise BadInput(f"{where} is larger than the {LARGEST_FILE:,} bytes that a config file may have.")
    try:
        depth = 0
        for count, event in enumerate(yaml.parse(text, _Loader)):
            if count > MOST_ITEMS:
                raise BadInput(f"{where} has more than {MOST_ITEMS:,} keys and values.")
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > DEEPEST_NESTING:
                raise BadInput(f"{where} nests deeper than {DEEPEST_NESTING} levels.")
            if (
                isinstance(event, yaml.ScalarEvent)
                and (event.tag or not event.style)
                and _HUGE_NUMBER.fullmatch(event.value)
            ):
                raise BadInput(f"{where} has a number of more than {MOST_DIGITS:,} digits.")
            if isinstance(event, yaml.AliasEvent):
                line = event.start_mark.line + 1 if event.start_mark else 1
                raise BadInput(f"{where} uses a YAML alias in line {line}. Write the value out, or quote its *.")
    except yaml.YAMLError as error:
        raise _broken(where, error) from None


def free_value(entry: Entry) -> Any:
    """The value as YAML reads it, for keys without a type of their own."""
    typed = entry.node.tag == "word"
    if typed and entry.node.value == "None":
        raise BadInput(f"""{entry.key}=None is ambiguous. Write null for no value, or "'None'" for the text.""")
    node = parse(entry.node.value, entry.key) if typed else entry.node
    try:
        return entry.node.value if node is None else _Loader("").construct_document(node)  # such as #fff
    except (yaml.YAMLError, ValueError, LookupError) as error:
        remember_secrets({entry.key: node and node.tag})  # YAML takes a password that begins with ! for a tag
        raise _broken(entry.origin + entry.key, error) from None


def texts_of(entry: Entry) -> list[str]:
    """A list's items as they were written. A list of one needs no brackets. Raises ValueError if it nests."""
    node = parse(entry.node.value, entry.key) if entry.node.tag == "word" else entry.node
    items: list[Any] = node.value if isinstance(node, yaml.SequenceNode) else [node]
    if not all(isinstance(item, yaml.ScalarNode) for item in items):
        raise ValueError
    return [item.value for item in items]


def _flatten(mapping: yaml.MappingNode, prefix: str, origin: Any) -> Iterator[Entry]:
    for name, value in mapping.value:
        key = f"{prefix}{name.value}"
        if isinstance(value, yaml.MappingNode) and value.value and not key.startswith(FREE_FORM):
            yield from _flatten(value, f"{key}.", origin)
        else:
            yield Entry(key, value, origin(name))


def _broken(where: str, error: Exception) -> BadInput:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        problem = ", ".join(filter(None, [error.context, error.problem]))
        hint = next((hint for sign, hint in _HINTS.items() if sign in problem), "")
        return BadInput(f"{where}, line {error.problem_mark.line + 1}: broken YAML: {problem}.{hint}")
    if isinstance(error, yaml.reader.ReaderError):
        return BadInput(f"{where} is not UTF-8 text (at byte {error.position}). Save it as UTF-8.")
    return BadInput(f"{where}: broken YAML: {error}")

"""Reads YAML files, command-line words and Python values as dotted keys whose values are still text.

What `off`, `010` or `1e6` means depends on the key's type. OmegaConf's own YAML reader guesses before it knows the
type, so `load.py` gives OmegaConf the text instead.
"""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np
import yaml

from stampede.errors import BadInput
from stampede.redaction import remember_secrets
from stampede.working_folder import located

LARGEST_FILE = 1_000_000
DEEPEST_NESTING = 20
MOST_ITEMS = 10_000  # keys and values
MOST_DIGITS = 1_000
FREE_FORM = ("env.kwargs.", "eval.env_kwargs.", "model.encoder_kwargs.", "constraints.")
"""The keys below these are the user's own arguments, which have no declared type."""

_HUGE_NUMBER = re.compile(rf"[-+]?(0[xob][\da-fA-F_]{{{MOST_DIGITS + 1},}}|[\d_]{{{MOST_DIGITS + 1},}})")
_TAG = "tag:yaml.org,2002:"
_WORD = "word"  # the tag of a value from the command line, which is parsed as YAML only if its key needs that
_NO_SPACE = " Does a colon, here or in the line before, lack its space?"
_HINTS = {"'\\t'": " Use spaces, not tabs.", "mapping values are not allowed": _NO_SPACE, "expected ':'": _NO_SPACE}


class Entry(NamedTuple):
    """One setting as it was written."""

    key: str
    node: yaml.Node
    origin: str = ""  # the file and the line, as the beginning of a message

    @property
    def is_null(self) -> bool:
        return self.node.tag == f"{_TAG}null"

    def parsed(self) -> yaml.Node | None:
        return parse(self.node.value, self.key) if self.node.tag == _WORD else self.node

    def value(self) -> Any:
        """The value with YAML's own typing, for keys that declare no type."""
        if (self.node.tag, self.node.value) == (_WORD, "None"):
            raise BadInput(f"""{self.key}=None is ambiguous. Write null for no value, or "'None'" for the text.""")
        if (node := self.parsed()) is None:  # YAML takes a word such as #fff for a comment
            return self.node.value
        try:
            return _Loader("").construct_document(node)
        except (yaml.YAMLError, ValueError, LookupError) as error:
            remember_secrets({self.key: node.tag})  # YAML takes a password that begins with ! for a tag
            raise _broken(self.origin + self.key, error) from None


class _Loader(yaml.SafeLoader):
    """Reads `1e-3` as a number, `064` as 64, and dates and `12:30` as text. Refuses input beyond the limits."""

    _items = _depth = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        event = self.peek_event()
        line = event.start_mark.line + 1
        self._items += 1
        if self._items > MOST_ITEMS:
            raise BadInput(f"has more than {MOST_ITEMS:,} keys and values.")
        if isinstance(event, yaml.CollectionStartEvent) and self._depth == DEEPEST_NESTING:
            raise BadInput(f"nests deeper than {DEEPEST_NESTING} levels.")
        if isinstance(event, yaml.AliasEvent):
            raise BadInput(f"uses a YAML alias in line {line}. Write the value out, or quote its *.")
        if (
            isinstance(event, yaml.ScalarEvent)
            and (event.tag or not event.style)
            and _HUGE_NUMBER.fullmatch(event.value)
        ):
            raise BadInput(f"has a number of more than {MOST_DIGITS:,} digits.")
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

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


_Loader.add_implicit_resolver(f"{_TAG}float", re.compile(r"[-+]?\d[\d_]*(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789"))
_Loader.add_constructor(f"{_TAG}int", _Loader.construct_number)
_Loader.add_constructor(f"{_TAG}float", _Loader.construct_number)
_Loader.add_constructor(f"{_TAG}timestamp", lambda loader, node: node.value)


class _Dumper(yaml.SafeDumper):
    """Writes what `_Loader` reads back unchanged. Paths become text, and numpy's numbers become plain ones."""

    yaml_implicit_resolvers = _Loader.yaml_implicit_resolvers

    def ignore_aliases(self, data: Any) -> bool:
        return True


for _text_like in (str, PurePath):
    _Dumper.add_multi_representer(_text_like, lambda dumper, text: dumper.represent_str(str(text)))
for _number_like in (np.integer, np.floating):
    _Dumper.add_multi_representer(_number_like, lambda dumper, number: dumper.represent_data(number.item()))


def write(values: Mapping[str, Any]) -> str:
    return yaml.dump(dict(values), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def read_file(path: Path) -> list[Entry]:
    try:
        with located(path).open("rb") as file:
            return read_yaml(file.read(LARGEST_FILE + 1), str(path))
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None


def read_yaml(data: bytes, path: str) -> list[Entry]:
    if not isinstance(root := parse(data, path), yaml.MappingNode):
        raise BadInput(f"{path} must hold `key: value` lines, such as `base: dqn-cartpole`.")
    entries: dict[str, Entry] = {}
    for key, node, line in _flatten(root):
        if key in entries:
            raise BadInput(f"{path}, line {line}: {key} is set twice.")
        entries[key] = Entry(key, node, f"{path}, line {line}: ")
    return list(entries.values())


def read_word(word: str) -> Entry:
    """Reads `key=value` or `--key=value`. A text setting keeps any `#`, `:` and brackets in its value."""
    key, equals, text = word.removeprefix("--").partition("=")
    if not (key and equals and text):
        raise BadInput(f"{word!r} is not key=value. Write it without spaces, as in run.steps=1e6.")
    return Entry(key, yaml.ScalarNode(f"{_TAG}null" if text == "null" else _WORD, text))


def read_mapping(values: Mapping[str, Any]) -> list[Entry]:
    """Reads Python values that are nested or have dotted keys."""
    try:
        root: Any = parse(write(values), "The settings")
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise BadInput(
            f"Settings must be numbers, text, paths, lists or dictionaries: {error}. A run makes its own copies of "
            "the environment, so put other objects into a function that makes one, and give that as env.factory."
        ) from None
    return [Entry(key, node) for key, node, _ in _flatten(root)]


def parse(text: str | bytes, where: str) -> yaml.Node | None:
    """YAML's tree of nodes for `text`. Messages call the text `where`."""
    if len(text) > LARGEST_FILE:
        raise BadInput(f"{where} is larger than the {LARGEST_FILE:,} bytes that a config file may have.")
    try:
        return yaml.compose(text, _Loader)
    except BadInput as beyond_limits:
        raise BadInput(f"{where} {beyond_limits}") from None
    except yaml.YAMLError as error:
        raise _broken(where, error) from None


def _flatten(mapping: yaml.MappingNode, prefix: str = "") -> Iterator[tuple[str, yaml.Node, int]]:
    """Each setting's dotted key, value and line."""
    for name, value in mapping.value:
        key = f"{prefix}{name.value}"
        if isinstance(value, yaml.MappingNode) and value.value and not key.startswith(FREE_FORM):
            yield from _flatten(value, f"{key}.")
        else:
            yield key, value, name.start_mark.line + 1


def _broken(where: str, error: Exception) -> BadInput:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        problem = ", ".join(filter(None, [error.context, error.problem]))
        hint = next((hint for sign, hint in _HINTS.items() if sign in problem), "")
        return BadInput(f"{where}, line {error.problem_mark.line + 1}: broken YAML: {problem}.{hint}")
    if isinstance(error, yaml.reader.ReaderError):
        return BadInput(f"{where} is not UTF-8 text (at byte {error.position}). Save it as UTF-8.")
    return BadInput(f"{where}: broken YAML: {error}")

"""Prints docs/configuration.md from the dataclasses. A test keeps the two equal; `make docs` rewrites it."""

import inspect
import itertools
import json
from collections.abc import Iterable
from typing import Any

from stampede.service.config.schema import ALGORITHMS, Key, defaults, keys

_HEAD = """\
# Configuration reference

This page lists every setting, and [Running](running.md#settings) says how to set them. A preset changes many of these
defaults, and `stampede presets NAME` prints its values. `make docs` writes the page from the code.
"""


def reference() -> str:
    sections = [_HEAD]
    common = [key for key in keys(defaults(ALGORITHMS[0])) if not key.name.startswith("algorithm.")]
    for section, group in itertools.groupby(common, lambda key: key.section):
        members = list(group)
        sections.append(_table(members[0].name.rpartition(".")[0] or "top level", section, members))
    listed: dict[type, list[tuple[str, Any]]] = {}
    for name in ALGORITHMS:  # one that extends another lists only what differs
        algorithm = defaults(name).algorithm
        inherited = listed.get(type(algorithm).__mro__[1], [])
        members = [key for key in keys(algorithm, "algorithm.") if (key.name, key.value) not in inherited]
        listed[type(algorithm)] = [(key.name, key.value) for key in members]
        sections.append(_table(f"algorithm: {name}", type(algorithm), members))
    return "\n".join(sections)


def _table(title: str, section: type, members: Iterable[Key]) -> str:
    lines = [f"## {title}", "", str(inspect.getdoc(section)), "", "| key | default | meaning | allowed |"]
    lines.append("|---|---|---|---|")
    for key in members:
        default = key.value if isinstance(key.value, str) else json.dumps(key.value)
        lines.append(f"| `{key.name}` | `{default}` | {key.setting.doc} | {key.setting.allowed} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(reference(), end="")

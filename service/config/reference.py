"""Prints docs/configuration.md from the dataclasses. A test keeps the two equal; `make docs` rewrites it."""

import inspect
import itertools
import json
from collections.abc import Iterable

from stampede.service.config.schema import ALGORITHMS, Key, defaults, keys

_HEAD = """\
# Configuration reference

Generated from the config dataclasses by `make docs`. These are the defaults beneath every preset;
`stampede presets NAME` prints a preset's own values. [Running](running.md#settings) says how to set them.
"""


def reference() -> str:
    sections = [_HEAD]
    common = [key for key in keys(defaults(ALGORITHMS[0])) if not key.name.startswith("algorithm.")]
    for section, group in itertools.groupby(common, lambda key: key.section):
        members = list(group)
        sections.append(_table(members[0].name.rpartition(".")[0] or "top level", section, members))
    for name in ALGORITHMS:
        algorithm = defaults(name).algorithm
        sections.append(_table(f"algorithm: {name}", type(algorithm), keys(algorithm, "algorithm.")))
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

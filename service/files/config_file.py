"""config.yaml, the one file of a run that holds its secrets and names its code."""

import dataclasses
from pathlib import Path

from stampede.errors import BadInput
from stampede.redaction import redacted
from stampede.service.config.load import Request, algorithm_of, to_yaml
from stampede.service.config.named_code import algorithm_code, named_code
from stampede.service.config.schema import Config
from stampede.service.config.text import LARGEST_FILE, Entry, read_yaml
from stampede.service.files.folder import CONFIG, RunFolder
from stampede.service.files.lone_policy import run_or_file
from stampede.service.files.moved_code import is_retired, present_value
from stampede.service.files.trust import check_code, vouch_for


def write_config(folder: RunFolder, config: Config, name: str = CONFIG) -> None:
    """Only its owner can read the file if it holds a secret."""
    folder.write(name, to_yaml(config).encode(), private=has_secrets(config))


def has_secrets(config: Config) -> bool:
    settings = dataclasses.asdict(config)
    return repr(redacted(settings, ())) != repr(settings)


def read_config(folder: RunFolder) -> list[Entry]:
    """Refuses an untrusted algorithm, because making a config from the entries imports it."""
    entries = _entries(folder)
    check_code(folder, algorithm_code(algorithm_of(entries)))
    return entries


def trust(run: str | Path) -> list[str]:
    """Lets the code that a run's config.yaml names be run, from now on, whenever you open it. Returns its names."""
    folder = run_or_file(run)
    entries = _entries(folder)
    try:
        vouch_for(algorithm_code(algorithm_of(entries)))
        vouch_for(named := list(named_code(Request("run", entries, [], []).config())))
    except OSError as error:
        raise BadInput(f"Cannot note that you trust {folder.name}: {error}") from None
    return [code.name for code in named]


def _entries(folder: RunFolder) -> list[Entry]:
    try:
        entries = read_yaml(folder.read(CONFIG, 0, LARGEST_FILE + 1), folder.describe(CONFIG))
    except OSError as error:
        raise BadInput(f"Cannot read {folder.describe(CONFIG)}: {error}") from None
    for entry in entries:
        entry.node.value = present_value(entry.key, entry.node.value)
    algorithm = algorithm_of(entries)
    return [entry for entry in entries if not is_retired(entry.key, algorithm)]

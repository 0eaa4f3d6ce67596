"""config.yaml, the one file of a run that holds its secrets and names its code, whichever release has written it."""

import dataclasses
from pathlib import Path
from typing import Any

from stampede.algorithms import cql, dqn
from stampede.errors import BadInput
from stampede.redaction import holds_secrets
from stampede.service.config.load import Request, algorithm_of, to_yaml
from stampede.service.config.named_code import algorithm_code, named_code
from stampede.service.config.schema import Config, defaults
from stampede.service.config.text import LARGEST_FILE, Entry, read_mapping, read_yaml
from stampede.service.files.folder import CONFIG, RunFolder
from stampede.service.files.lone_policy import run_or_file
from stampede.service.files.trust import check_code, vouch_for

# A run's config.yaml has every setting of its release. For those added since, this is how that release behaved.
_BEFORE = {
    "actors.processes": False,
    "model.input_version": 1,
    "env.atari_preprocessing": False,
    "eval.same_episodes": False,
    "env.legacy": True,
    "env.check_seeding": False,
    "dataset.holdout": 0,
    "dataset.input_version": 2,
    "dataset.endings": "truncated",
    "replay.shards": 1,
    "replay.hindsight": 0,
}
_BEFORE_OF_ALGORITHM = {
    dqn.Config: {"algorithm.normalize_observations": False, "algorithm.normalize_rewards": False},
    cql.Config: {"algorithm.normalize_rewards": False},
}
_MOVED = {
    ("env.factory", "actors.envs.recall:Recall"): "stampede.envs.recall:Recall",
    **{("algorithm.name", f"learner.{name}"): name for name in ("dqn", "ppo", "cql")},
}
_RETIRED = {"cql": ("algorithm.sequence", "algorithm.burn_in", "algorithm.priority_eta")}  # they never had an effect


def write_config(folder: RunFolder, config: Config, name: str = CONFIG) -> None:
    """Only its owner can read the file if it holds a secret."""
    folder.write(name, to_yaml(config).encode(), private=holds_secrets(dataclasses.asdict(config)))


def stored_request(folder: RunFolder) -> Request:
    """Refuses an untrusted algorithm, because making a config from the request imports it."""
    entries = _entries(folder)
    check_code(folder, algorithm_code(algorithm_of(entries)))
    algorithm, before = defaults(algorithm_of(entries)).algorithm, dict[str, Any](_BEFORE)
    for kind, its in _BEFORE_OF_ALGORITHM.items():
        before |= its if isinstance(algorithm, kind) else {}
    return Request("run", read_mapping(before) + entries, [], [])


def trust(run: str | Path) -> list[str]:
    """Lets the code that a run's config.yaml names be run, from now on, whenever you open it. Returns its names."""
    folder = run_or_file(run)
    try:
        vouch_for(algorithm_code(algorithm_of(_entries(folder))))
        vouch_for(named := list(named_code(stored_request(folder).config())))
    except OSError as error:
        raise BadInput(f"Cannot note that you trust {folder.name}: {error}") from None
    return [code.name for code in named]


def present_value(key: str, stored: Any) -> Any:
    """What the setting `key` now calls its `stored` value."""
    return _MOVED.get((key, stored), stored) if isinstance(stored, str) else stored


def _entries(folder: RunFolder) -> list[Entry]:
    try:
        entries = read_yaml(folder.read(CONFIG, 0, LARGEST_FILE + 1), folder.describe(CONFIG))
    except OSError as error:
        raise BadInput(f"Cannot read {folder.describe(CONFIG)}: {error}") from None
    for entry in entries:
        entry.node.value = present_value(entry.key, entry.node.value)
    retired = _RETIRED.get(algorithm_of(entries), ())
    return [entry for entry in entries if entry.key not in retired]

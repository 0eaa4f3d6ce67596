"""wrappers.json: how `env.wrappers` stand between a run's policy and the environment's own units."""

import dataclasses
import json
from typing import Any

from stampede.envs.source import Source
from stampede.envs.wrapping.conversion import Conversion
from stampede.redaction import redacted
from stampede.service.files.folder import WRAPPERS, RunFolder


def write_conversion(folder: RunFolder, source: Source | None) -> None:
    """Stores what `env.wrappers` do, so that the policy can later be opened without making the environment."""
    if source and source.config.wrappers and not source.config.legacy:
        folder.write_json(WRAPPERS, dataclasses.asdict(source.conversion))
    else:
        folder.remove(WRAPPERS)  # which a failed start with other settings may have left


def read_conversion(folder: RunFolder) -> Conversion:
    return Conversion(**folder.read_json(WRAPPERS))


def recorded_form(wrappers: list[Any]) -> str:
    """`env.wrappers` as a recording notes them."""
    return json.dumps(redacted(wrappers), default=str, sort_keys=True)

"""run.json: what stays the same however often a run is resumed."""

import contextlib
import dataclasses
import json
import os
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from stampede.datasets.dataset import Dataset
from stampede.envs.spaces.spec_json import spec_from_json, spec_to_json
from stampede.envs.spec import Spec
from stampede.errors import BadInput
from stampede.importing import is_transient
from stampede.redaction import redacted
from stampede.service.config.load import NAMING_CODE
from stampede.service.config.schema import Config, keys
from stampede.service.files.folder import RunFolder
from stampede.service.files.stored import present_value
from stampede.service.files.tensor_file import FORMAT, check_format

_FILE = "run.json"
# The saved networks, steps and priorities mean something else under other values of these.
_FIXED = ("seed", "env.", "model.", "algorithm.", "dataset.", "replay.alpha", "replay.hindsight", "run.init_from")
# The data may move, since its checksum is compared instead.
_FREE = ("dataset.path", "env.host", "env.port", "env.check_values")


@dataclass(frozen=True)
class Identity:
    id: str  # also the run's id in wandb
    starts: int  # how often the run was started before
    fixed: dict[str, Any]
    spec: str
    dataset_crc32: int | None
    from_script: Sequence[str] = ()  # the names of the simulator's values that the run's script had changed

    @classmethod
    def new(cls, config: Config, spec: Spec, dataset: Dataset | None, from_script: Sequence[str]) -> "Identity":
        name = os.environ.get("WANDB_RUN_ID") or secrets.token_hex(4)  # a wandb sweep's agent sets the variable
        return cls(name, 0, _fixed(config), spec_to_json(spec), _checksum(dataset), from_script)

    @classmethod
    def next_start(cls, folder: RunFolder) -> "Identity":
        saved = folder.read_json(_FILE)
        try:
            check_format(folder, _FILE, saved.pop("format"))
            return cls(**saved | {"starts": saved["starts"] + 1, "fixed": redacted(saved["fixed"], ())})
        except (KeyError, TypeError, AttributeError) as error:
            raise BadInput(f"{folder.describe(_FILE)} is damaged: {error!r}") from None

    @property
    def trained_on(self) -> Spec:
        return spec_from_json(self.spec)

    def write(self, folder: RunFolder) -> None:
        folder.write_json(_FILE, {"format": FORMAT} | dataclasses.asdict(self))

    def check_config(self, config: Config, stored: Config) -> None:
        """Refuses a change of a fixed setting. One that run.json lacks is compared with the `stored` config."""
        fixed = _fixed(stored) | {key: present_value(key, value) for key, value in self.fixed.items()}
        for key, value in _fixed(config).items():
            if fixed.get(key, value) != value and not (key in NAMING_CODE and _stands_for(fixed[key], value)):
                raise refusal(key, fixed[key], value)

    def check_values(self, from_script: Sequence[str]) -> None:
        for name in sorted({*self.from_script} - {*from_script}):
            raise BadInput(
                f"The run's script had changed {name}, which is now as its file sets it. Resume from a script that "
                "changes it again, or set env.check_values=false if it does not matter."
            )

    def check_data(self, dataset: Dataset | None) -> None:
        if _checksum(dataset) != self.dataset_crc32:
            raise BadInput("dataset.path does not hold the data that the run began with. Start a new run.")


def names_from_script(folder: RunFolder) -> Sequence[str]:
    """`Identity.from_script`, for a policy that opens even if run.json is lost or damaged."""
    with contextlib.suppress(BadInput):
        return Identity.next_start(folder).from_script if folder.exists(_FILE) else ()
    return ()


def refusal(key: str, before: Any, now: Any) -> BadInput:
    return BadInput(f"{key} cannot change when a run resumes: it was {before}, and would be {now}. Start a new run.")


def _stands_for(before: Any, now: Any) -> bool:
    """Whether two values are equal but for the made-up names of Python objects, which differ in each process."""
    if isinstance(before, dict) and isinstance(now, dict):
        return _stands_for([*before], [*now]) and [*before.values()] == [*now.values()]
    if isinstance(before, list) and isinstance(now, list):
        return len(before) == len(now) and all(map(_stands_for, before, now))
    return before == now or (isinstance(before, str) and isinstance(now, str) and is_transient(before))


def _checksum(dataset: Dataset | None) -> int | None:
    return dataset.checksum if dataset else None


def _fixed(config: Config) -> dict[str, Any]:
    """The settings that a resume cannot change. Secrets are masked, so a run can resume with a new password."""
    values = {key.name: key.value for key in keys(config) if key.name.startswith(_FIXED) and key.name not in _FREE}
    return redacted(json.loads(json.dumps(values, default=str)), ())

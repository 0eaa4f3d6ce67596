"""A policy's file that has left its run. It carries the parts of the run's other files that rebuild its network."""

import dataclasses
import json
from pathlib import Path

from stampede.envs.wrapping.conversion import Conversion
from stampede.errors import BadInput
from stampede.redaction import holds_secrets, redacted
from stampede.service.config.schema import Config
from stampede.service.config.text import write
from stampede.service.files.folder import CONFIG, WRAPPERS, RunFolder
from stampede.service.files.policy_file import PolicyFile
from stampede.service.files.storage import folder_and_name

SUFFIX = ".safetensors"


class LonePolicy(RunFolder):
    """Shows the file as a run's folder whose best and latest policy it is."""

    def __init__(self, where: str | Path) -> None:
        super().__init__(where)
        folder, name = folder_and_name(self.name)
        try:
            data = folder.read(name)
        except OSError as error:
            raise BadInput(f"Cannot read {self.name}: {error.strerror or error}.") from None
        self._carried = {PolicyFile.name(which): data for which in ("best", "latest")}
        self._carried |= {name: text.encode() for name, text in PolicyFile.read(self, "best").run_files.items()}
        if CONFIG not in self._carried:
            raise BadInput(
                f"{self.name} lacks its settings, because it is older or they hold a secret. Give its run's folder. "
                f"From an older run, `stampede export RUN --output FILE{SUFFIX}` writes a file that opens alone."
            )

    @property
    def local(self) -> Path:
        """The folder that holds the file, or its run's. Code in there may have come with it, and is not trusted."""
        folder = super().local.parent
        return folder.parent if folder.name == "checkpoints" else folder

    def describe(self, name: str) -> str:
        return self.name

    def exists(self, name: str) -> bool:
        return name in self._carried

    def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        if name not in self._carried:
            raise FileNotFoundError(f"it has no {name}")
        return self._carried[name][start:end]


def run_or_file(where: str | Path) -> RunFolder:
    suffix = Path(where).suffix.lower()
    if suffix in (".onnx", ".pt2") and not RunFolder(where).exists(CONFIG):
        raise BadInput(f"{where} is for programs without Stampede. Give the run's folder, or a {SUFFIX} file of it.")
    return LonePolicy(where) if suffix == SUFFIX else RunFolder.of_run(where)


def policy_stamp(where: str | Path, which: str) -> str:
    """The `Storage.stamp` of a policy's file, or of the file that holds a run's `best` or `latest` policy."""
    if Path(where).suffix.lower() == SUFFIX:
        folder, name = folder_and_name(where)
        return folder.stamp(name)
    folder = RunFolder(where)
    return folder.stamp(PolicyFile.name(which if folder.exists(PolicyFile.name(which)) else "latest"))


def files_to_carry(config: Config, conversion: Conversion | None) -> dict[str, str]:
    """There are none if the network's settings hold a secret, since a policy's file is handed on."""
    settings, env = dataclasses.asdict(config), config.env
    of_network = {section: settings[section] for section in ("algorithm", "model")}
    if holds_secrets(of_network):
        return {}
    origin = {
        "env": {"id": env.name, "wrappers": env.wrappers, "legacy": env.legacy},
        "constraints": config.constraints,
        "run": {"init_from": config.run.init_from and "an earlier run"},
    }
    wrappers = {WRAPPERS: json.dumps(dataclasses.asdict(conversion))} if conversion else {}
    return {CONFIG: write(redacted(origin) | of_network)} | wrappers

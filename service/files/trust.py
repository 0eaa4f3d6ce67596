"""A stored config may be anyone's. Its code runs if it is plainly harmless, or if the user has vouched for it.

Users vouch for code by training with it, or by `stampede trust`. That is noted in their home folder, where no run
that they are sent can write.
"""

import hashlib
import json
import shlex
from collections.abc import Collection, Iterable
from pathlib import Path

from stampede.errors import BadInput
from stampede.service.config.named_code import Code, find_module, named_code, objection
from stampede.service.config.schema import Config
from stampede.service.files.folder import CONFIG, RunFolder


def check_code(folder: RunFolder, named: Iterable[Code]) -> None:
    """Refuses untrusted code. Call it before anything imports the code that the run in `folder` has `named`."""
    place = folder.local.parent if (folder.local.parent / "sweep.json").exists() else folder.local
    for code in named:
        if not _note(code).exists() and (why := objection(code, place)):
            raise BadInput(
                f"{folder.describe(CONFIG)} sets {code.key} to {code.name:.200}, which {why}, so Stampede has not run "
                f"it. If the run is your own, or you trust its author, run this once: stampede trust "
                f"{shlex.quote(folder.name)}"
            )


def still_named(stored: Config, config: Config, given: Collection[str]) -> list[Code]:
    """The code of a `stored` config that `config` will run, except what the user has `given` again."""
    kept = {code[:2] for code in named_code(config)}
    return [code for code in named_code(stored) if code[:2] in kept and code.key not in given]


def vouch_for(named: Iterable[Code]) -> None:
    for code in named:
        note = _note(code)
        note.parent.mkdir(0o700, parents=True, exist_ok=True)
        note.touch()


def _note(code: Code) -> Path:
    """The file that marks `code` as trusted: with these arguments only, and with its module in this place."""
    module = find_module(code.module)
    place = module and (module.origin or list(module.submodule_search_locations or ())[:1])
    digest = hashlib.sha256(json.dumps([*code, place], default=str).encode()).hexdigest()
    return Path.home() / ".cache" / "stampede" / "trusted" / digest

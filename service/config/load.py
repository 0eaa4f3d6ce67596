"""From a preset or a file, and overrides, to a checked `Config`."""

import dataclasses
import decimal
import math
import re
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from stampede.errors import BadInput, nearest
from stampede.importing import name_of
from stampede.redaction import remember_secrets
from stampede.service.config.schema import Config, Key, defaults, keys
from stampede.service.config.text import (
    DEEPEST_NESTING,
    FREE_FORM,
    Entry,
    check_limits,
    free_value,
    read_file,
    read_mapping,
    read_words,
    texts_of,
    write,
)

Overrides = Sequence[str] | Mapping[str, Any]
"""`key=value` words, or values by dotted key."""

PRESETS = Path(__file__).parent.parent / "presets"
NAMING = ("env.id", "env.factory", "env.vector_factory")
NAMING_CODE = ("env.factory", "env.vector_factory", "env.wrappers", "model.encoder")
_OF_ENVIRONMENT = (
    *("env.kwargs", "env.observation_keys", "env.critic_keys", "run.target_return"),
    *("eval.env_kwargs", "eval.objective", "eval.minimize", "run.target_objective"),
    *("model.vectors", "model.images", "model.grids"),
)
# Setting a key drops what an earlier layer said of the one that would otherwise replace it.
_OVERRULES = {
    "actors.envs": "actors.total_envs",
    "model.hidden": "model.widen",
    "eval.every_seconds": "eval.every_steps",
}
_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(PRESETS.glob("*.yaml"))}


@dataclass(frozen=True)
class Request:
    """Settings as they were written, in layers of which the later ones win."""

    name: str
    base: list[Entry]  # a preset's, or a stored run's
    file: list[Entry]
    overrides: list[Entry]

    @classmethod
    def read(cls, source: str | Path, overrides: Overrides = ()) -> "Request":
        """`source` is a preset's name or a YAML file."""
        return cls(*_layers(str(source)), read_overrides(overrides))

    def config(self) -> Config:
        entries = _merge([self.base, self.file, self.overrides])
        config = dataclasses.replace(defaults(algorithm_of(entries)), name=_escaped(self.name))

        known = {key.name: key for key in keys(config)}
        passed_over = ["algorithm.name", *(f"algorithm.{name}" for name in config.algorithm.retired)]
        typed = OmegaConf.structured(config)
        for entry in entries:
            if entry.key not in passed_over:
                _assign(typed, entry, known)
        config = cast(Config, OmegaConf.to_object(typed))
        remember_secrets(dataclasses.asdict(config))
        check_limits(to_yaml(config).encode(), "The whole config, as its run would save it,")  # must open again
        return config

    def given(self, config: Config) -> list[str]:
        """The settings that the user set, wholly or in part. A file may list all, so a default there does not count."""
        pairs = zip(keys(config), keys(defaults(config.algorithm.name)), strict=True)
        changed = {key.name for key, default in pairs if key.default != default.default}
        in_file, overridden = ([_setting_of(entry.key) for entry in layer] for layer in (self.file, self.overrides))
        return list(dict.fromkeys([key for key in in_file if key in changed] + overridden))

    def chosen(self, config: Config) -> list[str]:
        """Those of the `given` settings that did not reach a saved config, which lists most, from a preset."""
        if 2 * len(self.file) < len(list(keys(config))):
            return self.given(config)
        of_presets = [(entry.key, free_value(entry)) for path in presets().values() for entry in read_file(path)]
        own = [entry for entry in self.file if (entry.key, free_value(entry)) not in of_presets]
        return dataclasses.replace(self, file=own).given(config)


def load_config(source: str | Path, overrides: Overrides = ()) -> Config:
    return Request.read(source, overrides).config()


def read_overrides(overrides: Overrides) -> list[Entry]:
    return read_mapping(_with_names(overrides)) if isinstance(overrides, Mapping) else read_words(overrides)


def algorithm_of(entries: list[Entry]) -> str:
    return next((str(free_value(entry)) for entry in reversed(entries) if entry.key == "algorithm.name"), "dqn")


def to_yaml(config: Config) -> str:
    """Text that `load_config` reads back to an equal config."""
    return write(dataclasses.asdict(config))


def _setting_of(key: str) -> str:
    return next((prefix.removesuffix(".") for prefix in FREE_FORM if key.startswith(prefix)), key)


def _with_names(value: Any, key: str = "") -> Any:
    """Where a setting names code, Python may give the class or the function itself."""
    if key in NAMING_CODE and callable(value):
        return name_of(value)
    if isinstance(value, Mapping) and key in NAMING_CODE:
        return {_with_names(name, key): arguments for name, arguments in value.items()}
    if isinstance(value, Mapping) and key in ("", "env", "model"):
        return {name: _with_names(inner, f"{key}.{name}".lstrip(".")) for name, inner in value.items()}
    return [_with_names(item, key) for item in value] if key in NAMING_CODE and isinstance(value, list) else value


def _layers(source: str) -> tuple[str, list[Entry], list[Entry]]:
    """The run's default name, and the entries of the preset and of the file."""
    if source.lower() in presets():
        return source.lower(), read_file(presets()[source.lower()]), []
    path = Path(source).expanduser()
    if not (path.suffix.lower() in (".yaml", ".yml") or path.is_file()):
        raise _no_preset(source, "")
    entries, preset = read_file(path), []
    for entry in entries:
        if entry.key == "base":
            base = str(free_value(entry))
            if base.lower() not in presets():
                raise _no_preset(base, entry.origin)
            preset = read_file(presets()[base.lower()])
    return path.stem, preset, [entry for entry in entries if entry.key != "base"]


def _no_preset(name: str, origin: str) -> BadInput:
    return BadInput(f"{origin}There is no preset {name:.200}.{nearest(name, presets())} See `stampede presets`.")


def _merge(layers: list[list[Entry]]) -> list[Entry]:
    """Later layers win. One that names another environment drops what a preset said of its own."""
    merged: list[Entry] = []
    for layer in layers:
        before, now = _environment(merged), _environment(layer)
        if before and now not in (None, before):
            merged = [entry for entry in merged if not (_is_presets(entry) and entry.key.startswith(_OF_ENVIRONMENT))]
        overruled = {_OVERRULES.get(entry.key) for entry in layer} | set(NAMING if now else ())
        merged = [entry for entry in merged if entry.key not in overruled]
        merged += layer
    return merged


def _is_presets(entry: Entry) -> bool:
    return entry.origin.startswith(str(PRESETS))


def _environment(entries: list[Entry]) -> Any:
    named = [entry.node.value for entry in entries if entry.key in NAMING and not entry.is_null]
    return named[-1] if named else None


def _assign(typed: Any, entry: Entry, known: dict[str, Key]) -> None:
    argument = next((entry.key.removeprefix(prefix) for prefix in FREE_FORM if entry.key.startswith(prefix)), "")
    if all(argument.split(".")):
        if argument.count(".") + argument.count("[") > DEEPEST_NESTING:
            raise BadInput(f"{entry.origin}{entry.key:.60} nests deeper than {DEEPEST_NESTING} levels.")
        try:
            OmegaConf.update(typed, entry.key, _escaped(free_value(entry)), merge=False)
        except (OmegaConfBaseException, ValueError, TypeError) as error:
            raise BadInput(f"{entry.origin}{entry.key} cannot be set: {str(error).splitlines()[0]}") from None
        return
    if entry.key not in known:
        inside = [name for name in known if name.startswith(f"{entry.key}.")]
        if inside and (entry.is_null or entry.node.value == []):
            return  # a section whose lines are all commented out
        if inside:
            raise BadInput(f"{entry.origin}{entry.key} is a section. Set a key in it, such as {inside[0]}.")
        if outer := [name for name in known if entry.key.startswith(f"{name}.")]:
            raise BadInput(f"{entry.origin}{outer[0]} has no keys inside it. A list's entries begin with a dash.")
        if entry.key == "base":
            raise BadInput(
                "base names a preset only in a YAML file. Change it there, or train that preset by its name."
            )
        if _is_presets(entry):
            name = known["algorithm.name"].default
            raise BadInput(f"The preset sets {entry.key}, which {name} does not have. Start from a preset for {name}.")
        same_ending = [name for name in known if name.rpartition(".")[2] == entry.key.rpartition(".")[2]]
        hint = nearest(entry.key, same_ending) or nearest(entry.key.lower(), [*known, "base"])
        hint = hint or (f" Did you mean {same_ending[0]}?" if same_ending else "")
        raise BadInput(f"{entry.origin}There is no setting {ascii(entry.key)[1:-1]:.200}.{hint}")

    key = known[entry.key]
    try:
        OmegaConf.update(typed, key.name, _escaped(_convert(entry, key)), merge=False)
    except (OmegaConfBaseException, ValueError, ArithmeticError):
        kind = _KINDS.get(key.type) or ("a mapping" if isinstance(key.default, dict) else "a list")
        allowed = key.setting.allowed
        wanted = allowed if key.setting.choices else ", ".join(filter(None, [kind, allowed]))
        written = entry.node.value if isinstance(entry.node, yaml.ScalarNode) else free_value(entry)
        raise BadInput(f"{entry.origin}{key.name} must be {wanted}, not {written!r:.200}.") from None


def _convert(entry: Entry, key: Key) -> Any:
    """The value for omegaconf, which checks its type. Raises ValueError if it is out of range."""
    container = typing.get_origin(key.type)
    if entry.is_null:
        if key.setting.choices and "none" in key.setting.choices:
            return "none"
        return container() if container else None
    if container is None:
        if not isinstance(entry.node, yaml.ScalarNode):
            raise ValueError
        return _scalar(entry.node.value, key.type, key)
    if (element := typing.get_args(key.type)[-1]) is not Any:
        return [_scalar(text, element, key) for text in texts_of(entry)]
    if not isinstance(value := free_value(entry), container):
        raise ValueError
    return value


def _scalar(text: str, kind: type, key: Key) -> Any:
    value: Any = text
    if key.optional and kind is not str and text.lower() in ("none", "null", "auto"):
        return None
    if kind in (int, float):
        number = decimal.Decimal(text)  # takes 1e6 and 1_000_000, and keeps large integers exact
        if not math.isfinite(number) or (kind is int and (number != int(number) or abs(number) >= 2**63)):
            raise ValueError
        value = kind(number)
    elif key.setting.choices:
        value = text.lower()
    if not key.setting.allows(value):
        raise ValueError
    return value


def _escaped(value: Any) -> Any:
    """Keeps omegaconf from resolving `${...}`, which could copy a secret from the environment into logs,
    and from taking `???` for a missing value.
    """
    if isinstance(value, str):
        value = re.sub(r"\A\\*\?\?\?\Z", r"\\\g<0>", value)
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    if isinstance(value, dict):
        return {name: _escaped(item) for name, item in value.items()}
    return [_escaped(item) for item in value] if isinstance(value, list) else value

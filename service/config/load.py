"""Layers a preset, a file and overrides, and has OmegaConf turn them into a checked `Config`."""

import copy
import dataclasses
import decimal
import functools
import math
import re
import typing
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from stampede.algorithms.base import AlgorithmConfig
from stampede.errors import BadInput, nearest
from stampede.importing import name_of
from stampede.redaction import remember_secrets
from stampede.service.config.presets import presets
from stampede.service.config.schema import Config, Key, defaults, keys
from stampede.service.config.text import (
    DEEPEST_NESTING,
    FREE_FORM,
    Entry,
    parse,
    read_file,
    read_mapping,
    read_word,
    write,
)
from stampede.service.legacy.versions import apply_versions
from stampede.working_folder import located

Overrides = Sequence[str] | Mapping[str, Any]
"""`key=value` words, or values by dotted key."""

NAMING_ENVIRONMENT = ("env.id", "env.factory", "env.vector_factory", "env.external")
NAMING_CODE = ("env.factory", "env.vector_factory", "env.external", "env.wrappers", "model.encoder")
# A preset's values of these keys hold only for its own environment.
_OF_ENVIRONMENT = (
    *("env.kwargs", "env.observation_keys", "env.critic_keys", "run.target_return"),
    *("eval.env_kwargs", "eval.objective", "eval.minimize", "run.target_objective", "constraints"),
    *("model.vectors", "model.images", "model.grids"),
)
# And its values of these hold only for environments that Stampede plays itself.
_NOT_FOR_CLIENTS = ("actors.count", "actors.total_envs", "eval.episodes")
# Setting the first key drops an earlier layer's value of the second, which would otherwise overrule it.
_OVERRULES = {
    "actors.envs": "actors.total_envs",
    "actors.chunk": "actors.total_chunk",
    "model.hidden": "model.widen",
    "eval.every_seconds": "eval.every_steps",
}
_MOST_LIMITS = 16
_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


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
        return copy.deepcopy(_config_of(self.name, tuple(_merge([self.base, self.file, self.overrides]))))

    def given(self, config: Config) -> list[str]:
        """The settings that the user set, wholly or in part. A default that a file repeats does not count."""
        pairs = zip(keys(config), keys(defaults(config.algorithm.name)), strict=True)
        changed = {key.name for key, default in pairs if key.value != default.value}
        in_file, overridden = ([_setting_of(entry.key) for entry in layer] for layer in (self.file, self.overrides))
        return list(dict.fromkeys([key for key in in_file if key in changed] + overridden))

    def chosen(self, config: Config) -> list[str]:
        """Like `given`, but if the file is a saved config, the values that it got from a preset do not count."""
        if 2 * len(self.file) < len(list(keys(config))):  # a saved config lists most keys
            return self.given(config)
        of_presets = [(entry.key, entry.value()) for path in presets().values() for entry in read_file(path)]
        own = [entry for entry in self.file if (entry.key, entry.value()) not in of_presets]
        return dataclasses.replace(self, file=own).given(config)


def load_config(source: str | Path, overrides: Overrides = ()) -> Config:
    return Request.read(source, overrides).config()


def read_overrides(overrides: Overrides) -> list[Entry]:
    if isinstance(overrides, str) or not isinstance(overrides, Iterable):
        raise BadInput(f'Give settings as a dictionary, such as {{"env.factory": make_env}}, not {overrides!r:.200}.')
    return read_mapping(_with_names(overrides)) if isinstance(overrides, Mapping) else list(map(read_word, overrides))


def algorithm_of(entries: Sequence[Entry]) -> str:
    return next((str(entry.value()) for entry in reversed(entries) if entry.key == "algorithm.name"), "dqn")


def to_yaml(config: Config) -> str:
    """Text that `load_config` reads back to an equal config."""
    return write(dataclasses.asdict(config))


@functools.lru_cache(8)  # a command asks for the config of one request several times
def _config_of(name: str, entries: tuple[Entry, ...]) -> Config:
    blank = defaults(algorithm_of(entries))
    known = {key.name: key for key in keys(blank)}
    typed = copy.deepcopy(_typed_defaults(type(blank.algorithm), blank.algorithm.name))
    typed.name = _escaped(name)
    for entry in entries:
        if entry.key != "algorithm.name":
            _assign(typed, entry, known)
    config = cast(Config, OmegaConf.to_object(typed))
    config.constraints = _limits(config.constraints)
    remember_secrets(dataclasses.asdict(config))
    parse(to_yaml(config).encode(), "The whole config, as its run would save it,")  # checks the limits
    apply_versions(config)
    return config


@functools.cache
def _typed_defaults(algorithm: type[AlgorithmConfig], name: str) -> DictConfig:
    """OmegaConf takes ten times as long to build this as to copy it."""
    return OmegaConf.structured(Config(algorithm=algorithm(name=name)))


def _limits(constraints: dict[Any, Any]) -> dict[str, float]:
    """A limit that is `null` is lifted."""
    limits = {str(key): limit for key, limit in constraints.items() if limit is not None}
    if len(limits) > _MOST_LIMITS:
        raise BadInput(f"constraints has {len(limits)} limits, but there may be at most {_MOST_LIMITS}.")
    for key, limit in limits.items():
        if isinstance(limit, dict) or "." in key:
            raise BadInput(f"constraints.{key} must be a number. Nested keys of the info are joined by /, not by dots.")
        if type(limit) not in (int, float) or not abs(limit) < 1e30:
            raise BadInput(f"constraints.{key} must be a number, the limit, not {limit!r:.200}.")
    return dict(sorted(limits.items()))


def _setting_of(key: str) -> str:
    return next((prefix.removesuffix(".") for prefix in FREE_FORM if key.startswith(prefix)), key)


def _with_names(value: Any, key: str = "") -> Any:
    """Replaces classes and functions by their `module:name` in the settings that name code."""
    if key in NAMING_CODE and callable(value):
        return name_of(value)
    if isinstance(value, Mapping) and key in NAMING_CODE:
        return {_with_names(name, key): arguments for name, arguments in value.items()}
    if isinstance(value, Mapping) and key in ("", "env", "model"):
        return {name: _with_names(inner, f"{key}.{name}".lstrip(".")) for name, inner in value.items()}
    return [_with_names(item, key) for item in value] if key in NAMING_CODE and isinstance(value, list) else value


def _layers(source: str) -> tuple[str, list[Entry], list[Entry]]:
    """The run's default name, the preset's entries and the file's entries."""
    path = Path(source).expanduser()
    if source.lower() in presets() or not (path.suffix.lower() in (".yaml", ".yml") or located(path).is_file()):
        return source.lower(), _read_preset(source), []
    entries = {entry.key: entry for entry in read_file(path)}
    base = entries.pop("base", None)
    return path.stem, _read_preset(str(base.value()), base.origin) if base else [], list(entries.values())


def _read_preset(name: str, origin: str = "") -> list[Entry]:
    if name.lower() not in presets():
        raise BadInput(f"{origin}There is no preset {name:.200}.{nearest(name, presets())} See `stampede presets`.")
    return read_file(presets()[name.lower()])


def _merge(layers: list[list[Entry]]) -> list[Entry]:
    """Later layers win. A layer that names another environment drops the preset's settings for its own."""
    merged: list[Entry] = []
    for layer in layers:
        before, now = _environment(merged), _environment(layer)
        if before and now not in (None, before):
            merged = [entry for entry in merged if not (_from_preset(entry) and entry.key.startswith(_OF_ENVIRONMENT))]
        if any(entry.key == "env.external" and not entry.is_null for entry in layer):
            merged = [entry for entry in merged if not (_from_preset(entry) and entry.key in _NOT_FOR_CLIENTS)]
        overruled = {_OVERRULES.get(entry.key) for entry in layer} | set(NAMING_ENVIRONMENT if now else ())
        merged = [entry for entry in merged if entry.key not in overruled]
        merged += layer
    return merged


def _from_preset(entry: Entry) -> bool:
    return entry.origin.startswith(tuple(map(str, presets().values())))


def _environment(entries: list[Entry]) -> Any:
    named = [entry.node.value for entry in entries if entry.key in NAMING_ENVIRONMENT and not entry.is_null]
    return named[-1] if named else None


def _assign(typed: DictConfig, entry: Entry, known: dict[str, Key]) -> None:
    argument = next((entry.key.removeprefix(prefix) for prefix in FREE_FORM if entry.key.startswith(prefix)), "")
    key, is_argument = known.get(entry.key), all(argument.split("."))
    if not (key or is_argument):
        if (entry.is_null or entry.node.value == []) and any(name.startswith(f"{entry.key}.") for name in known):
            return  # a section whose lines are all commented out
        raise BadInput(_why_unknown(entry, known))
    if argument.count(".") + argument.count("[") > DEEPEST_NESTING:
        raise BadInput(f"{entry.origin}{entry.key:.60} nests deeper than {DEEPEST_NESTING} levels.")
    try:
        OmegaConf.update(typed, entry.key, _escaped(_convert(entry, key) if key else entry.value()), merge=False)
    except (OmegaConfBaseException, ValueError, TypeError, ArithmeticError) as error:
        if key is None:
            raise BadInput(f"{entry.origin}{entry.key} cannot be set: {str(error).splitlines()[0]}") from None
        kind = _KINDS.get(key.type) or ("a mapping" if isinstance(key.value, dict) else "a list in brackets")
        wanted = ", ".join(filter(None, [None if key.setting.choices else kind, key.setting.allowed]))
        written = entry.node.value if isinstance(entry.node, yaml.ScalarNode) else entry.value()
        raise BadInput(f"{entry.origin}{key.name} must be {wanted}, not {written!r:.200}.") from None


def _why_unknown(entry: Entry, known: dict[str, Key]) -> str:
    if inside := [name for name in known if name.startswith(f"{entry.key}.")]:
        no_space = " Does a colon lack its space?" * (isinstance(entry.node.value, str) and ":" in entry.node.value)
        return f"{entry.origin}{entry.key} is a section. Set a key in it, such as {inside[0]}.{no_space}"
    if outer := [name for name in known if entry.key.startswith(f"{name}.")]:
        return f"{entry.origin}{outer[0]} has no keys inside it. A list's entries begin with a dash."
    if entry.key == "base":
        return "base names a preset only in a YAML file. Change it there, or train that preset by its name."
    if _from_preset(entry):
        name = known["algorithm.name"].value
        return f"The preset sets {entry.key}, which {name} does not have. Start from a preset for {name}."
    same_ending = [name for name in known if name.rpartition(".")[2] == entry.key.rpartition(".")[2]]
    hint = nearest(entry.key, same_ending) or nearest(entry.key, [*known, "base"])
    hint = hint or (f" Did you mean {same_ending[0]}?" if same_ending else "")
    return f"{entry.origin}There is no setting {ascii(entry.key)[1:-1]:.200}.{hint}"


def _convert(entry: Entry, key: Key) -> Any:
    """The value to give OmegaConf, which then checks it against the key's type."""
    container = typing.get_origin(key.type)
    if entry.is_null:
        return "none" if "none" in key.setting.choices else container and container()
    if container is None:
        return _scalar(entry.node, key.type, key)
    if (element := typing.get_args(key.type)[-1]) is Any:
        if not isinstance(value := entry.value(), container):  # OmegaConf would accept `${...}` for any container
            raise ValueError
        return value
    node = entry.parsed()
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]  # a list of one needs no brackets
    return [_scalar(item, element, key) for item in items]


def _scalar(node: yaml.Node | None, kind: type, key: Key) -> Any:
    """Checks the range. It also reads numbers, because OmegaConf refuses 1e6 as a whole number and accepts nan."""
    if not isinstance(node, yaml.ScalarNode):
        raise ValueError
    value = node.value.lower() if key.setting.choices else node.value
    if key.optional and kind is not str and value.lower() in ("none", "null", "auto"):
        return None
    if kind in (int, float):
        number = decimal.Decimal(value)  # keeps large integers exact
        if not math.isfinite(number) or (kind is int and (number != int(number) or abs(number) >= 2**63)):
            raise ValueError
        value = kind(number)
    if not key.setting.allows(value):
        raise ValueError
    return value


def _escaped(value: Any) -> Any:
    """Keeps `???` and `${...}` as text. OmegaConf could otherwise copy a secret from the environment into logs."""
    if isinstance(value, str):
        value = re.sub(r"\A\\*\?\?\?\Z", r"\\\g<0>", value)
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    if isinstance(value, dict):
        return {name: _escaped(item) for name, item in value.items()}
    return [_escaped(item) for item in value] if isinstance(value, list) else value

"""The whole configuration: each part's own dataclass, and the service's."""

import dataclasses
import typing
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stampede.actors.config import ActorsConfig, EvalConfig
from stampede.algorithms.base import AlgorithmConfig
from stampede.datasets.config import DatasetConfig
from stampede.envs.config import EnvConfig
from stampede.errors import BadInput, nearest
from stampede.importing import import_module
from stampede.learner.plan import LearnerConfig
from stampede.networks.config import ModelConfig
from stampede.optim import OptimizerConfig
from stampede.replay.plan import ReplayConfig
from stampede.settings import Setting, setting

ALGORITHMS = ("dqn", "ppo", "self_play", "sac", "cql", "iql", "bc")


@dataclass
class RunConfig:
    """The run stops at whichever limit comes first; `null` lifts one."""

    backend: str = setting(
        "ray", "`ray` gives each role a process. `local` runs them in turn in this one.", choices=("ray", "local")
    )
    dir: str | None = setting(None, "The run's folder, or an fsspec URI; `null` is `runs/<name>-<time>`.")
    resume: bool = setting(False, "If `dir` holds a run, go on with it; for jobs that are restarted as they are.")
    init_from: str | None = setting(None, "A run whose best policy, normalisers and critics this one starts from.")
    steps: int | None = setting(1_000_000, "Environment steps: agent decisions, not emulator frames.", low=1)
    updates: int | None = setting(None, "Updates of the learner.", low=1)
    seconds: float | None = setting(None, "Time, from the end of start-up.", above=0)
    target_return: float | None = setting(None, "Mean return of an evaluation.")
    target_objective: float | None = setting(None, "The same for `eval.objective`.")
    lockstep: bool = setting(False, "Roles take turns, so that one seed always gives the same weights.")
    log_seconds: float = setting(2.0, "Time between rows of metrics.", above=0)
    tensorboard: bool = setting(False, "Also write the metrics as events to `tensorboard/` in the run's folder.")
    patience: float = setting(600.0, "Longest wait, in seconds, for a start, for progress or for the disk.", above=0)


@dataclass
class CheckpointConfig:
    """What `stampede resume` and a replaced learner or replay actor go on from."""

    every_seconds: float = setting(60.0, "Time between checkpoints.", above=0)
    keep: int = setting(2, "How many of the newest are kept.", low=1)
    replay: bool = setting(True, "Save the replay buffer too. Without it, a resumed run warms up again.")


@dataclass
class FaultsConfig:
    """Replacing a process that dies, fails or hangs."""

    restarts: int = setting(5, "Replacements in a row of a process that never lasts a minute; 0 allows none.", low=0)
    silence: float = setting(300.0, "A working process that is silent for this many seconds hangs.", low=3)


@dataclass
class WandbConfig:
    """Weights & Biases. The run is named after its folder, unless `WANDB_NAME` is set."""

    mode: str = setting(
        "auto",
        "`auto` follows wandb's own settings. `online` goes offline if there is no key.",
        choices=("auto", "online", "offline", "disabled"),
    )
    project: str | None = setting(None, "The run's project; `null` is that of wandb's settings, or else `stampede`.")
    entity: str | None = setting(None, "The team or user; `null` is your default.")
    group: str | None = setting(None, "A name shared by related runs, such as seeds.")


@dataclass(kw_only=True)
class Config:
    """The run as a whole."""

    name: str = setting("run", "Begins the default folder's name; by default the preset or file.")
    seed: int = setting(0, "Seeds the networks, the exploration and the environments.", low=0)
    callbacks: list[Any] = setting([], "Each is `module:Class` of a `stampede.Callback`, written like `env.wrappers`.")
    constraints: dict[str, Any] = setting(
        {}, "`constraints.KEY=LIMIT`: the mean over episodes of the sum of each step's `info[KEY]` is at most LIMIT."
    )
    run: RunConfig = field(default_factory=RunConfig)
    env: EnvConfig = field(default_factory=EnvConfig)
    dataset: DatasetConfig = field(default_factory=DatasetConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    algorithm: AlgorithmConfig
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    actors: ActorsConfig = field(default_factory=ActorsConfig)
    replay: ReplayConfig = field(default_factory=ReplayConfig)
    learner: LearnerConfig = field(default_factory=LearnerConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    faults: FaultsConfig = field(default_factory=FaultsConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)

    @property
    def is_offline(self) -> bool:
        """Whether the run learns from its dataset alone."""
        return self.dataset.path is not None and self.dataset.offline_updates is None

    @property
    def learner_plays(self) -> bool:
        """Whether the learner is also the one actor."""
        return bool(self.env.vector_factory) and not self.is_offline


class Key(NamedTuple):
    name: str  # dotted
    type: Any  # without its `| None`
    optional: bool
    value: Any
    setting: Setting
    section: type


def defaults(algorithm: str) -> Config:
    """The configuration before any preset, for the algorithm of that name."""
    algorithm = algorithm.lower() if algorithm.lower() in ALGORITHMS else algorithm
    module = f"stampede.algorithms.{algorithm}" if algorithm in ALGORITHMS else algorithm
    try:
        found = getattr(import_module(module, "algorithm.name"), "Config", None)
    except BadInput:
        raise BadInput(f"algorithm.name: there is no algorithm {algorithm}.{nearest(algorithm, ALGORITHMS)}") from None
    if not (isinstance(found, type) and issubclass(found, AlgorithmConfig)):
        raise BadInput(f"algorithm.name: {module} has no class Config that extends AlgorithmConfig.")
    return Config(algorithm=found(name=algorithm))


def keys(section: Any, prefix: str = "") -> Iterator[Key]:
    """Every setting in the dataclass instance `section`, in order."""
    types = typing.get_type_hints(type(section))
    for entry in dataclasses.fields(section):
        value, kind = getattr(section, entry.name), types[entry.name]
        if dataclasses.is_dataclass(value):
            yield from keys(value, f"{prefix}{entry.name}.")
        else:
            optional = type(None) in typing.get_args(kind)
            kind = typing.get_args(kind)[0] if optional else kind
            described = entry.metadata.get("setting", Setting(""))
            yield Key(prefix + entry.name, kind, optional, value, described, type(section))

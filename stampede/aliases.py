"""The import paths of the first release, whose packages were `actors`, `learner` and `service`.

An old path gives the very module that now has its code. A user's own package of one of those names comes first.
"""

import importlib
import importlib.util
import pkgutil
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

# Below `stampede`. The longest of these that begins an old path is replaced.
_MOVED = {
    "actors": "actors",
    "actors.acting": "actors.inference",
    "actors.capture": "capture",
    "actors.chunks": "replay.chunks",
    "actors.envs": "envs",
    "actors.envs.made_up": "envs.dummy",
    "actors.errors": "errors",
    "actors.importing": "importing",
    "actors.networks": "networks",
    "actors.player": "player",
    "actors.policies": "policies",
    "actors.remote": "actors.worker",
    "actors.replay": "replay",
    "actors.replay.blend": "replay.mixed",
    "actors.replay.exchange": "actors.replay_server",
    "actors.replay.relane": "replay.reshard",
    "actors.replay.rounds": "replay.lockstep",
    "actors.seeds": "seeds",
    "actors.settings": "settings",
    "actors.tensors": "tensors",
    "learner": "learner",
    "learner.algorithm": "algorithms.base",
    "learner.cql": "algorithms.cql",
    "learner.critics": "networks.critics",
    "learner.datasets": "datasets",
    "learner.dqn": "algorithms.dqn",
    "learner.feeds": "learner.iterators",
    "learner.losses": "losses",
    "learner.optimizer": "optim",
    "learner.ppo": "algorithms.ppo",
    "learner.remote": "learner.worker",
    "learner.rollout": "replay.rollout",
    "learner.tally": "learner.accumulator",
    "learner.target": "algorithms.target",
    "service": "service",
    "service.cluster": "service.launchers.cluster",
    "service.dashboard.journal": "service.dashboard.monitor",
    "service.dashboard.tracking": "service.dashboard.wandb_logger",
    "service.files.keeper": "service.files.checkpoint_manager",
    "service.files.scribe": "service.files.async_writer",
    "service.supervision.crew": "service.supervision.group",
    "service.supervision.role": "service.supervision.handle",
}
# By old path: each old name's new one, with its module if that is another.
_RENAMED = {
    "actors.acting": {"Acting": "InferencePolicy"},
    "actors.chunks": {"made_up_rows": "dummy_rows"},
    "actors.envs.spec": {"is_seen": "is_policy_input"},
    "actors.envs.steppers": {"Stepped": "TimeStep"},
    "actors.networks.encoders": {"grid_of": "networks.arrays:grid_of", "is_flat": "networks.stored_inputs:is_flat"},
    "actors.remote": {
        "Shift": "WorkInterval",
        "Shell": "Worker",
        "Actor": "actors.actor:Actor",
        "Evaluated": "actors.evaluator:Evaluated",
        "Evaluator": "actors.evaluator:Evaluator",
        "Replay": "actors.replay_server:ReplayServer",
    },
    "actors.replay.blend": {"Blend": "MixedReplay"},
    "actors.replay.exchange": {"Exchange": "ReplayServer", "Turn": "Permit"},
    "actors.replay.relane": {"relane": "reshard"},
    "actors.replay.rounds": {"Rounds": "LockstepStore"},
    "actors.replay.store": {"Standing": "LearnerStatus", "Delivery": "Message"},
    "actors.report": {"SHIFT_SECONDS": "actors.worker:INTERVAL_SECONDS"},
    "learner.feeds.base": {"Feed": "BatchIterator"},
    "learner.feeds.epochs": {"EpochFeed": "EpochIterator"},
    "learner.feeds.slices": {
        "MirrorFeed": "MirrorIterator",
        "ServedFeed": "ServedIterator",
        "slice_feed": "slice_iterator",
    },
    "learner.remote": {"LearnerShell": "LearnerWorker"},
    "learner.tally": {"Tally": "MetricAccumulator"},
    "service.dashboard.journal": {"Journal": "Monitor"},
    "service.dashboard.tracking": {"Tracker": "WandbLogger"},
    "service.files.keeper": {"Keeper": "CheckpointManager"},
    "service.files.scribe": {"Scribe": "AsyncWriter"},
    "service.supervision.crew": {"Crew": "WorkerGroup"},
    "service.supervision.role": {"Role": "WorkerHandle", "Lost": "actors.rpc:Lost"},
}


def install(package: str) -> None:
    """Is called by an old package while it is being imported."""
    own = PathFinder.find_spec(package, [entry for entry in sys.path if not holds_stampede(Path(entry))])
    if own and own.loader:
        sys.modules[package] = importlib.util.module_from_spec(own)
        own.loader.exec_module(sys.modules[package])
        return
    folders = list(own.submodule_search_locations or ()) if own else []  # the user's, if they have no __init__.py
    sys.modules[package].__path__ = [*folders, *sys.modules[package].__path__]
    sys.meta_path.insert(0, _Aliases(package, folders))


def holds_stampede(folder: Path) -> bool:
    return (folder / "stampede" / "aliases.py").exists()


def new_path(old: str) -> str:
    moved = max((path for path in _MOVED if f"{old}.".startswith(f"{path}.")), key=len)
    return f"stampede.{_MOVED[moved]}{old.removeprefix(moved)}"


class _Aliases:
    """Finds and loads the modules of one old package."""

    def __init__(self, package: str, users_folders: list[str]) -> None:
        self._package, self._users_folders = package, users_folders

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        package, _, inner = name.partition(".")
        if package != self._package or inner in ("", "__main__"):
            return None
        if PathFinder.find_spec(inner.partition(".")[0], self._users_folders):
            return None
        new = importlib.util.find_spec(new_path(name))
        return new and ModuleSpec(name, self, is_package=new.submodule_search_locations is not None)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        """A package stays a module of its own, so that `from package import module` comes through here too."""
        if hasattr(module, "__path__"):
            return
        old, new = module.__name__, importlib.import_module(new_path(module.__name__))
        for before, now in _RENAMED.get(old, {}).items():
            setattr(new, before, pkgutil.resolve_name(f"stampede.{now}") if ":" in now else getattr(new, now))
        sys.modules[old] = new

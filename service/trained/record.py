"""Writing a trained policy's play as a Minari dataset."""

import contextlib
import dataclasses
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from stampede.actors.recording import Recorded, record_episodes
from stampede.datasets.minari import RECORDED_THROUGH, STUB, minari_folder
from stampede.envs.source import EnvSource, Source
from stampede.envs.spec import MASK, Spec
from stampede.envs.vector import Envs
from stampede.errors import BadInput
from stampede.importing import import_extra
from stampede.redaction import redacted
from stampede.seeds import own_random_state
from stampede.service.dashboard.display import Display
from stampede.service.files.folder import RunFolder
from stampede.service.files.storage import lasting
from stampede.service.files.wrappers_file import recorded_form
from stampede.service.trained.opening import StoredPolicy
from stampede.service.training.actor_plan import has_processes
from stampede.threads import torch_threads
from stampede.working_folder import as_command, located

_EPISODES_A_WRITE = 16
_SPARE_BYTES = 20_000_000  # for what the file needs beside the steps of one write


@as_command()
def record(
    run: str | Path,
    steps: int,
    output: str | Path,
    epsilon: Sequence[float] = (0.0,),
    noise: float = 0.0,
    seed: int = 0,
    which: str = "best",
) -> Path:
    """Writes exactly `steps` steps to the folder or Minari id `output`, and returns the folder.

    Episodes take turns through the shares of random actions in `epsilon`. `noise` is the standard deviation
    added to Box actions, where their bounds are -1 and 1.
    """
    if "://" in str(output):
        raise BadInput(f"A recording needs a folder on a disk, unlike {output}.")
    minari, path = import_extra("minari", "data"), lasting(output)
    in_folder = len(Path(output).parts) > 1 and located(path).parent.is_dir()
    folder = path if in_folder else lasting(minari_folder(str(output)))
    stored = StoredPolicy(RunFolder.of_run(run), which)
    stored.check_limits_kept()
    _check(located(folder), stored.file.spec, steps, epsilon, noise)
    config = stored.config
    source, policy = stored.with_environment(config.eval.envs, seed=seed)
    spec, observations = policy.spec, _without_empty_parts(policy.spec.padded)
    source.config = dataclasses.replace(source.config, terminal_on_life_loss=False)
    description = f"{source.name}, recorded by Stampede with epsilon {list(epsilon)} and noise {noise}."
    # Copies that had a process each in training may not bear sharing one, and would only step in turn.
    count = 1 if has_processes(config, source, on_ray=True) else config.eval.envs
    envs = Envs(source, spec, count, 0, "recording")

    with (
        own_random_state(),
        torch_threads(stored.threads_for(policy)),
        contextlib.closing(envs),
        _staged(located(folder)) as data,
        Display() as display,
    ):
        storage = minari.dataset.minari_storage.MinariStorage.new(
            data,
            observations,
            spec.actions,
            None if spec.sequences else _recoverable(source),
            _format_for(spec),
            jpeg_encoding=False,
        )
        storage.update_metadata(
            {
                "dataset_id": _as_id(folder.name) if folder == path else str(output),
                "minari_version": minari.__version__,
                "algorithm_name": config.algorithm.name,
                "description": redacted(description),
                RECORDED_THROUGH: recorded_form(config.env.wrappers),
            }
        )
        waiting, left = list[Any](), steps
        for episode in record_episodes(envs, policy, epsilon, noise, config.eval.max_steps, seed, steps):
            if not waiting:
                _check_room(data, left * sum(values[0].nbytes for values in (*episode.obs.values(), *episode[1:])))
            stub = len(episode.reward) > left
            waiting.append(minari.data_collector.EpisodeBuffer(**_fields(spec, episode.cut(left))))
            left = max(0, left - len(episode.reward))
            if len(waiting) == _EPISODES_A_WRITE or not left:
                storage.update_episodes(waiting)
                waiting = []
                display.count("recording steps", steps - left, steps)
            if not left:
                storage.update_episode_metadata([{STUB: stub}], [int(storage.total_episodes) - 1])
                break
    return folder


def _format_for(spec: Spec) -> str:
    """HDF5, unless the spaces have a key that HDF5 would take for a path."""
    return "arrow" if any("/" in key or key in ("", ".") for key in _keys(spec.padded, spec.actions)) else "hdf5"


def _keys(*outer: Any) -> Iterator[Any]:
    """The keys of every Dict in these spaces, however deep."""
    for space in outer:
        if isinstance(space, spaces.Dict):
            yield from (*space.keys(), *_keys(*space.values()))
        elif isinstance(space, spaces.Tuple):
            yield from _keys(*space)


def _recoverable(source: Source) -> EnvSpec | None:
    """The registered environment, if Minari could make from it the one that was played, and it holds no secret."""
    if not isinstance(source, EnvSource) or source.name.startswith("ALE/"):  # whose vector class preprocesses frames
        return None
    with contextlib.closing(source.make()) as env:
        spec = env.spec
    if source.adjustments or not (spec and isinstance(spec.entry_point, str)):
        return None
    arguments = [spec.kwargs, *(wrapper.kwargs for wrapper in spec.additional_wrappers)]
    return spec if str(redacted(arguments)) == str(arguments) else None


def _check(folder: Path, spec: Spec, steps: int, epsilon: Sequence[float], noise: float) -> None:
    if spec.team:
        raise BadInput("A Minari dataset holds one agent's steps, so a team of agents cannot be recorded.")
    if numbered := [key for key in _keys(spec.padded, spec.actions) if not isinstance(key, str)]:
        raise BadInput(f"The spaces have the key {numbered[0]!r}, but the keys of a Minari dataset must be text.")
    if folder.suffix.lower() in (".npz", ".hdf5", ".h5"):
        raise BadInput(f"A recording is a Minari folder, not a {folder.suffix} file. Name a folder.")
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise BadInput(f"{folder} already exists. Name another output.")
    if steps < 1 or not all(0 <= share <= 1 for share in epsilon) or not 0 <= noise < np.inf:
        raise BadInput("Recording needs at least one step, epsilons from 0 to 1, and noise of 0 or more.")
    if noise and not spec.action_tree.amounts:
        raise BadInput(f"Noise is for Box actions, not {spec.actions}. Use an epsilon.")
    if (noise or any(epsilon)) and not spec.action_tree.bounded.all():
        raise BadInput(f"Noise and random actions need finite bounds, not {spec.actions}.")


def _check_room(folder: Path, needed: int) -> None:
    """HDF5 would crash the process on a full disk, and leave the unfinished recording there."""
    if (needed := needed + _SPARE_BYTES) > (free := shutil.disk_usage(folder).free):
        raise BadInput(f"The recording still needs {needed / 1e6:,.0f} MB, but its disk has {free / 1e6:,.0f} MB free.")


@contextlib.contextmanager
def _staged(folder: Path) -> Iterator[Path]:
    """Gives a temporary folder for the data, and moves it into `folder` once it is complete."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=".recording-", dir=folder.parent.resolve())
    except OSError as error:
        raise BadInput(f"Cannot write {folder}: {error.strerror}.") from None
    with scratch as name:
        data = Path(name, "data")
        yield data
        folder.mkdir(exist_ok=True)
        data.rename(folder / "data")


def _fields(spec: Spec, episode: Recorded) -> dict[str, Any]:
    obs = {part.key: episode.obs[part.key].astype(part.space.dtype) for part in spec.parts}
    masks = {MASK: episode.obs[MASK].astype(np.int8)} if spec.masked else {}
    return {
        "observations": spec.nest(obs | masks),
        "actions": spec.action_tree.nest(episode.action),
        "rewards": episode.reward,
        "terminations": episode.terminated,
        "truncations": episode.truncated,
        "infos": {} if spec.mask_in_observation else masks,
    }


def _without_empty_parts(space: Any) -> Any:
    """Leaves out arrays without elements. The policy never sees them, and Minari cannot read their spaces back."""
    if isinstance(space, spaces.Dict):
        kept = (key for key, inner in space.items() if 0 not in (inner.shape or ()))
        return spaces.Dict([(key, _without_empty_parts(space[key])) for key in kept])
    if 0 in (space.shape or ()):
        raise BadInput(f"A Minari dataset cannot hold {space}, which has no elements. Leave it out of its Tuple.")
    return spaces.Tuple(map(_without_empty_parts, space)) if isinstance(space, spaces.Tuple) else space


def _as_id(name: str) -> str:
    name = re.sub(r"[^\w-]", "-", name)
    return name if re.search(r"-v\d+$", name) else f"{name}-v0"

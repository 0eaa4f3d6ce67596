"""Writing a trained policy's play as a Minari dataset."""

import contextlib
import dataclasses
import itertools
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from actors.envs.spec import MASK, Spec
from actors.envs.vector import Envs
from actors.errors import BadInput
from actors.recording import Recorded, record_episodes
from learner.datasets.minari import minari_folder
from learner.datasets.reader import import_extra
from service.display import Display
from service.trained import environment_of, open_policy

_EPISODES_A_WRITE = 16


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
    minari, folder = import_extra("minari"), minari_folder(str(output))
    config, policy = open_policy(run, which)
    _check(folder, policy.spec, steps, epsilon, noise)
    config.env = dataclasses.replace(config.env, clip_reward=False)
    envs = Envs(environment_of(config, policy), policy.spec, config.eval.envs, 0, "recording")

    with contextlib.closing(envs), _staged(folder) as data, Display() as display:
        spec = policy.spec
        storage = minari.dataset.minari_storage.MinariStorage.new(
            data, spec.observations, spec.actions, jpeg_encoding=False
        )
        name = str(output) if folder != Path(output).expanduser() else _as_id(folder.name)
        storage.update_metadata(
            {"dataset_id": name, "minari_version": minari.__version__, "algorithm_name": config.algorithm.name}
        )
        episodes = _up_to(steps, record_episodes(envs, policy, epsilon, noise, min(steps, config.eval.max_steps), seed))
        while some := list(itertools.islice(episodes, _EPISODES_A_WRITE)):
            storage.update_episodes([minari.data_collector.EpisodeBuffer(**_fields(spec, each)) for each in some])
            display.count("recording steps", int(storage.total_steps), steps)
    return folder


def _check(folder: Path, spec: Spec, steps: int, epsilon: Sequence[float], noise: float) -> None:
    if folder.suffix.lower() in (".npz", ".hdf5", ".h5"):
        raise BadInput(f"A recording is a Minari folder, not a {folder.suffix} file. Name a folder.")
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise BadInput(f"{folder} already exists. Name another output.")
    if steps < 1 or not all(0 <= share <= 1 for share in epsilon) or not 0 <= noise < np.inf:
        raise BadInput("Recording needs at least one step, epsilons from 0 to 1, and noise of 0 or more.")
    box = isinstance(spec.actions, spaces.Box)
    if noise and not box:
        raise BadInput(f"Noise is for Box actions, not {spec.actions}. Use an epsilon.")
    if (noise or any(epsilon)) and isinstance(spec.actions, spaces.Box) and not spec.actions.is_bounded():
        raise BadInput(f"Noise and random actions need finite bounds, not {spec.actions}.")


@contextlib.contextmanager
def _staged(folder: Path) -> Iterator[Path]:
    """A place for the data that becomes `folder` only once it is complete."""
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


def _up_to(steps: int, episodes: Iterator[Recorded]) -> Iterator[Recorded]:
    while steps:
        episode = next(episodes).cut(steps)
        steps -= len(episode.reward)
        yield episode


def _fields(spec: Spec, episode: Recorded) -> dict[str, Any]:
    seen = {part.key: episode.seen[part.key].astype(part.space.dtype) for part in spec.parts}
    masks = {MASK: episode.seen[MASK].astype(np.int8)} if spec.masked else {}
    return {
        "observations": spec.nest(seen | masks),
        "actions": episode.action,
        "rewards": episode.reward,
        "terminations": episode.terminated,
        "truncations": episode.truncated,
        "infos": {} if spec.mask_in_observation else masks,
    }


def _as_id(name: str) -> str:
    name = re.sub(r"[^\w-]", "-", name)
    return name if re.search(r"-v\d+$", name) else f"{name}-v0"

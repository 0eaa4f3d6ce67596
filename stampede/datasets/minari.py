"""Minari datasets. They are read through Minari's API, because its files have padded rows and JPEG images."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from stampede.arrays import Array, Arrays
from stampede.datasets.checks import Column, joined_actions
from stampede.datasets.config import DatasetConfig
from stampede.datasets.reader import DatasetReader, Steps
from stampede.envs.spaces.actions import ActionTree
from stampede.envs.spec import MASK, OBSERVATION, Spec
from stampede.errors import BadInput
from stampede.importing import import_extra
from stampede.working_folder import located

STUB = "cut_by_step_limit"
"""Metadata of a recording's last episode, if it was truncated to fit. Its return is not counted."""

RECORDED_THROUGH = "stampede_wrappers"  # in the metadata of a recording
_ID = re.compile(r"(?:[\w-]+/)*[\w-]+-v\d+")


def minari_folder(name: str) -> Path:
    """Where the dataset `name` is or would go: under Minari's root if it is an id and not an existing path."""
    path = Path(name).expanduser()
    if _ID.fullmatch(name) and not located(path).exists():
        return import_extra("minari.storage", "data").get_dataset_path(name)
    return path


def minari_data(folder: Path) -> Path | None:
    """The folder with the dataset's metadata, if `folder` is a Minari dataset."""
    return next((path for path in (folder / "data", folder) if (path / "metadata.json").is_file()), None)


class MinariReader(DatasetReader):
    def __init__(self, folder: Path, config: DatasetConfig) -> None:
        minari = import_extra("minari", "data")
        self._origin, self._config = str(folder), config
        if (data := minari_data(folder)) is None:
            raise BadInput(
                f"{folder} is not a Minari dataset: it has no data/metadata.json. Nor is it a decision log. For a "
                "folder of CSV or Parquet files, set dataset.columns."
            )
        with self._readable("its metadata"):
            metadata = json.loads((data / "metadata.json").read_bytes())
            if str(version := metadata["minari_version"]) not in minari.supported_dataset_versions:
                raise BadInput(
                    f"{folder} was written by Minari {version}, which the installed Minari {minari.__version__} cannot "
                    "read. If the dataset is the newer one, pip install --upgrade minari. If not, fetch it again."
                )
            if not {"observation_space", "action_space"} <= metadata.keys():
                raise BadInput(
                    f"{folder} does not state its spaces, and Minari would run the code in its env_spec to find them. "
                    "Save the dataset again with its observation_space and action_space."
                )
            self._dataset, self.wrappers = minari.MinariDataset(data), metadata.get(RECORDED_THROUGH)
            self.total_steps = int(self._dataset.total_steps)
            last = [int(index) for index in self._dataset.episode_indices[-1:]]
            self._stubs = {each["id"] for each in self._dataset.storage.get_episode_metadata(last) if each.get(STUB)}

    def spec(self, frames: int) -> Spec:
        masked = any(MASK in (episode.infos or {}) for episode in itertools.islice(self._episodes(), 1))
        return Spec(self._dataset.observation_space, self._dataset.action_space, masked, frames)

    def steps(self, spec: Spec) -> Iterator[Steps]:
        if self._dataset.action_space != spec.actions:
            raise BadInput(
                f"{self._origin} has the actions {self._dataset.action_space}, but the environment {spec.actions}."
            )
        for episode in self._episodes():
            if len(episode.rewards):
                yield self._steps_of(episode, spec)

    def _steps_of(self, episode: Any, spec: Spec) -> Steps:
        origin, length = f"{self._origin}, episode {episode.id}", len(episode.rewards)

        def column(key: str, values: Any, rows: int = length) -> Column:
            if len(values) != rows:
                raise BadInput(f"{origin}: {key} has {len(values)} rows, but {length} rewards need {rows}.")
            return Column(origin, key, values)

        obs: Arrays = {}
        for part in spec.parts:
            key = part.key.replace(OBSERVATION, "observations", 1)
            try:
                obs[part.key] = column(key, part.pick(episode.observations), length + 1).observations(part)
            except (KeyError, IndexError, TypeError):
                raise BadInput(f"{origin} has no {key}, which the environment observes.") from None
        tree, clip = spec.action_tree, self._config.clip_actions
        logged = [column(part.key.replace("action", "actions", 1), part.pick(episode.actions)) for part in tree.parts]
        parts = zip(logged, tree.parts, strict=True)
        action = joined_actions(tree, [each.actions(ActionTree(part.space), clip) for each, part in parts])
        if spec.masked:
            masks = (episode.observations if spec.mask_in_observation else episode.infos or {}).get(MASK, [])
            try:
                obs[MASK] = _masks(column(MASK, tree.flat_mask(masks), length + 1), spec)
            except ValueError as error:
                raise BadInput(f"{origin}: {error}.") from None
            allowed = np.split(tree.allows(obs[MASK][:-1], action), np.cumsum([part.size for part in tree.parts]), 1)
            for each, fine in zip(logged, allowed, strict=False):
                each.require(fine, f"is forbidden by that row's {MASK}")

        terminated = column("terminations", episode.terminations).flags()
        flagged = terminated | column("truncations", episode.truncations).flags()
        finished = flagged & (episode.id not in self._stubs)
        return Steps(
            {key: values[:-1] for key, values in obs.items()},
            {key: values[1:] for key, values in obs.items()},
            action,
            column("rewards", episode.rewards).numbers(),
            terminated,
            ended=flagged | (np.arange(length) == length - 1),
            finished=finished,
            blind=np.zeros(length, bool),
            abandoned=not finished[-1],
        )

    def _episodes(self) -> Iterator[Any]:
        with self._readable("its list of episodes"):
            episodes = self._dataset.iterate_episodes()
        for index in range(self._dataset.total_episodes):
            with self._readable(f"episode {index}"):
                episode = next(episodes)
            yield episode

    @contextlib.contextmanager
    def _readable(self, what: str) -> Iterator[None]:
        try:
            yield
        except ImportError as error:
            raise BadInput(f"{self._origin} needs the data extra, pip install 'stampede-rl[data]': {error}") from None
        except (OSError, ValueError, KeyError, RuntimeError, AssertionError, StopIteration) as error:
            raise BadInput(f"Minari cannot read {self._origin}, at {what}. It may be cut off: {error!r}") from None


def _masks(column: Column, spec: Spec) -> Array:
    masks = column.numbers((sum(spec.choices),)) != 0
    for flags in (masks[:, begin:end] for begin, end in spec.action_tree.spans):
        flags[-1] |= not flags[-1].any()  # an ended episode need not offer a move
        if not flags.any(1).all():
            raise BadInput(f"{column.origin}: {MASK}, row {flags.any(1).argmin()}: it allows no action.")
    return masks

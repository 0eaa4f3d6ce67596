"""Chunks: the runs of consecutive steps that actors send and learners receive.

A row is one call of one environment, for one agent:

    observation...   what the policy saw; of stacked frames only the newest
    action_mask      if the environment has one
    agent, state...  in a team: whose row it is, and what a centralised critic sees
    step             steps taken in the episode before this row
    memory           the recurrent state before this row, if the policy has one
    action, ...      what the policy stored
    reward, truncated
    cost, greedy     if there are limits: the step's costs, and whether its environment plays without exploring
    hindsight/...    if goals are relabelled: see `stampede.envs.steps.goals`
    terminated       nothing after this step counts toward its value; after a lost life the episode still goes on
    final            the action was ignored: the row only holds an episode's last observation, or its agent is away

An off-policy chunk is flat: its rows are [n, ...], and `lanes` says to which of the actor's lanes each row belongs. The
rows of a lane are in the order of time, and lanes may have any number of them.

An on-policy chunk is `whole`: its rows are [time, lane, ...], and it needs no other chunk. Observations, masks, `step`
and `memory` have one more row at the end to bootstrap from, and stacked observations begin with their `frames - 1`
older ones. From an actor, its rows also have the `version` of the weights that chose each action.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from stampede.arrays import Array, Arrays, Batch
from stampede.envs.spaces.dummy import random_observations
from stampede.envs.steps.costs import COST
from stampede.envs.steps.goals import blank_hindsight
from stampede.envs.steps.observed import newest_frames
from stampede.multipliers import GREEDY
from stampede.networks.modes import evaluating
from stampede.policies.base import Policy
from stampede.tensors import to_device, to_host

PADDING = -1
"""The `step` of a row of a flat chunk that is not to be stored. A collector on a GPU cannot know how many episodes have
ended without waiting for the GPU, so it gives a row for each final observation that there could be."""

Layout = dict[str, tuple[tuple[int, ...], np.dtype]]
"""The shape and type of each entry of a row."""


@dataclass(frozen=True)
class Chunk:
    actor: int
    version: int  # of the oldest weights that it was played with
    steps: int  # rows that are not final
    rows: Batch  # numpy, or tensors on the learner's device if they were played in the learner's process
    lanes: Array = dataclasses.field(default_factory=lambda: np.zeros(0, np.int64))  # [n], of a flat chunk
    episodes: Array | None = None  # if there are limits: those that have ended, as `Multipliers.add` takes them


@dataclass(frozen=True)
class Sizes:
    """The dimensions of a run's chunks and batches."""

    layout: Layout
    frames: int
    actors: int
    width: int  # lanes of each actor: one for each agent of each environment
    chunk: int
    batch_size: int
    same_step: bool = False  # whether final observations come beside the rows, since no step is spent on them

    @property
    def lanes(self) -> int:
        return self.actors * self.width

    @property
    def rows(self) -> int:
        """The rows in one chunk from every actor."""
        return self.lanes * self.chunk

    @property
    def minibatches(self) -> int:
        """The batches that one chunk from every actor fills."""
        return max(1, self.rows // self.batch_size)


def merged(chunks: Sequence[Chunk]) -> Chunk:
    """The flat chunks that one actor has played, as one chunk."""
    first = chunks[0]
    if len(chunks) == 1:
        return first
    rows = {key: np.concatenate([chunk.rows[key] for chunk in chunks]) for key in first.rows}
    lanes = np.concatenate([chunk.lanes for chunk in chunks])
    episodes = None if first.episodes is None else np.concatenate([chunk.episodes for chunk in chunks])
    return Chunk(first.actor, first.version, sum(chunk.steps for chunk in chunks), rows, lanes, episodes)


def dummy_rows(policy: Policy, length: int, envs: int, rng: np.random.Generator) -> Arrays:
    """Rows with random observations and rewards and the policy's own actions.

    Environment 0 plays one long episode, and the others short ones that end in both ways.
    """
    device = policy.clock.progress.device
    obs = random_observations(policy.spec, length * envs, rng)
    time, env = np.divmod(np.arange(length * envs, dtype=np.int32), envs)
    steps = np.where(env == 0, length + 1, 2 + env % 3)
    obs["step"] = (time % (steps + 1)).astype(np.int32)
    memory = policy.blank_memory(length * envs)
    with torch.no_grad(), evaluating(policy):
        stored = policy.sample(to_device(obs, device), memory, torch.zeros(length * envs, device=device)).stored

    rows = newest_frames(policy.spec, obs) | to_host(stored | ({} if memory is None else {"memory": memory}))
    rows["reward"] = rng.standard_normal(length * envs, np.float32)
    if costs := len(policy.spec.costs):
        rows |= {COST: rng.random((length * envs, costs), np.float32), GREEDY: env % 4 == 1}
    rows |= blank_hindsight(policy.spec, length * envs)
    ends = obs["step"] == steps - 1
    rows |= {"terminated": ends & (env % 2 == 0), "truncated": ends & (env % 2 == 1), "final": obs["step"] == steps}
    return {key: array.reshape(length, envs, *array.shape[1:]) for key, array in rows.items()}


def dummy_chunk(policy: Policy, length: int, envs: int, rng: np.random.Generator) -> Chunk:
    """`dummy_rows` as a flat chunk."""
    rows = {key: np.concatenate(array) for key, array in dummy_rows(policy, length, envs, rng).items()}
    return Chunk(0, 0, length * envs, rows, np.tile(np.arange(envs), length))


def layout_of(policy: Policy) -> Layout:
    with torch.random.fork_rng(devices=[]):
        rows = dummy_rows(policy, 1, 2, np.random.default_rng(0))
    return {key: (array.shape[2:], array.dtype) for key, array in rows.items()}


def row_bytes(layout: Layout) -> int:
    return sum(int(np.prod(shape)) * dtype.itemsize for shape, dtype in layout.values())

"""From the rows that a collector has written to the layouts of `stampede.replay.chunks`."""

import itertools

import numpy as np
import torch

from stampede.arrays import Array, Arrays, Batch, library_of, to_numpy
from stampede.envs.batch import FINAL
from stampede.envs.spec import MASK, Spec
from stampede.envs.vector import SUMS
from stampede.multipliers import GREEDY
from stampede.replay.chunks import PADDING
from stampede.tensors import Tensors

_BETWEEN_STRETCHES = {"final": True, "terminated": False, "truncated": False, "step": 0, "reward": 0, MASK: True}


def whole_rows(spec: Spec, rows: Batch, first: Batch, following: Batch) -> Batch:
    """For on-policy learning, from `rows` [time * lane, ...] in which all lanes have moved together.

    `first` is what was observed before the rows, with its stacks of frames. `following` is the row after them.
    """
    xp, width = library_of(rows["step"]), len(following["step"])
    whole = {key: values.reshape(-1, width, *values.shape[1:]) for key, values in rows.items()}
    stacked = [part.key for part in spec.all_parts if spec.frames > 1]
    for key, values in following.items():
        older = [first[key][:, :-1].swapaxes(0, 1)] if key in stacked else []
        whole[key] = xp.concatenate([*older, whole[key], values[None]])
    return whole


def with_final_rows(rows: Tensors, following: Tensors) -> Tensors:
    """For a replay buffer, from a batch that resets in the same step. Each of the `rows` [n, ...] is followed by one
    for its final observation, which is `PADDING` unless the episode has ended there.
    """
    ended = torch.cat([rows["step"][len(following["step"]) :], following["step"]]) == 0
    never = torch.zeros_like(ended)
    played = {key: values for key, values in rows.items() if not key.startswith(FINAL)}
    final = played | {key.removeprefix(FINAL): values for key, values in rows.items() if key not in played}
    final |= {"step": torch.where(ended, rows["step"] + 1, PADDING), "reward": torch.zeros_like(rows["reward"])}
    final |= {"final": ~never, "terminated": never, "truncated": never}
    return {key: torch.stack([played[key], final[key]], 1).flatten(0, 1) for key in played}


def take_episodes(rows: Batch, agents: int) -> Array:
    """Takes the episodes' sums out of `rows` [n, ...]. Returns the ended episodes, as `Multipliers.add` takes them."""
    over, sums = rows.pop("over"), rows.pop(SUMS)
    of_teams = to_numpy(sums[over]).reshape(-1, agents, sums.shape[1]).sum(1)
    return np.column_stack([to_numpy(rows[GREEDY][over])[::agents], of_teams])


class Packing:
    """For on-policy learning from environments that step at their own pace (Wijmans et al. 2022).

    Each has played its own number of rows. These stretches are laid end to end, and that stream is cut into the `envs`
    columns of a whole chunk, of `length` rows each. Between two stretches lie rows that are `final`, and so are not
    learnt from: the observation that the first bootstraps from, padding up to a multiple of `sequence`, and the older
    frames of the second. The agents of a team stay side by side, unless they take turns: each is then packed as an
    environment of its own.
    """

    def __init__(self, spec: Spec, length: int, envs: int, sequence: int) -> None:
        self._spec, self._length, self._sequence = spec, length, sequence
        self._envs, self._agents = (envs * spec.agents, 1) if spec.turns else (envs, spec.agents)

    def is_full(self, counts: Array) -> bool:
        """Whether one more step might not fit, after so many rows in each lane."""
        return bool(self._sizes(counts[:: self._agents] + 1).sum() > self._length * self._envs)

    def pack(self, rows: Arrays, lanes: Array, first: Arrays, following: Arrays) -> Arrays:
        """Takes `rows` [n, ...] and their `lanes`. The other arguments are those of `whole_rows`."""
        spec, older = self._spec, self._spec.frames - 1
        rows, first, following = map(self._by_env, (rows, first, following))
        envs = lanes[:: self._agents] // self._agents
        counts = np.bincount(envs, minlength=self._envs)
        played, sizes = counts > 0, self._sizes(counts)
        starts = older + sizes.cumsum() - sizes  # of the stretches in the stream

        stream = {key: values[:1].repeat(older + self._length * self._envs + 1, 0) for key, values in rows.items()}
        for key in _BETWEEN_STRETCHES.keys() & stream.keys():
            stream[key][:] = _BETWEEN_STRETCHES[key]
        # Sorted by environment, the rows lie in the stream's order, and each stretch only has to move to its start.
        places = np.empty(len(envs), int)
        places[envs.argsort(kind="stable")] = np.arange(len(envs)) + (starts - counts.cumsum() + counts).repeat(counts)
        for key, values in rows.items():
            stream[key][places] = values
        for key in following.keys() - {MASK}:
            stream[key][(starts + counts)[played]] = following[key][played]
        stacked = [part.key for part in spec.all_parts if older]
        for key, frame in itertools.product(stacked, range(older)):
            stream[key][starts[played] - older + frame] = first[key][played, :, frame]

        whole = {}
        for key, values in stream.items():
            time = np.arange(0 if key in stacked else older, older + self._length + (key in following))
            columns = values[time[:, None] + self._length * np.arange(self._envs)]
            whole[key] = columns.reshape(len(time), -1, *values.shape[2:])
        return whole

    def _sizes(self, counts: Array) -> Array:
        """The rows that each environment's stretch takes, with those that follow it."""
        sequences = np.ceil((counts + self._spec.frames) / self._sequence).astype(int)
        return np.where(counts > 0, sequences * self._sequence, 0)

    def _by_env(self, arrays: Arrays) -> Arrays:
        """From [lane, ...] to [environment, agent, ...]."""
        return {key: values.reshape(-1, self._agents, *values.shape[1:]) for key, values in arrays.items()}


def with_cuts(whole: Arrays) -> Arrays:
    """A step that a final row follows counts as `truncated`, if it has ended no episode. That is so at the end of a
    stretch of `Packing`, and where an environment has failed. The environment's own flags become `timed_out`.
    """
    final, truncated = whole["final"], whole["truncated"].copy()
    truncated[:-1] |= final[1:] & ~final[:-1] & ~whole["terminated"][:-1]
    return whole | {"truncated": truncated, "timed_out": whole["truncated"]}

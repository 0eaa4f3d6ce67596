"""From the rows that a collector has written to the layouts of `stampede.replay.chunks`."""

import torch

from stampede.arrays import Batch, library_of
from stampede.envs.batch import FINAL
from stampede.envs.spec import Spec
from stampede.replay.chunks import PADDING
from stampede.tensors import Tensors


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

"""What a scaler of rewards reads of each step."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from stampede.envs.spec import AGENT
from stampede.tensors import Tensors


class Steps(NamedTuple):
    """All fields have one shape. Each step's episode is known to last for at least `length` steps."""

    reward: Tensor
    counted: Tensor  # whether it is a step, and not padding
    ids: Tensor  # these tell a step that is drawn again from a new one, and are consecutive for a team's agents
    length: Tensor
    terminated: Tensor
    timed_out: Tensor
    agent: Tensor | None = None  # None if the agents take turns along the last axis, as lanes do

    @classmethod
    def of_slices(cls, batch: Tensors) -> "Steps":
        """Padding has the length 0. Only statistics need `row`, and without `timed_out` all ends are terminations."""
        mask, terminated = batch["mask"], batch["terminated"]
        length, timed_out = (batch["step"][:, :1] + mask.cumsum(1)) * mask, batch.get("timed_out", terminated) & mask
        agent = batch[AGENT][:, :1].expand_as(mask) if AGENT in batch else None
        return cls(batch["reward"], mask, batch.get("row", length), length, terminated, timed_out, agent)

    @classmethod
    def of_rollout(cls, rows: Tensors, timed_out: Tensor, ids: Tensor) -> "Steps":
        return cls(rows["reward"], ~rows["final"], ids, rows["step"][:-1] + 1, rows["terminated"], timed_out)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Steps":
        """The steps in another shape, without their `agent`."""
        return Steps(*map(function, self[:-1]))

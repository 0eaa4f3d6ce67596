"""Prioritized slices of episodes."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from stampede.arrays import Array, Batch
from stampede.capture.graph import Captured, Speedups
from stampede.envs.spec import is_policy_input
from stampede.envs.steps.costs import COST
from stampede.envs.steps.goals import HINDSIGHT
from stampede.replay.chunks import PADDING
from stampede.replay.priorities import SumTree, last_equal
from stampede.replay.table import Table
from stampede.tensors import Tensors

_SMALLEST_ERROR = 1e-6  # keeps a perfectly predicted slice in the draw


@dataclass(frozen=True)
class Slices:
    """Which stretches of an episode are drawn.

    A slice has `length` positions. Up to `left` of them may lie before the episode's first step and up to
    `right` after its last; those are padding. Position `left`, the anchor, is always a real step, and its
    row names the slice and holds its priority. An episode too short for any slice is left out if `strict`,
    and otherwise gives one slice, anchored at its first step.
    """

    length: int = 1
    left: int = 0
    right: int = 0
    strict: bool = True
    ends_only: bool = False  # gather only the first and the last observation
    lookahead: int = 0  # also gather this many rewards from the anchor on

    def __post_init__(self) -> None:
        if min(self.left, self.right) < 0 or self.left + self.right >= self.length:
            raise ValueError(f"The spans must leave a slice at least one real step: {self}")

    @classmethod
    def n_step(cls, n: int, ends_only: bool = True, lookahead: int = 0) -> "Slices":
        """n rewards and the observations around them. The right span lets an episode's last step anchor one too."""
        return cls(n, right=n - 1, ends_only=ends_only, lookahead=lookahead)

    def reach(self, frames: int) -> tuple[int, int]:
        """How many rows before and after its anchor a slice reads."""
        return self.left + frames - 1, self.length - self.left


class SliceSampler(nn.Module):
    """Keeps one priority for each slice that `table` holds whole, and 0 for every other row.

    Row `id + k * lanes` belongs to the episode of row `id` exactly if its `step` is k higher: any new
    episode, and so any restarted actor, counts from 0 again. A row is a step to learn from if the next
    row belongs to its episode, which rules out final observations.
    """

    def __init__(self, table: Table, slices: Slices, alpha: float) -> None:
        super().__init__()
        self.table, self.slices, self.alpha = table, slices, alpha
        self.behind, self.ahead = slices.reach(table.frames)
        self.tree = SumTree(table.capacity + 1)  # dropped updates go to the spare slot at the end
        self.highest = nn.Buffer(torch.ones(1, dtype=torch.float64))  # with alpha applied, as in the tree
        self.to(table.device)

    def insert(self, lanes: Array, *parts: Batch) -> None:
        """Appends rows as `Table.append` does. Slices that they complete enter with the highest priority yet."""
        self._insert(*self._upload_lanes(lanes), *parts)

    def captured_insert(self, lanes: Array, example: Tensors, speedups: Speedups) -> Callable[[Tensors], Tensors]:
        """`insert` as a graph, for rows like `example` that always go to these `lanes`. No snapshot may be open.

        It is recorded on padding, which leaves the table as it is.
        """
        uploaded = self._upload_lanes(lanes)

        def insert(rows: Tensors) -> Tensors:
            self._insert(*uploaded, rows)
            return {}

        padding = example | {"step": torch.full_like(example["step"], PADDING)}
        return Captured("insert", insert, padding, nn.Module(), speedups.compiled_if(False))

    def _upload_lanes(self, lanes: Array) -> tuple[Tensor, Tensor]:
        """Each row's lane, and each lane that gets a row."""
        return self.table.upload([lanes]).long(), self.table.upload([np.flatnonzero(np.bincount(lanes))])

    def _insert(self, lanes: Tensor, written: Tensor, *parts: Batch) -> None:
        table, first_new = self.table, self.table.head.clone()
        new = table.append(lanes, *parts)
        # A lane's last rows may have been waiting for the new ones, and its oldest may have lost their history to them.
        waiting = first_new[written] + table.lanes * self._range(-self.ahead, 0)[:, None]
        oldest = table.head[written] + table.lanes * self._range(0, self.behind)[:, None]
        slots = torch.cat([new, waiting.flatten(), oldest.flatten()]) % table.capacity
        anchors, current = table.resident(slots), self.tree.leaves[slots]
        distance = anchors - first_new[anchors % table.lanes]
        enters = (distance >= 0) | ((current == 0) & (distance >= -self.ahead * table.lanes))
        self.tree.set(slots, torch.where(enters, self.highest, current) * self.drawable(anchors))

    def clear(self) -> None:
        self.table.head.copy_(self._range(0, self.table.lanes))
        self.tree.nodes.zero_()
        self.highest.fill_(1)

    def draw(self, count: int) -> Tensors:
        """`count` slices, with replacement.

        `id`, `priority`: [B]. `memory`: [B, ...], the stored state at the first real step.
        Observations, `action_mask`, `step`: [B, length + 1, ...], or [B, 2, ...] if `ends_only`.
        `mask` (real steps), `is_init` (the first of them), `row` (their ids) and all else: [B, length, ...].
        `truncated` is set on the last real step, unless that step is `terminated`. `timed_out` is the row's own flag.
        `later_reward`: [B, lookahead], NaN where the episode has ended or has not been played yet. So too `later_cost`.
        `later_truncated`: [B], whether the last of those steps is truncated and not terminated.
        Padding repeats the nearest row, so the last observation is always the one to bootstrap from.
        """
        slots = self.tree.draw(count)
        anchors = self.table.resident(slots)
        step = self.table.read("step", anchors)
        return self._gather(slots, anchors, step, self._steps_from(anchors, step))

    def _gather(self, slots: Tensor, anchors: Tensor, step: Tensor, steps: Tensor) -> Tensors:
        """The slices that have so many real `steps` from their anchors on."""
        table, slices = self.table, self.slices
        before, after = -step.clamp(max=slices.left)[:, None], steps[:, None]
        offsets = self._range(-slices.left, self.ahead + 1)
        ids = anchors[:, None] + table.lanes * offsets.clamp(before, after)
        observed, stepped = ids[:, :: slices.length] if slices.ends_only else ids, ids[:, :-1]

        batch = {"id": anchors, "priority": self.tree.leaves[slots].float()}
        for key in table.columns:
            if key == "memory":
                batch[key] = table.read(key, ids[:, 0])
            elif key not in ("final", *HINDSIGHT):
                batch[key] = table.gather(key, observed if is_policy_input(key) else stepped)
        offsets, batch["row"] = offsets[:-1], stepped
        batch["mask"] = (offsets >= before) & (offsets < after)
        batch["is_init"] = offsets == before
        batch["terminated"] = batch["terminated"] & batch["mask"]
        batch["timed_out"] = batch["truncated"]
        batch["truncated"] = (offsets == after - 1) & (batch["truncated"] | ~batch["terminated"])
        return batch | (self._later_rewards(anchors, step) if slices.lookahead else {})

    def update(self, ids: Tensor, errors: Tensor) -> None:
        """Gives the slices `ids` the priority |error| ** alpha. With alpha 0, all priorities stay 1.

        A slice that was drawn twice has two errors if the loss draws noise. The last one counts.
        """
        if self.alpha:
            if ids.is_cuda:  # a GPU writes equal ids in no fixed order
                errors = errors[last_equal(ids)]
            self.assign(ids, (errors.double().abs() + _SMALLEST_ERROR) ** self.alpha)

    def assign(self, ids: Tensor, priority: Tensor) -> None:
        """Sets priorities, but drops those that are not finite or whose slice has left the table since."""
        slots = ids % self.table.capacity
        valid = self.table.holds(ids) & (self.tree.leaves[slots] > 0) & priority.isfinite()
        priority = torch.where(valid, priority, 0)
        self.tree.set(torch.where(valid, slots, self.table.capacity), priority)
        self.highest.copy_(torch.maximum(self.highest, priority.max()))

    def has_slices(self) -> bool:
        return bool(self.tree.levels[0].any())

    def mass(self) -> float:
        """The sum of all priorities."""
        return float(self.tree.levels[0].sum())

    def metrics(self) -> dict[str, float]:
        rows = self.table.size()
        mean = self.mass() / max(1, rows)
        return {"rows": rows, "mean_priority": mean, "highest_priority": float(self.highest)}

    def drawable(self, anchors: Tensor) -> Tensor:
        """Whether the table holds the whole slice of each anchor."""
        table, slices = self.table, self.slices
        step = table.read("step", anchors)
        steps = self._steps_from(anchors, step)
        last = anchors + table.lanes * (steps - 1)
        # A slice waits until it is full or its episode is over. Otherwise it would depend on chunk length.
        abandoned = table.holds(last + 2 * table.lanes)
        settled = (steps == self.ahead) | table.read("terminated", last) | table.read("truncated", last) | abandoned
        long_enough = steps >= self.ahead - slices.right
        if not slices.strict:
            long_enough |= (step == 0) & (steps > 0)
        has_history = table.holds(anchors - table.lanes * step.clamp(max=self.behind).long())
        return has_history & settled & long_enough

    def _steps_from(self, anchors: Tensor, step: Tensor) -> Tensor:
        """How many steps of its episode the table holds from each anchor on, up to `ahead`."""
        return self._in_episode(anchors, step, self._range(1, self.ahead + 1)).sum(-1)

    def _later_rewards(self, anchors: Tensor, step: Tensor) -> Tensors:
        table, distance = self.table, self._range(0, self.slices.lookahead)
        ids, played = anchors[:, None] + table.lanes * distance, self._in_episode(anchors, step, distance + 1)
        costs = {f"later_{COST}": table.read(COST, ids)} if COST in table.columns else {}
        last = anchors + table.lanes * (played.sum(1) - 1)
        cut = {"later_truncated": table.read("truncated", last) & ~table.read("terminated", last)}
        return costs | cut | {"later_reward": torch.where(played, table.read("reward", ids), torch.nan)}

    def _in_episode(self, anchors: Tensor, step: Tensor, distance: Tensor) -> Tensor:
        """Whether the row at each `distance` after each anchor is written and belongs to its episode."""
        later = anchors[..., None] + self.table.lanes * distance
        written = later < self.table.head[anchors % self.table.lanes][..., None]
        return written & (self.table.read("step", later) == step[..., None] + distance)

    def _range(self, start: int, stop: int) -> Tensor:
        return torch.arange(start, stop, device=self.table.device)

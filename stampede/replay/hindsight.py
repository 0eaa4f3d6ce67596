"""Drawing slices under goals that their episodes achieved later, with the rewards from `stampede.envs.steps.goals`."""

import torch
from torch import Tensor

from stampede.arrays import select
from stampede.envs.spec import OBSERVATION
from stampede.envs.steps.goals import ACHIEVED, DESIRED, END, ENDS, REACHES, REWARDS, SIGN
from stampede.replay.sampler import Slices, SliceSampler
from stampede.replay.table import Table
from stampede.tensors import Tensors

_ACHIEVED, _DESIRED = f"{OBSERVATION}.{ACHIEVED}", f"{OBSERVATION}.{DESIRED}"


class HindsightSampler(SliceSampler):
    """Gives the `share` of its slices the goal that was achieved by a random one of the steps from the anchor on.

    Such a slice ends at that step, if not before. It keeps its anchor's id and priority.
    """

    def __init__(self, table: Table, slices: Slices, alpha: float, share: float) -> None:
        assert slices.left == 0
        super().__init__(table, slices, alpha)
        self.share, self._longest = share, table.columns[REWARDS].shape[1]

    def draw(self, count: int) -> Tensors:
        table, slots = self.table, self.tree.draw(count)
        anchors = table.resident(slots)
        step = table.read("step", anchors)
        later_steps = self._in_episode(anchors, step, self._range(1, self._longest + 1)).sum(-1)
        chance, place = torch.rand(2, count, device=table.device)
        relabelled, distance = chance < self.share, (place * later_steps).long()
        steps = self._steps_from(anchors, step)
        batch = self._gather(slots, anchors, step, torch.where(relabelled, steps.minimum(distance + 1), steps))

        achieving = anchors + table.lanes * distance
        goal, real = table.read(_ACHIEVED, achieving + table.lanes), batch[_DESIRED]
        goal = goal.view(count, *[1] * (real.ndim - goal.ndim), *goal.shape[1:]).expand_as(real).to(real.dtype)
        rewards, ends = table.read(REWARDS, achieving), table.read(END, achieving)
        ends = ends >= torch.where(table.columns[SIGN].sum() > 0, REACHES, ENDS)

        def by_step(looking_back: Tensor, length: int) -> Tensor:
            return looking_back.gather(1, (distance[:, None] - self._range(0, length)).clamp(min=0))

        last = self._range(1, self.slices.length + 1) == batch["mask"].sum(1, keepdim=True)
        new = {_DESIRED: goal, "reward": by_step(rewards, self.slices.length)}
        new["terminated"] = by_step(ends, self.slices.length) & batch["mask"]
        new["truncated"] = last & ~new["terminated"]
        if lookahead := self.slices.lookahead:  # a goal that ends nothing is taken to be held from then on
            ended = by_step(ends, lookahead)
            new["later_reward"] = torch.where(ended.cumsum(1) == ended, by_step(rewards, lookahead), torch.nan)
            new["later_truncated"] = torch.zeros_like(relabelled)
        return batch | {key: select(relabelled, values, batch[key]) for key, values in new.items()}

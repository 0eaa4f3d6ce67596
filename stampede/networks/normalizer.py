"""Standardising observations, so that what is learnt does not depend on their units or offsets."""

from typing import cast

import torch
from torch import Tensor, nn

from stampede.envs.spec import MASK, Spec
from stampede.envs.steps.goals import goal_parts
from stampede.networks.config import ModelConfig
from stampede.networks.inputs import Input, input_for
from stampede.networks.moments import Moments
from stampede.tensors import Tensors

_LINEAR = 5.0  # standard deviations, beyond which a standardised value grows only by its logarithm
_LARGEST = 1e6  # standard deviations, at which it stops growing
_BYTE_VALUES = 256
_CELLS = 16  # how many of a grid's cells count toward its channels' statistics
_PRIME = 1_000_003  # the stride between those cells, which reaches all of them evenly
_PASSES = 16  # batches into which a dataset's first piece is split


class ObservationNormalizer(nn.Module):
    """Standardises the parts for which `input_for` asks that, and passes all other entries on as they are."""

    sample_type = torch.float64  # in which samples enter the statistics

    def __init__(self, spec: Spec, enabled: bool, model: ModelConfig | None = None) -> None:
        super().__init__()
        model = model or ModelConfig()
        self.parts = [
            (part, how) for part in spec.all_parts if enabled and (how := input_for(part, model)).standardised
        ]
        self.spec, self._sets = spec, {key: rows for rows in spec.sets for key in rows.arrays}
        self.keys = [part.key for part, _ in self.parts]
        shapes = (
            part.shape[1:]  # all rows of a set share their statistics
            if part.in_set
            else tuple(n if axis in how.channel_axes or not how.by_channel else 1 for axis, n in enumerate(part.shape))
            for part, how in self.parts
        )
        self.moments = nn.ModuleList(map(Moments, shapes))
        goals = goal_parts(spec) if spec.hindsight or model.relative_goals else []
        # A network compares the two goals, so the statistics of each are those of both.
        alike = len({input_for(part, model) for part in goals}) == 1 and not goals[0].categorical
        self._goals = [part.key for part in goals if alike]
        self._subtracts = alike and bool(model.relative_goals)
        self.was_used = False  # tells the learner whether a user's update standardises its batches itself

    def forward(self, obs: Tensors) -> Tensors:
        self.was_used = True
        alike: dict[object, dict[str, Moments]] = {}
        for (part, how), moments in zip(self.parts, self.by_key.values(), strict=True):
            if (x := obs.get(part.key)) is not None:
                joins = not (part.in_set or how.by_channel or x.is_cuda)  # on a GPU, the compiler fuses the parts
                alike.setdefault((x.dtype, x.ndim - len(part.shape)) if joins else part.key, {})[part.key] = moments
        obs = obs | {key: z for parts in alike.values() for key, z in self._together(obs, parts).items()}
        if self._subtracts:
            achieved, desired = self._goals
            obs[desired] = obs[desired].float() - obs[achieved].float()
        return obs

    @property
    def by_key(self) -> dict[str, Moments]:
        return {key: cast(Moments, self.moments[index]) for index, key in enumerate(self.keys)}

    def add(self, frames: Tensors, counted: Tensor) -> None:
        """Adds single frames, [..., *shape], where `counted` [...] is set."""
        for (part, how), moments in zip(self.parts, self.by_key.values(), strict=True):
            samples, weight = frames[part.key].flatten(0, counted.ndim - 1), counted.flatten()
            if part.key in self._goals:
                samples = torch.cat([frames[key].flatten(0, counted.ndim - 1) for key in self._goals])
                weight = weight.repeat(2)
            if part.in_set:
                present = self.spec.present(self._sets[part.key], frames)
                samples, weight = samples.flatten(0, 1), (counted[..., None] & present).flatten()
            elif how.by_channel:
                samples, weight = _some_cells(samples, how, moments), weight[:, None].expand(-1, _CELLS).flatten()
            moments.add_winsorized(samples.to(self.sample_type), weight)

    def add_slices(self, batch: Tensors) -> None:
        """Adds the newest frame of the first observation of each slice in a batch from replay."""
        frames = {MASK: batch[MASK][:, 0]} if MASK in batch else {}
        for part in (part for part in self.spec.all_parts if part.key in self.keys or part.in_set):
            first = batch[part.key][:, 0]
            frames[part.key] = first[:, -1] if first.ndim > 1 + len(part.shape) else first
        self.add(frames, batch["mask"].any(1))

    def calibrate(self, rows: Tensors) -> None:
        """Adds a piece of a dataset. The first is added in several batches, so that the bound on outliers widens."""
        passes = 1 if any(moments.count for moments in self.by_key.values()) else min(_PASSES, len(rows["final"]))
        for start in range(passes):
            self.add({key: column[start::passes] for key, column in rows.items()}, ~rows["final"][start::passes])

    def standardise(self, x: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        """A feature that has never varied gives 0, since the network has not learnt what another value of it means.

        Large values are compressed, which keeps them in their order without swamping the network.
        """
        dtype = torch.float32 if x.element_size() == 1 else torch.float64  # float32 is quicker, and enough for bytes
        factor = torch.where(variance > 0, variance.rsqrt(), 0)
        z = ((x - mean.to(dtype)) * factor.to(dtype)).float()
        linear = z.clamp(-_LINEAR, _LINEAR)
        return linear + z.sign() * (z - linear).abs().clamp(max=_LARGEST).log1p()

    def _together(self, obs: Tensors, parts: dict[str, Moments]) -> Tensors:
        """Several parts are joined first, since on a CPU each operation costs more than its few numbers do."""
        if len(parts) == 1:
            ((key, each),) = parts.items()
            standardise = self._looked_up if _gains_from_table(obs[key], each) else self.standardise
            return {key: standardise(obs[key], each.mean, each.variance)}
        sizes = [each.mean.numel() for each in parts.values()]
        flat = [obs[key][..., None].flatten(obs[key].ndim - each.mean.ndim) for key, each in parts.items()]
        mean = torch.cat([each.mean.flatten() for each in parts.values()])
        variance = torch.cat([each.variance.flatten() for each in parts.values()])
        pieces = self.standardise(torch.cat(flat, -1), mean, variance).split(sizes, -1)
        return {key: piece.reshape(obs[key].shape) for key, piece in zip(parts, pieces, strict=True)}

    def _looked_up(self, x: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        values = torch.arange(_BYTE_VALUES, dtype=torch.uint8)
        table = self.standardise(values, mean.view(-1, 1), variance.view(-1, 1))
        starts = _BYTE_VALUES * torch.arange(mean.numel(), dtype=torch.int32).view(mean.shape or 1)
        return table.flatten().index_select(0, (x + starts).flatten()).view(x.shape)


def _gains_from_table(x: Tensor, moments: Moments) -> bool:
    """Whether it has so many bytes, as pictures do, that a CPU is quicker to standardise each value of a byte once."""
    eager_on_cpu = not (x.is_cuda or torch.compiler.is_compiling())
    return eager_on_cpu and x.dtype == torch.uint8 and x.numel() > 16 * _BYTE_VALUES * moments.mean.numel()


def _some_cells(grids: Tensor, how: Input, moments: Moments) -> Tensor:
    """A few cells of each grid as samples of its channels: [N, *shape] -> [N * _CELLS, *moments' shape]."""
    axes = [1 + axis for axis in how.channel_axes]
    cells = grids.movedim(axes, list(range(-len(axes), 0))).flatten(1, len(how.sides))  # [N, cell, *channels]
    place = torch.arange(len(cells) * _CELLS, device=cells.device)
    return cells[place // _CELLS, place * _PRIME % cells.shape[1]].reshape(-1, *moments.mean.shape)

"""Layers that treat every row of a set alike, so that neither the rows' order nor their number matters to a weight."""

import numpy as np
import torch
from torch import Tensor, nn

from stampede.envs.spaces.sets import RowSet, row_of
from stampede.envs.spec import AGENT, Spec
from stampede.networks.config import ACTIVATIONS, ModelConfig
from stampede.networks.distributions import IMPOSSIBLE
from stampede.networks.encoders import Encoder, Flat, OneHot
from stampede.networks.inputs import input_for
from stampede.networks.per_agent import Head, own
from stampede.tensors import Tensors

_WIDTH = 64
_SHARPNESS, _LEAST_GAP = 16, 0.01


class Rows(nn.Module):
    """A set's arrays as [..., row, width], with categories one-hot and zeros for absent rows, and its flags."""

    def __init__(self, spec: Spec, rows: RowSet, model: ModelConfig) -> None:
        super().__init__()
        self.spec, self.set = spec, rows
        parts = [part for part in spec.parts if part.key in rows.arrays]
        self.sizes = {part.key: part.size // rows.rows for part in parts}  # of a row
        self.inputs = nn.ModuleList(
            OneHot(row_of(part)) if part.categorical else Flat(input_for(part, model)) for part in parts
        )
        self.width = sum(row_of(part).width for part in parts)

    def forward(self, obs: Tensors) -> tuple[Tensor, Tensor]:
        present = self.spec.present(self.set, obs)
        columns = [
            encode(obs[key].reshape(-1, size))
            for (key, size), encode in zip(self.sizes.items(), self.inputs, strict=True)
        ]
        return torch.where(present[..., None], torch.cat(columns, -1).reshape(*present.shape, -1), 0), present

    def newest(self, obs: Tensors) -> Tensor:
        """The rows of the newest frame."""
        rows = self(obs)[0]
        return rows[..., -1, :, :] if self.spec.frames > 1 else rows


class RowLayers(nn.Module):
    """Two layers for each row, which also see a context that all rows share."""

    def __init__(self, inputs: int, context: int, model: ModelConfig) -> None:
        super().__init__()
        activation = ACTIVATIONS[model.activation]
        self.of_row = nn.Linear(inputs, _WIDTH)
        self.of_context = nn.Linear(context, _WIDTH, bias=False) if context else None
        self.layers = nn.Sequential(activation(), nn.Linear(_WIDTH, _WIDTH), activation())

    def forward(self, rows: Tensor, context: Tensor) -> Tensor:
        """rows [..., row, inputs], context [..., 1, context] -> [..., row, _WIDTH]."""
        return self.layers(self.of_row(rows) + self.of_context(context) if self.of_context else self.of_row(rows))


class SetEncoder(nn.Module):
    """An `Encoder` of the other parts, joined with each set's mean row, its largest features, and its size.

    Rows that are `ordered` are not pooled, but joined as they are, with their flags.
    """

    def __init__(self, spec: Spec, model: ModelConfig, others: Encoder | None, width: int) -> None:
        """`width` is that of the output of `others`."""
        super().__init__()
        self.others = others
        self.rows = nn.ModuleList(rows := [Rows(spec, each, model) for each in spec.sets])
        self.layers = nn.ModuleList(
            nn.Identity() if each.set.ordered else RowLayers(each.width, width, model) for each in rows
        )

    def forward(self, obs: Tensors) -> Tensor:
        features = [self.others(obs)] if self.others else []
        for read, layers in zip(self.rows, self.layers, strict=True):
            rows, present = read(obs)  # [B, row, ...], or [B, frame, row, ...]
            if isinstance(layers, nn.Identity):
                features.append(torch.cat([rows, present[..., None]], -1).flatten(1))
                continue
            hidden = layers(rows, _with_axes(features[0], rows.ndim, 1) if self.others else rows)
            flags, count = present[..., None], present.sum(-1, keepdim=True).float()
            mean = (hidden * flags).sum(-2) / count.clamp(min=1)
            largest = torch.where(flags, hidden, -1).max(-2).values  # no activation is below -1
            features.append(torch.cat([mean, largest, count.log1p()], -1).flatten(1))
        return torch.cat(features, -1)


class RowScores(nn.Module):
    """A number for each row of a set, from that row and from the features of the whole observation."""

    def __init__(self, spec: Spec, rows: RowSet, inputs: int, model: ModelConfig) -> None:
        super().__init__()
        self.rows = Rows(spec, rows, model)
        self.hidden, self.last = RowLayers(self.rows.width, inputs, model), nn.Linear(_WIDTH, 1)

    def forward(self, features: Tensor, obs: Tensors, allowed: Tensor | None, count: int) -> Tensor:
        """The scores of the first `count` rows, followed by the hidden features of the best that is `allowed`."""
        rows = _with_axes(self.rows.newest(obs)[..., :count, :], features.ndim + 1, -3)
        hidden = self.hidden(rows, features[..., None, :])
        scores = self.last(hidden)[..., 0]
        allowed = torch.ones_like(scores, dtype=torch.bool) if allowed is None else _with_axes(allowed, scores.ndim, -2)
        return torch.cat([scores, (_near_best(scores.detach(), allowed)[..., None] * hidden).sum(-2)], -1)


class ActionHead(Head):
    """A last layer whose outputs from `first` on stand for the values of the action's choices.

    A value that picks a row gets that row's score, and has no weights of its own. The later choices and all other
    outputs see the best row, so that a speed can suit the job that it is for.
    """

    def __init__(self, spec: Spec, model: ModelConfig, inputs: int, outputs: int, first: int = 0) -> None:
        picks = [
            (rows, spec.action_tree.row_values[choice][: rows.rows]) for rows in spec.sets for choice in rows.choices
        ]
        of_rows = [first + place for _, values in picks for place in values]
        others = np.delete(np.arange(outputs), of_rows).tolist()
        super().__init__(inputs + _WIDTH * len(picks), max(1, len(others)), copies := model.copies(spec))
        self.spec, self._values = spec, [values for _, values in picks]
        self.scores = nn.ModuleList(
            RowScores(spec, rows, inputs + _WIDTH * turn, model)
            for turn, (rows, _) in enumerate(picks)
            for _ in range(copies)
        )
        self.order = nn.Buffer(torch.tensor(of_rows + others).argsort(), persistent=False)

    def outputs(self, features: Tensor, obs: Tensors) -> Tensor:
        """`obs` has been standardised. `features` may have more axes before their last, as for quantiles."""
        if not self.scores:
            return self(features, obs.get(AGENT))
        scores, mask = [], self.spec.allowed(obs)
        for turn, values in enumerate(self._values):
            allowed = None if mask is None else mask[..., values.start : values.stop]
            copies = range(turn * self.copies, (turn + 1) * self.copies)
            found = [self.scores[copy](features, obs, allowed, len(values)) for copy in copies]
            mine = own(torch.stack(found, -2), obs[AGENT]) if self.copies > 1 else found[0]
            scores.append(mine[..., : len(values)])
            features = torch.cat([features, mine[..., len(values) :]], -1)
        return torch.cat([*scores, self(features, obs.get(AGENT))], -1)[..., self.order]


def _near_best(scores: Tensor, allowed: Tensor) -> Tensor:
    """Weights that are nearly one-hot whatever the scores' unit. An argmax would let rounding change a log-prob."""
    gaps = torch.where(allowed, torch.where(allowed, scores, IMPOSSIBLE).amax(-1, keepdim=True) - scores, 0)
    usual = gaps.sum(-1, keepdim=True) / allowed.sum(-1, keepdim=True).clamp(min=1) + _LEAST_GAP
    return torch.where(allowed, -_SHARPNESS * gaps / usual, IMPOSSIBLE).softmax(-1) * allowed


def _with_axes(tensor: Tensor, ndim: int, axis: int) -> Tensor:
    while tensor.ndim < ndim:
        tensor = tensor.unsqueeze(axis)
    return tensor

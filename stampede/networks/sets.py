"""Layers that treat every row of a set alike, so that neither the rows' order nor their number matters to a weight."""

import numpy as np
import torch
from torch import Tensor, nn

from stampede.envs.sets import RowSet, row_of
from stampede.envs.spec import AGENT, Spec
from stampede.networks.config import ACTIVATIONS, ModelConfig
from stampede.networks.encoders import Encoder, Flat, OneHot
from stampede.networks.inputs import input_for
from stampede.networks.per_agent import Head, own
from stampede.tensors import Tensors

_WIDTH = 64


class Rows(nn.Module):
    """A set's arrays as [..., row, width], with categories one-hot and zeros for absent rows, and its flags."""

    def __init__(self, spec: Spec, rows: RowSet, model: ModelConfig) -> None:
        super().__init__()
        self.spec, self.set = spec, rows
        self.parts = [part for part in spec.parts if part.key in rows.arrays]
        self.inputs = nn.ModuleList(
            OneHot(row_of(part)) if part.categorical else Flat(input_for(part, model)) for part in self.parts
        )
        self.width = sum(row_of(part).width for part in self.parts)

    def forward(self, obs: Tensors) -> tuple[Tensor, Tensor]:
        present = self.spec.present(self.set, obs)
        columns = [
            encode(obs[part.key].reshape(-1, part.size // self.set.rows))
            for part, encode in zip(self.parts, self.inputs, strict=True)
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
    """An `Encoder` of the other parts, joined with each set's mean row, its largest features, and its size."""

    def __init__(self, spec: Spec, model: ModelConfig, others: Encoder | None, width: int) -> None:
        """`width` is that of the output of `others`."""
        super().__init__()
        self.others = others
        self.rows = nn.ModuleList(rows := [Rows(spec, each, model) for each in spec.sets])
        self.layers = nn.ModuleList(RowLayers(each.width, width, model) for each in rows)

    def forward(self, obs: Tensors) -> Tensor:
        features = [self.others(obs)] if self.others else []
        for read, layers in zip(self.rows, self.layers, strict=True):
            rows, present = read(obs)  # [B, row, ...], or [B, frame, row, ...]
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

    def forward(self, features: Tensor, obs: Tensors) -> Tensor:
        rows = _with_axes(self.rows.newest(obs), features.ndim + 1, -3)
        return self.last(self.hidden(rows, features[..., None, :]))[..., 0]


class ActionHead(Head):
    """A last layer whose outputs from `first` on stand for the values of the action's choices.

    A value that picks a row gets that row's score, and has no weights of its own.
    """

    def __init__(self, spec: Spec, model: ModelConfig, inputs: int, outputs: int, first: int = 0) -> None:
        picks = [(rows, choice) for rows in spec.sets for choice in rows.choices]
        places = [first + np.array(spec.action_tree.row_values(choice)[: rows.rows]) for rows, choice in picks]
        others = np.delete(np.arange(outputs), np.concatenate([np.zeros(0, int), *places]))
        super().__init__(inputs, max(1, len(others)), copies := model.copies(spec))
        self.scores = nn.ModuleList(RowScores(spec, rows, inputs, model) for rows, _ in picks for _ in range(copies))
        # Where each output lies among this layer's own and the scores of all rows.
        index, start = np.zeros(outputs, int), max(1, len(others))
        index[others] = np.arange(len(others))
        for (rows, _), place in zip(picks, places, strict=True):
            index[place], start = start + np.arange(len(place)), start + rows.rows
        self.index = nn.Buffer(torch.tensor(index), persistent=False)

    def outputs(self, features: Tensor, obs: Tensors) -> Tensor:
        """`obs` has been standardised. `features` may have more axes before their last, as for quantiles."""
        outputs = self(features, obs.get(AGENT))
        if not self.scores:
            return outputs
        scores = [score(features, obs) for score in self.scores]
        if self.copies > 1:
            starts = range(0, len(scores), self.copies)
            scores = [own(torch.stack(scores[start : start + self.copies], -2), obs[AGENT]) for start in starts]
        return torch.cat([outputs, *scores], -1)[..., self.index]


def _with_axes(tensor: Tensor, ndim: int, axis: int) -> Tensor:
    while tensor.ndim < ndim:
        tensor = tensor.unsqueeze(axis)
    return tensor

"""From what a batch of environments returns to flat tensors, without a host read."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stampede.envs.batched.base import BatchStep, Observed, as_tensor
from stampede.envs.observed import LARGEST, Misfit, entries
from stampede.envs.spec import AGENT, MASK, Spec, categories
from stampede.tensors import Tensors, select, torch_type

FINAL = "final/"


class Reader:
    """Checks shapes at once. Values are checked by `faults`, whose results the host can read later."""

    def __init__(self, spec: Spec, lanes: int, device: torch.device, blanks: bool) -> None:
        self._spec, self._lanes, self._device, self._blanks = spec, lanes, device, blanks
        self._layout = {part.key: (part.shape, torch_type(part.dtype)) for part in spec.observed_parts}
        self._layout |= {MASK: ((sum(spec.choices),), torch.bool)} if spec.masked else {}
        self._ranges = {
            part.key: (str(part.space), torch.tensor(np.stack(categories(part.space)), device=device))
            for part in spec.observed_parts
            if part.categorical
        }

    def observed(self, observed: Observed) -> Tensors:
        """A mask that is not given allows nothing."""
        given = self._given(observed)
        if self._spec.masked and MASK not in given:
            given[MASK] = torch.zeros(self._lanes, *self._layout[MASK][0], dtype=torch.bool, device=self._device)
        return given

    def stepped(self, step: BatchStep) -> Tensors:
        """What is observed, the outcome, and under `FINAL` as much as is known of the final observation."""
        outcome = {
            "reward": self._tensor(step.reward, "reward", (), torch.float32),
            "score": self._tensor(step.reward if step.score is None else step.score, "reward", (), torch.float32),
            "terminated": self._tensor(step.terminated, "terminated", (), torch.bool),
            "truncated": self._tensor(step.truncated, "truncated", (), torch.bool),
        }
        final = self._given(step.final) if step.final and step.final.observation is not None else {}
        return self.observed(step.observed) | outcome | {FINAL + key: value for key, value in final.items()}

    def final(self, stepped: Tensors, before: Tensors) -> tuple[Tensors, Tensor]:
        """The final observations of `stepped`, and the lanes in which they are blank.

        `before` stands in for those, and for any that are not given.
        """
        final = {key: stepped.get(FINAL + key, before[key]) for key in self._layout}
        if not self._blanks:
            return final, torch.zeros_like(stepped["truncated"])
        blank = _is_blank([final[part.key] for part in self._spec.observed_parts])
        return {key: select(blank, before[key], value) for key, value in final.items()}, blank

    def with_team(self, observed: Tensors) -> Tensors:
        """Adds whose row each is, and what a centralised critic sees."""
        spec, agents = self._spec, self._spec.agents
        if not spec.team:
            return observed
        places = [observed[part.key][place::agents] for place in range(agents) for part in spec.parts]
        state = zip(spec.state_parts, places, strict=False)
        everyone = {part.key: value.repeat_interleave(agents, 0) for part, value in state}
        return observed | everyone | {AGENT: torch.arange(self._lanes, device=self._device) % agents}

    def faults(self, tensors: Tensors) -> Iterator[tuple[str, Tensor]]:
        """Each problem that the values could have, and the lanes that have it."""
        for key, value in tensors.items():
            value = value.reshape(self._lanes, -1)
            if value.is_floating_point():
                yield f"{key} is NaN or infinite", ~(value.abs() <= LARGEST).all(1)
            elif key in self._ranges:
                space, (start, size) = self._ranges[key]
                yield f"{key} is outside {space}", ((value < start) | (value >= start + size)).any(1)
            elif key == MASK:
                allowed = torch.stack([mask.any(1) for mask in value.split(self._spec.choices, 1)])
                yield f"{MASK} is missing or allows no action", ~allowed.all(0)

    def _given(self, observed: Observed) -> Tensors:
        found = entries(self._spec, observed.observation, observed.info, 0)
        return {key: self._tensor(value, key, *self._layout[key]) for key, value in found}

    def _tensor(self, array: Any, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        tensor, shape = as_tensor(array), (self._lanes, *shape)
        if tensor.shape not in (shape, (*shape, 1)):
            raise Misfit(0, f"{name} has shape {tuple(tensor.shape)} instead of {shape}")
        if tensor.is_floating_point() and not (dtype.is_floating_point or dtype == torch.bool):
            raise Misfit(0, f"{name} is given as {tensor.dtype}, but its space has {dtype}, which would round it")
        return tensor.to(self._device, dtype).reshape(shape)


def _is_blank(parts: list[Tensor]) -> Tensor:
    """TorchRL gives NaN, or zeros for whole numbers. Zeros count only if all parts have them, and one is a picture."""
    nan = torch.stack([part.isnan().reshape(len(part), -1).any(1) for part in parts]).any(0)
    zeros = torch.stack([(_last_channel(part) == 0).reshape(len(part), -1).all(1) for part in parts]).all(0)
    return nan | (zeros & any(part.ndim > 3 for part in parts))


def _last_channel(part: Tensor) -> Tensor:
    """Of a picture, whose other channels a transform may have filled with earlier frames."""
    return part if part.ndim < 4 else part[..., -1] if part.shape[-1] < part.shape[-3] else part[..., -1, :, :]

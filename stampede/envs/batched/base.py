"""What each library's adapter offers. `FlatBatch` turns that into an `EnvBatch`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from stampede.envs.spec import Space

NOTHING: Mapping[str, Any] = MappingProxyType({})


class Observed(NamedTuple):
    observation: Any  # nested like its space
    info: Mapping[str, Any] = NOTHING


class BatchStep(NamedTuple):
    """Arrays of numpy, torch or JAX, with a row for each lane. The next step may overwrite them."""

    observed: Observed
    reward: Any
    terminated: Any
    truncated: Any
    final: Observed | None = None  # from before this step's resets; its observation is None if that is not known
    log: Mapping[str, Any] = NOTHING  # numbers about the whole batch
    score: Any = None  # the task's own reward, if a wrapper has scaled or clipped `reward`

    @property
    def last_info(self) -> Mapping[str, Any]:
        """The info of the episodes that this step ends."""
        return (self.final or self.observed).info


class BatchedEnv(ABC):
    """With `same_step`, the step that ends an episode already shows the next one's first observation. Otherwise it
    shows the final one, and the step after it only resets.
    """

    observation_space: Space  # of one lane, as is the next
    action_space: Space
    agents: tuple[str, ...] = ()  # of a team, whose lanes are neighbours
    same_step = True
    is_new = False  # whether it has just been made under a seed, and has taken no step

    def __init__(self, env: Any) -> None:
        self.env = env

    @abstractmethod
    def reset(self, seed: int) -> Observed: ...

    @abstractmethod
    def step(self, action: Any) -> BatchStep: ...

    def blanks(self, final: list[Tensor]) -> Tensor | None:
        """Given the parts of the final observations, the lanes in which those are only fillers, if any can be."""
        return None

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()


def as_tensor(array: Any) -> Tensor:
    """An array of numpy, torch or JAX as a tensor on the array's own device."""
    if isinstance(array, Tensor):
        return array.detach()
    on_host = isinstance(array, np.ndarray) or not hasattr(array, "__dlpack__")
    return torch.from_numpy(np.array(array)) if on_host else from_dlpack(array)


def space_of(observation: Any) -> Space:
    """The space of one row in a batch of tensors that come without a space. Bytes are taken for pixels."""
    if isinstance(observation, Mapping):
        return spaces.Dict({key: space_of(value) for key, value in observation.items()})
    shape = tuple(observation.shape[1:])
    return (
        spaces.Box(0, 255, shape, np.uint8) if observation.dtype == torch.uint8 else spaces.Box(-np.inf, np.inf, shape)
    )

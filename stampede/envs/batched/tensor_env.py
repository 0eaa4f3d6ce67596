"""The base class for an environment that is written as tensor operations."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from torch import Tensor, nn

from stampede.arrays import select
from stampede.envs.spec import Space
from stampede.errors import BadInput
from stampede.tensors import Buffers, Tensors


class TensorEnv(nn.Module, VectorEnv[Any, Tensor, Tensor], ABC):
    """A batch of environments whose step is captured in one CUDA graph with the policy.

    Write `initial`, `transition` and `observation`. A state is a dictionary of tensors with a row for each environment.
    This class keeps the state, counts the steps and resets ended episodes, as Gymnasium's next-step mode does.

    The three methods must follow the rules of capture: make tensors on `self.device`, draw random numbers with torch,
    and use `torch.where` in place of `if`.
    """

    def __init__(
        self,
        num_envs: int,
        device: torch.device | str,
        observation_space: Space,
        action_space: Space,
        max_episode_steps: int | None = None,
    ) -> None:
        """The spaces are those of one environment."""
        super().__init__()
        self.num_envs, self.device, self.max_episode_steps = num_envs, torch.device(device), max_episode_steps
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.single_observation_space, self.single_action_space = observation_space, action_space
        self.observation_space = batch_space(observation_space, num_envs)
        self.action_space = batch_space(action_space, num_envs)
        self.elapsed_steps = nn.Buffer(torch.zeros(num_envs, dtype=torch.int32, device=device))
        self.ended = nn.Buffer(torch.zeros(num_envs, dtype=torch.bool, device=device))

    @abstractmethod
    def initial(self) -> Tensors:
        """A first state for every environment. It is called at each step, and used where an episode has ended."""

    @abstractmethod
    def transition(self, state: Tensors, action: Tensor) -> tuple[Tensors, Tensor, Tensor]:
        """The next state, the reward, and whether the episode has terminated."""

    @abstractmethod
    def observation(self, state: Tensors) -> Any:
        """A tensor, or a dictionary of them for a Dict space."""

    def info(self, state: Tensors) -> Tensors:
        """Your own measures, one number for each environment, and the `action_mask` if there is one."""
        return {}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Tensors]:
        if seed is not None:
            torch.manual_seed(seed)
        state = self.initial()
        if not isinstance(state, Mapping) or any(value.shape[:1] != (self.num_envs,) for value in state.values()):
            raise BadInput(f"{type(self).__name__}.initial() must give a dictionary of tensors with `num_envs` rows.")
        self.state = Buffers(state)
        self.elapsed_steps.zero_()
        self.ended.zero_()
        return self.observation(state), self.info(state)

    def step(self, actions: Tensor) -> tuple[Any, Tensor, Tensor, Tensor, Tensors]:
        return self.advance(actions, self.initial())

    def advance(self, actions: Tensor, initial: Tensors) -> tuple[Any, Tensor, Tensor, Tensor, Tensors]:
        """A step, in which the episodes that had ended begin anew from `initial`."""
        state, reward, terminated = self._checked(self.transition(self.state.read(), actions))
        goes_on = ~self.ended
        state = {key: select(goes_on, state[key], first) for key, first in initial.items()}
        elapsed = (self.elapsed_steps + 1) * goes_on
        reward, terminated = torch.where(goes_on, reward, 0), terminated & goes_on  # they may be views of the old state
        truncated = elapsed >= self.max_episode_steps if self.max_episode_steps else torch.zeros_like(terminated)
        self.state.write(state)
        self.elapsed_steps.copy_(elapsed)
        self.ended.copy_(terminated | truncated)
        return self.observation(state), reward, terminated, truncated, self.info(state)

    def _checked(self, result: Any) -> tuple[Tensors, Tensor, Tensor]:
        """Refuses a result of `transition` with other shapes or types, which copying would broadcast or round."""
        name, before = f"{type(self).__name__}.transition()", self.state.read()
        if not (isinstance(result, tuple) and len(result) == 3 and isinstance(result[0], Mapping)):
            raise BadInput(f"{name} must give the next state as a dictionary, the reward, and whether it terminated.")
        state, reward, terminated = result
        if state.keys() != before.keys():
            raise BadInput(f"{name} gives the state {list(state)}, but initial() gives {list(before)}.")
        for key, first in before.items():
            if (state[key].shape, state[key].dtype) != (first.shape, first.dtype):
                raise BadInput(f"{name} gives {key} as {_kind(state[key])}, but initial() as {_kind(first)}.")
        if (reward.shape, terminated.shape, terminated.dtype) != (self.ended.shape, self.ended.shape, torch.bool):
            raise BadInput(
                f"{name} must give one reward and one boolean for each environment, not {_kind(reward)} and "
                f"{_kind(terminated)}."
            )
        return state, reward, terminated


def _kind(tensor: Tensor) -> str:
    return f"{tensor.dtype}{list(tensor.shape)}"

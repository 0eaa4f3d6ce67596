"""A TorchRL environment whose batch size is the number of environments."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from stampede.envs.batched.base import BatchedEnv, BatchStep, Observed
from stampede.envs.spec import Space
from stampede.errors import BadInput

_BOOKKEEPING = ("step_count", "is_init", "episode_reward", "traj_count")  # that transforms put among observations


class TorchRLBatch(BatchedEnv):
    def __init__(self, env: Any, scored_beneath: bool = False) -> None:
        """If `scored_beneath`, the score is what the environment pays before its transforms."""
        super().__init__(env)
        if len(env.action_keys) != 1 or not isinstance(env.action_key, str):
            raise BadInput(
                f"The TorchRL environment must take one action at the top level, not {env.action_keys}. For a team in "
                "VMAS, return VMAS's own environment."
            )
        observed, action = env.observation_spec.items(), env.full_action_spec[env.action_key]
        self.observation_space = spaces.Dict({key: _space(spec) for key, spec in observed if key not in _BOOKKEEPING})
        self._one_hot = "OneHot" in _kinds(action)
        if "MultiOneHot" in _kinds(action) or (self._one_hot and action.ndim > 2):
            raise BadInput("The TorchRL environment takes several one-hot actions. Make them a MultiCategorical.")
        self.action_space = spaces.Discrete(action.shape[-1]) if self._one_hot else _space(action)
        self._action = action.zero()
        env.step = _with_copied_outputs(env.step)
        self._paid: list[Tensor] = []  # during the latest step
        if scored_beneath:
            vars(env.base_env)["_step"] = self._noting_rewards(env.base_env._step)

    def reset(self, seed: int) -> Observed:
        self.env.set_seed(seed)
        self._current = self.env.reset()
        return Observed(self._current)

    def step(self, action: Tensor) -> BatchStep:
        if self._one_hot:
            action = action[:, None] == torch.arange(self._action.shape[-1], device=action.device)
        self._current[self.env.action_key] = action.to(self._action, copy=True)
        self._paid.clear()
        stepped, self._current = self.env.step_and_maybe_reset(self._current)
        after = stepped["next"]
        terminated = after["terminated"]
        reward, truncated = after[self.env.reward_key], after["done"] & ~terminated
        score = sum(self._paid) if self._paid else None
        return BatchStep(Observed(self._current), reward, terminated, truncated, Observed(after), score=score)

    def blanks(self, final: list[Tensor]) -> Tensor:
        """TorchRL fills in NaN, or zeros for whole numbers. Zeros count if all parts have them and one is a picture."""
        nan = torch.stack([part.isnan().reshape(len(part), -1).any(1) for part in final]).any(0)
        zeros = torch.stack([(_last_channel(part) == 0).reshape(len(part), -1).all(1) for part in final]).all(0)
        return nan | (zeros & any(part.ndim > 3 for part in final))

    def close(self) -> None:
        self.env.close(raise_if_closed=False)  # a batch counts as closed until its first reset

    def _noting_rewards(self, step: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def noting(given: Any) -> Any:
            self._paid.append((stepped := step(given))[self.env.reward_key].clone())
            return stepped

        return noting


def _with_copied_outputs(step: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """For `step_and_maybe_reset` to call, whose reset could otherwise overwrite them. A transform would undo the
    environment's `compile`.
    """

    def copying(given: Any) -> Any:
        stepped = step(given)
        return stepped.set("next", stepped["next"].clone())

    return copying


def _last_channel(part: Tensor) -> Tensor:
    """A picture's last channel. A transform may have filled the other channels with earlier frames."""
    return part if part.ndim < 4 else part[..., -1] if part.shape[-1] < part.shape[-3] else part[..., -1, :, :]


def _kinds(spec: Any) -> set[str]:
    return {kind.__name__ for kind in type(spec).__mro__}


def _space(spec: Any) -> Space:
    """The Gymnasium space of one environment, from the TorchRL spec of the batch."""
    kinds, shape = _kinds(spec), tuple(spec.shape[1:])
    if "Composite" in kinds:
        return spaces.Dict({key: _space(inner) for key, inner in spec.items()})
    if "NonTensor" in kinds:
        return spaces.Text(1)  # which `Spec` refuses by name, unless it is left out
    if "Binary" in kinds or "OneHot" in kinds or spec.dtype == torch.bool:
        return spaces.MultiBinary(shape or 1)
    if "MultiCategorical" in kinds:
        return spaces.MultiDiscrete(spec.nvec.expand(spec.shape)[0].numpy(force=True))
    if "Categorical" in kinds:
        return spaces.MultiDiscrete(np.full(shape, spec.n)) if shape else spaces.Discrete(spec.n)
    if "Bounded" in kinds:
        low, high = (bound.expand(spec.shape)[0].numpy(force=True) for bound in (spec.low, spec.high))
        return spaces.Box(low, high, shape, low.dtype)
    return spaces.Box(0, 255, shape, np.uint8) if spec.dtype == torch.uint8 else spaces.Box(-np.inf, np.inf, shape)

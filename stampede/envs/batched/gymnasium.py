"""Gymnasium's `VectorEnv`, with arrays of numpy, torch or JAX."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import concatenate, create_empty_array
from torch import Tensor

from stampede.envs.batched.base import NOTHING, BatchedEnv, BatchStep, Observed, as_tensor
from stampede.envs.steps.info import SCORE
from stampede.errors import BadInput

_MODES = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP


class GymnasiumBatch(BatchedEnv):
    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.observation_space, self.action_space = env.single_observation_space, env.single_action_space
        mode = getattr(env, "metadata", {}).get("autoreset_mode")
        if getattr(mode, "value", mode) not in [known.value for known in _MODES]:
            raise BadInput(
                f'{type(env).__name__} must reset ended episodes itself, and say when in metadata["autoreset_mode"], '
                f"which is {mode}. Set that to gymnasium.vector.AutoresetMode.NEXT_STEP or SAME_STEP."
            )
        self.same_step = AutoresetMode(mode) == AutoresetMode.SAME_STEP

    def reset(self, seed: int) -> Observed:
        observed = Observed(*self.env.reset(seed=seed))
        example = _first_array(observed.observation)
        self._device = as_tensor(example).device
        self._library = None if isinstance(example, Tensor) else example.__array_namespace__()
        return observed

    def step(self, action: Any) -> BatchStep:
        observation, reward, terminated, truncated, info = self.env.step(self._as_own(action))
        final = Observed(self._final_observation(info), info.get("final_info", info)) if self.same_step else None
        log = info.get("log") or (final.info.get("log", NOTHING) if final else NOTHING)
        # In same-step mode, an environment whose episode has ended has its score in the final info, and 0 in the other.
        scores = [each[SCORE] for each in (info, info.get("final_info")) if isinstance(each, Mapping) and SCORE in each]
        score = sum(scores) if scores else None
        return BatchStep(Observed(observation, info), reward, terminated, truncated, final, log, score)

    def _as_own(self, action: Any) -> Any:
        """The tensors of a possibly nested action as arrays of the environment's library."""
        if isinstance(action, dict):
            return {key: self._as_own(part) for key, part in action.items()}
        if isinstance(action, tuple):
            return tuple(map(self._as_own, action))
        if not isinstance(action, Tensor):
            return action
        action = action.to(self._device, copy=True)  # JAX reads it later, and takes it for unchanging
        return self._library.from_dlpack(action) if self._library else action

    def _final_observation(self, info: Mapping[str, Any]) -> Any:
        final = info.get("final_obs", info.get("final_observation"))
        if not (isinstance(final, np.ndarray) and final.dtype == object):
            return final
        filler, space = next((each for each in final if each is not None), None), self.observation_space
        each = [filler if observation is None else observation for observation in final]
        room: Any = create_empty_array(space, len(each))
        return None if filler is None else concatenate(space, each, room)


def _first_array(observation: Any) -> Any:
    if isinstance(observation, Mapping | tuple):
        inner = observation.values() if isinstance(observation, Mapping) else observation
        return _first_array(next(iter(inner)))
    return observation

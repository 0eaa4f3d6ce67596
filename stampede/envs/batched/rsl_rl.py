"""rsl_rl's `VecEnv`, which Isaac Lab, mjlab and MuJoCo Playground offer through their wrappers."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from stampede.envs.batched.base import NOTHING, BatchedEnv, BatchStep, Observed, space_of
from stampede.errors import BadInput
from stampede.seeds import seed_globals


class RslRlBatch(BatchedEnv):
    """A `VecEnv` has no spaces, seed or reset. The usual wrappers add them, and they are used where they exist."""

    def __init__(self, env: Any, make: Callable[[], Any]) -> None:
        super().__init__(env)
        self._make = make
        observation = env.get_observations()
        if not isinstance(observation, Mapping):
            raise BadInput(f"{type(env).__name__}.get_observations() must give a TensorDict, as from rsl_rl 3.0 on.")
        # A wide clip, such as 100, is a safety limit that the environment applies itself, and not the actions' scale.
        clip = float(getattr(env, "clip_actions", None) or np.inf)
        bound = clip if clip <= 1 else np.inf
        self.observation_space = space_of(observation)
        self.action_space = spaces.Box(-bound, bound, (env.num_actions,))

    def reset(self, seed: int) -> Observed:
        seed_globals(seed)
        if hasattr(self.env, "reset"):
            if callable(getattr(self.env, "seed", None)):
                self.env.seed(seed)
            self.env.reset()
        elif not self.is_new:
            self.close()
            self.env = self._make()
        return Observed(self.env.get_observations())

    def step(self, action: Tensor) -> BatchStep:
        self.is_new = False
        device = getattr(self.env, "device", action.device)  # which Playground's wrapper may lack
        observation, reward, done, extras = self.env.step(action.to(device, copy=True))
        done = done.bool().flatten()
        truncated = done & extras["time_outs"].bool().flatten() if "time_outs" in extras else torch.zeros_like(done)
        final, log = Observed(extras.get("final_obs")), extras.get("log", extras.get("episode", NOTHING))
        return BatchStep(Observed(observation), reward, done & ~truncated, truncated, final, log)


class PlaygroundBatch(RslRlBatch):
    """MuJoCo Playground's wrapper clips actions without saying so, and resets from keys that it has drawn once."""

    def __init__(self, env: Any, make: Callable[[], Any]) -> None:
        super().__init__(env, make)
        self.action_space = spaces.Box(-1, 1, (env.num_actions,))

    def reset(self, seed: int) -> Observed:
        import jax

        self.env.key_reset = jax.random.split(jax.random.fold_in(self.env.key, seed % 2**32), self.env.num_envs)
        return Observed(self.env.reset())

    def step(self, action: Tensor) -> BatchStep:
        """Playground terminates an episode whose physics has diverged. That step's reward is NaN, and becomes 0."""
        step = super().step(action)
        return step._replace(reward=torch.where(step.terminated & step.reward.isnan(), 0, step.reward))

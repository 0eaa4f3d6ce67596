"""A trained policy in a user's own loop, one observation at a time."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from actors.envs.steppers import Misfit, blank, write_observation
from actors.envs.vector import check_observed, stack_frames
from actors.errors import BadInput
from actors.policies.base import Policy
from actors.tensors import Arrays, to_device


class Player:
    """Plays the best action. It stacks frames and keeps memory itself, so call `reset` before each episode."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy.eval()
        self.reset()

    def reset(self) -> None:
        self._seen: Arrays = {}
        self._memory = self.policy.blank_memory(1)

    def act(self, observation: Any, info: Mapping[str, Any] | None = None) -> Any:
        """The action for what the environment returned. `info` is needed if the action mask is in it."""
        spec = self.policy.spec
        observed = blank(spec, 1)
        try:
            write_observation(spec, observed, 0, observation, info or {})
            check_observed(spec, observed, final=np.zeros(1, bool))
        except Misfit as misfit:
            raise BadInput(f"The policy cannot act: {misfit.problem}.") from None
        step = self._seen["step"] + 1 if self._seen else np.zeros(1, np.int32)
        self._seen = stack_frames(spec, observed, step, self._seen)
        with torch.no_grad():
            action, self._memory = self.policy.exploit(to_device(self._seen, "cpu"), self._memory)
            return self.policy.command(action).numpy().astype(spec.actions.dtype)[0]

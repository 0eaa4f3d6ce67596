"""The policy as an actor runs it: compiled, captured, audited, with its recurrent state inside."""

import numpy as np
import torch
from torch import Tensor, nn

from actors.capture.audit import Audit
from actors.capture.graph import Captured, Speedups
from actors.envs.made_up import random_observations
from actors.policies.base import Policy
from actors.policies.weights import Weights
from actors.tensors import Arrays, Tensors, to_device

REPORTED = "reported/"


class Acting(nn.Module):
    """Explores in one vector of environments, whose places in the run are `rank` (see `Policy.explore`)."""

    def __init__(self, policy: Policy, rank: Tensor, device: torch.device, speedups: Speedups) -> None:
        super().__init__()
        self.policy = policy.eval().requires_grad_(False)
        self.rank = nn.Buffer(rank)
        self.memory = nn.Buffer(torch.zeros(len(rank), policy.memory_size))
        self.to(device)
        self.version = -1
        self._rng = np.random.default_rng(0)
        self._step = Captured("policy", speedups.compile(self.step), self._made_up(), self, speedups)

    def step(self, seen: Tensors) -> Tensors:
        recurrent = self.policy.memory_size > 0
        decision = self.policy.explore(seen, self.memory if recurrent else None, self.rank)
        outputs = decision.stored | {"command": self.policy.command(decision.stored["action"])}
        if decision.memory is not None:
            outputs["memory"] = self.memory.clone()  # the state before the step, to replay it from
            self.memory.copy_(decision.memory)
        return outputs | {REPORTED + name: value for name, value in decision.reported.items()}

    def act(self, seen: Arrays) -> Arrays:
        """`command` for the environments, what to store with the step, and what is `REPORTED`."""
        outputs = self._step({key: torch.from_numpy(array) for key, array in seen.items()})
        return {key: value.numpy(force=True) for key, value in outputs.items()}

    def load(self, weights: Weights) -> None:
        weights.copy_into(self.policy)
        self.version = weights.version

    def audit(self) -> None:
        version = self.version
        changes = {"new weights": self._load_other_weights, "new schedule values": self._load_later_clock}
        Audit(self._step, self._made_up, changes).run()
        self.version = version

    def _made_up(self) -> Tensors:
        return to_device(random_observations(self.policy.spec, len(self.rank), self._rng), self.rank.device)

    def _load_other_weights(self) -> None:
        """Noise of a trained layer's size, since a layer that starts near zero hides all before it."""
        weights = Weights.of(self.policy, self.version)
        for name, parameter in self.policy.named_parameters():
            scale = parameter[0].numel() ** -0.5 if parameter.ndim > 1 else 0.1
            weights.arrays[name] += self._rng.normal(0, scale, parameter.shape)
        self.load(weights)

    def _load_later_clock(self) -> None:
        weights = Weights.of(self.policy, self.version)
        weights.arrays["clock.env_steps"] += 10**12
        weights.arrays["clock.progress"].fill(0.9)
        self.load(weights)

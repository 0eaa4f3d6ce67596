"""Judging a policy by logged episodes, where there is no environment to play."""

import torch
from torch import Tensor

from stampede.actors.evaluation import Stepwise
from stampede.algorithms.base import AlgorithmConfig
from stampede.arrays import Arrays
from stampede.estimation.estimate import CrossFit, Estimate, against_served, estimate_value
from stampede.estimation.logs import Logs
from stampede.policies.base import Policy
from stampede.seeds import derive_seed, seed_globals
from stampede.tensors import Tensors

# The estimates during a run make few updates, since its learner may need the same core.
_FIRST_UPDATES = 1500
_UPDATES_TO_FOLLOW = 300  # enough to follow a policy that has changed a little


class Estimation:
    """Stands in for an `Evaluation`. Its `fits` are kept, so that each later estimate is quick."""

    def __init__(self, rows: Arrays, gamma: float, policy: Policy, fits: int = 1, updates: int | None = None) -> None:
        self.policy, self._logs = policy.eval(), Logs(rows, policy.spec.with_critic("own"), gamma)
        self._count, self._updates, self._fits = fits, updates or _FIRST_UPDATES, list[CrossFit]()

    def play(self, seed: int) -> Stepwise[Estimate]:
        seed_globals(derive_seed(seed, "estimate"))
        updates = _UPDATES_TO_FOLLOW if self._fits else self._updates
        fits = self._fits or [CrossFit(self._logs) for _ in range(self._count)]
        estimate = yield from estimate_value(self._logs, self._logs.of_each_row(self._choose), fits, updates)
        self._fits = fits
        return (yield from against_served(estimate, self._logs, fits, _UPDATES_TO_FOLLOW))

    def close(self) -> None:
        """An estimation has nothing to close."""

    def _choose(self, obs: Tensors) -> Tensor:
        """By way of the environment's units, since each kind of policy stores its actions in its own."""
        policy = self.policy
        commands = policy.command(policy.mode(obs, None)[0])
        return torch.tensor(policy.spec.action_tree.encode(commands.numpy()), dtype=self._logs.rows["action"].dtype)


def discount_of(algorithm: AlgorithmConfig) -> float:
    """The algorithm's discount. Behaviour cloning has none, and gets the usual one."""
    return getattr(algorithm, "gamma", 0.99)

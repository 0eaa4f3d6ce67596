"""What every batch iterator offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
from torch import Tensor, nn

from stampede.arrays import Arrays
from stampede.capture.graph import Captured
from stampede.policies.base import Policy
from stampede.replay.messages import Message
from stampede.tensors import Tensors

Capture = Callable[[str, Callable[[Tensors], Tensors]], Captured]
"""Captures and audits a named function of the learner's state."""


class BatchIterator(nn.Module, ABC):
    """For each block the learner calls `load`. One graph then runs `draw`, the update, `score` and `advance`."""

    description: str
    mirrored = False

    def __init__(self) -> None:
        super().__init__()
        self.priced: Callable[[Tensors], Tensors] = lambda rows: rows
        """If there are limits, takes the price of the rows' costs off their rewards."""

    @abstractmethod
    def warmup(self, policy: Policy, rng: np.random.Generator, capture: Capture) -> None:
        """Loads dummy steps, so that the update can be captured and audited before any actor has played."""

    @abstractmethod
    def load(self, message: Message) -> int:
        """Brings a message's steps to the device, and says how many updates it is good for."""

    @abstractmethod
    def draw(self) -> Tensors: ...

    def score(self, batch: Tensors, errors: Tensor) -> Tensors:
        """Takes the errors of the batch just drawn, and returns metrics of the draw."""
        return {}

    def advance(self) -> None:
        """Moves on to the next batch. `draw` cannot do that, because it is also called for statistics."""

    def conclude(self) -> Tensors:
        """Ends a block of updates. Returns scalars to be read along with the block's metrics."""
        return {}

    def review(self, notes: dict[str, float]) -> dict[str, float]:
        """Takes the scalars of `conclude` on the host, and returns the metrics to log."""
        return notes

    def feedback(self, everything: bool = False) -> Arrays:
        """The priorities to send to the replay buffer now. Before a checkpoint, `everything` holds none back."""
        return {}

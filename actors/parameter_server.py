"""The newest weights of the policy, on their way from the learner to the actors."""

from dataclasses import dataclass

from stampede.actors.rpc import Future
from stampede.policies.weights import Weights


@dataclass(frozen=True)
class Published:
    """Weights of `version`, or a reference to them."""

    version: int
    weights: Weights | Future


class ParameterServer:
    """Versions only rise, even when a learner comes back from an older checkpoint."""

    def __init__(self) -> None:
        self.published: Published | None = None
        self.version = -1  # the highest that any learner has been given or has published

    def attach(self, version: int) -> int:
        """Withdraws an earlier learner's weights, and returns a version of at least `version` that no actor has had."""
        self.version, self.published = max(version, self.version + 1), None
        return self.version

    def publish(self, weights: Published) -> None:
        if weights.version >= self.version:  # or else they come from a learner that has been replaced
            self.version, self.published = weights.version, weights

    def newer_than(self, version: int) -> Published | None:
        return self.published if self.published and self.published.version > version else None

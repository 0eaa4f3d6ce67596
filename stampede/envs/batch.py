"""The one protocol for a batch of environments. Plain copies, teams and every library's batches are adapters to it.

A batch has a *lane* for each agent of each environment, and the lanes of one environment are neighbours. A step is a
flat dictionary of arrays with a row for each lane. They are of numpy, or else of torch on the batch's device:

    observation...         the parts of what is observed, any `action_mask`, and a team's `state` if it has its own
    reward, score          what is learnt from, and what the task itself paid before a wrapper scaled or clipped that
    terminated, truncated
    cost                   if there are limits: [lane, limit], from the info
    hindsight/...          if goals are relabelled: see `stampede.envs.steps.goals`
    lives                  optional: as the info has them
    absent                 optional: the lane's agent has finished, or has not come yet
    ready                  optional: the lanes that this step is about. All other rows mean nothing. Those lanes are
                           in the middle of their episodes, and take no command until a later step has them ready.
    length                 optional: the moves that all agents of a turn-based game have made in its episode
    lost                   optional: the environment has failed, so its episode ends without this step
    final/...              with `same_step`: what was observed before the resets, unless the lane `lacks_final`
"""

from abc import ABC, abstractmethod
from typing import Any

from stampede.arrays import Array, Batch
from stampede.envs.calls import EnvCall

FINAL = "final/"

Totals = dict[str, tuple[float, float]]
"""For each metric, a sum and the number of its terms."""


class EnvBatch(ABC):
    same_step = False
    """Whether the step that ends an episode already shows the first observation of the next. If not, it shows the
    final observation, and the step after it ignores its command and only resets.
    """
    lost_go_on = False
    """Whether an episode that is `lost` may go on in another lane, where its score is then counted."""
    on_host = True
    """Whether its arrays are numpy's."""
    env: Any
    """The user's own object: the first environment, or the batch that holds them all."""

    @abstractmethod
    def reset(self, seed: int, first: int = 0) -> Batch:
        """Begins the seed's episodes from number `first` on, and returns what is observed, with any `absent`."""

    @abstractmethod
    def step(self, commands: Any, acting: Any = None) -> Batch:
        """Only the lanes in the mask `acting` need to move. A batch that cannot hold lanes back moves them all."""

    @abstractmethod
    def measures(self, lanes: Any) -> Batch:
        """The numbers in the latest infos, for at least the mask `lanes`. A lane that lacks a number has NaN."""

    @abstractmethod
    def call(self, call: EnvCall) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    def array(self, values: Array) -> Any:
        """`values` as one of this batch's arrays."""
        return values

    def info(self, lane: int) -> Any:
        """The info of the lane's latest step, text included, if this process has it."""
        return {}

    def render(self) -> Any:
        """A picture of the first environment."""
        return self.env.render()

    def take_totals(self) -> Totals:
        """The batch's own metrics since the last call."""
        return {}

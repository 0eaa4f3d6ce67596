"""The bodies of requests, and how their observations become checked arrays."""

from typing import Annotated, Any, Literal

import numpy as np
from gymnasium import spaces
from pydantic import BaseModel, ConfigDict, Field

from stampede.arrays import Arrays
from stampede.envs.spec import MASK, OBSERVATION, Space, Spec
from stampede.errors import BadInput
from stampede.player import Translator

NAME = r"^[A-Za-z0-9_][A-Za-z0-9_.:-]{0,127}$"
_LARGEST_REWARD = 1e30
_BYTES_PER_NUMBER, _BYTES_TO_SPARE = 64, 1 << 16

Name = Annotated[str, Field(pattern=NAME)]
Step = Annotated[int, Field(ge=0, lt=2**31 - 1)]
Amount = Annotated[float, Field(ge=-_LARGEST_REWARD, le=_LARGEST_REWARD, allow_inf_nan=False)]


class Refusal(BadInput):
    """A request that gets this status. Any other `BadInput` gets 422."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Message(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Start(Message):
    episode: Name | None = Field(None, description="A name of your own; by default the server makes one up.")


class Act(Message):
    observation: Any
    info: dict[str, Any] | None = Field(None, description="It holds the action_mask, if the observation does not.")
    step: Step | None = Field(None, description="The decisions before this one. With it, a request is safe to repeat.")
    id: Name | None = Field(None, description="Makes a request safe to repeat for a client that counts no steps.")
    reward: Amount | None = Field(None, description="For the decision before this one, which saves a request.")
    agent: str | None = Field(None, description="In a team, whose episode this is.")
    value: bool = Field(False, description="Whether to give the observation's value too.")


class Reward(Message):
    reward: Amount
    step: Step | None = Field(None, description="The decision that it pays for; by default the latest.")
    id: Name | None = Field(None, description="Rewards of an episode that have the same id count once.")


class End(Message):
    observation: Any = Field(None, description="The final one. Only an episode that has terminated may lack it.")
    info: dict[str, Any] | None = None
    terminated: bool = Field(False, description="Whether the task itself has ended, and not only this episode's time.")
    step: Step | None = Field(None, description="The number of the episode's decisions.")
    reward: Amount | None = Field(None, description="For the last decision, which saves a request.")


class Change(Message):
    source: str | None = Field(None, description="A run's folder, a policy's file, or a version that is still kept.")
    policy: Literal["best", "latest"] | None = None


class ObservationReader(Translator):
    """With `bounds` it also refuses numbers outside their Box, but in a final observation."""

    def __init__(self, spec: Spec, bounds: bool = True) -> None:
        super().__init__(spec)
        boxes = [(part, part.space) for part in self.spec.parts if bounds and isinstance(part.space, spaces.Box)]
        self._bounds = {part.key: (box.low, box.high) for part, box in boxes if not self.spec.columns}
        flags = [part.key for part in self.spec.parts if isinstance(part.space, spaces.MultiBinary)]
        self._bounds |= dict.fromkeys(flags, (np.zeros(()), np.ones(())))
        numbers = sum(part.size for part in self.spec.parts) + sum(self.spec.choices)
        self.largest_body = _BYTES_TO_SPARE + _BYTES_PER_NUMBER * numbers

    def observed(self, message: Act | End) -> Arrays:
        """The message's checked observation, as one frame without an axis for the batch."""
        final, columns = isinstance(message, End), self.spec.columns
        try:
            with np.errstate(over="ignore"):  # what overflows is refused as infinite
                given = message.observation if columns else _from_json(self.spec.observations, message.observation)
                mask = (message.info or {}).get(MASK)
                if mask is not None and not self.spec.masked:
                    raise BadInput(f"info has an {MASK}, but the policy takes none.")
                batch, _ = self.read(given, None if mask is None else {MASK: _flags(mask)}, final)
        except (ValueError, TypeError, IndexError, OverflowError) as error:
            raise BadInput(f"The observation or its mask does not fit the spaces: {error!s:.200}") from None
        observed = {key: values[0, ...] for key, values in batch.items()}
        for key, (low, high) in () if final else self._bounds.items():
            values = observed[key].astype(low.dtype) if low.dtype.kind == "f" else observed[key]
            if (outside := (values < low) | (values > high)).any():
                value, least, most = (np.broadcast_to(each, outside.shape)[outside][0] for each in (values, low, high))
                raise BadInput(f"{key} has the value {value:g}, outside its bounds of {least:g} to {most:g}.")
        return observed

    def _batch_size(self, observation: Any) -> None:
        if super()._batch_size(observation):
            raise BadInput("A request takes one observation, not a batch. The server batches requests itself.")


def _from_json(space: Space, value: Any, key: str = OBSERVATION) -> Any:
    """JSON's keys are all text, and numpy would read text as a number. A part that is missing is left out."""
    if isinstance(space, spaces.Dict):
        if not isinstance(value, dict):
            raise BadInput(f"{key} must be an object with the keys {', '.join(map(str, space))}.")
        given = {name: value[str(name)] for name in space if str(name) in value}
        return {
            name: _flags(inner)
            if (key, name) == (OBSERVATION, MASK)
            else _from_json(space[name], inner, f"{key}.{name}")
            for name, inner in given.items()
        }
    if isinstance(space, spaces.Tuple):
        if not (isinstance(value, list) and len(value) == len(space)):
            raise BadInput(f"{key} must be a list of {len(space)} parts.")
        return tuple(_from_json(space[index], inner, f"{key}.{index}") for index, inner in enumerate(value))
    if isinstance(space, spaces.Sequence) and isinstance(row := space.feature_space, spaces.Dict | spaces.Tuple):
        by_field = not isinstance(value, list) or (space.stack and isinstance(row, spaces.Tuple))
        return _from_json(row, value, key) if by_field else [_from_json(row, each, key) for each in value]
    if (array := np.asarray(value)).dtype.kind not in "biuf":
        raise BadInput(f"{key} must hold only numbers.")
    return array


def _flags(mask: Any) -> Any:
    """Refuses a mask with anything but flags, since numpy would take any text for an allowed action."""
    if isinstance(mask, dict):
        return {name: inner if inner is None else _flags(inner) for name, inner in mask.items()}
    if isinstance(mask, list) and set(map(type, mask)) <= {int, bool} and set(mask) <= {0, 1}:
        return np.array(mask, np.int8)  # which is far quicker than a flag at a time
    if isinstance(mask, list):
        return [inner if inner is None and not any(map(np.isscalar, mask)) else _flags(inner) for inner in mask]
    if mask not in (0, 1):
        raise BadInput(f"{MASK} must hold only 0 and 1, or false and true, not {mask!r:.50}.")
    return mask

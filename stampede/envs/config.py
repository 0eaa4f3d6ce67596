"""The environment's settings."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stampede.envs.spaces.sets import MOST_ROWS
from stampede.errors import BadInput
from stampede.settings import setting

EXACTLY_ONE = "Set exactly one of env.id, env.factory, env.vector_factory and env.external."


@dataclass
class EnvConfig:
    """The environment."""

    id: str | None = setting(None, "Anything that `gymnasium.make` takes, `module:Id` included.")
    factory: str | None = setting(None, "Instead of an id, `module:callable` that returns an environment or a team.")
    vector_factory: str | None = setting(
        None, "Or `module:callable` that takes `num_envs` and `device`, and returns a whole batch of environments."
    )
    external: str | None = setting(
        None, "Or `module:Name` of anything with the two spaces, for simulators that call the run over HTTP."
    )
    host: str = setting("127.0.0.1", "Where such a run listens. Any but loopback needs the variable `STAMPEDE_TOKEN`.")
    port: int = setting(8000, "Its port; 0 takes a free one.", low=0, high=65_535)
    kwargs: dict[str, Any] = setting({}, "Arguments for the environment or the factory.")
    wrappers: list[Any] = setting(
        [], "Applied in order. Each is `module:Wrapper`, or `{module:Wrapper: {argument: value}}`."
    )
    pixels: bool = setting(False, "A task of DeepMind Control shows pictures instead of its state.")
    frame_stack: int = setting(1, "Latest observations that the policy sees together.", low=1, high=64)
    clip_reward: bool = setting(False, "Train on rewards clipped to [-1, 1]. Reported returns stay whole.")
    observation_keys: list[str] = setting([], "The keys of a Dict observation that the policy sees; empty is all.")
    critic_keys: list[str] = setting(
        [], "The keys that only the critic sees. With `vector_factory`, empty is `critic` and `privileged_state`."
    )
    max_rows: int | None = setting(
        None,
        "The most rows in a Sequence; `null` is as many as an action can choose from, or else from a trial.",
        low=1,
        high=MOST_ROWS,
    )
    terminal_on_life_loss: bool = setting(
        False, "Where `lives` in the info falls, learn as if the episode ended. The game and its score go on."
    )
    atari_preprocessing: bool = setting(True, "Preprocess an Atari game also where ALE's vector class cannot be used.")
    check_seeding: bool = setting(
        True, "Seed the environment's own generators, and refuse one that fixes its seed or follows the order of a set."
    )
    check_values: bool = setting(
        True, "Keep the environment in the script's process if the script has changed a value in the simulator's files."
    )
    legacy: bool = setting(
        False, "Play the wrappers as they are, score their rewards, and ignore `action_masks()`, as older runs did."
    )

    @property
    def name(self) -> str | None:
        """The id or the factory that is set, or None if the run has no environment."""
        given = [name for name in (self.id, self.factory, self.vector_factory, self.external) if name is not None]
        if len(given) > 1:
            raise BadInput(EXACTLY_ONE)
        return given[0] if given else None

    def with_kwargs(self, changes: Mapping[str, Any]) -> "EnvConfig":
        return dataclasses.replace(self, kwargs=_merged(self.kwargs, changes))


def _merged(values: Any, changes: Any) -> Any:
    if not (isinstance(values, Mapping) and isinstance(changes, Mapping)):
        return changes
    return {**values, **{key: _merged(values.get(key), change) for key, change in changes.items()}}

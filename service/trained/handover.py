"""A run's policy as a user's program gets it: for the environment as it is before `env.wrappers`."""

import dataclasses
from pathlib import Path
from typing import Any

from stampede.envs.conversion import Conversion
from stampede.envs.source import Source
from stampede.errors import BadInput
from stampede.player import Player, TeamPlayer
from stampede.policies.base import Policy
from stampede.policies.converted import Converted
from stampede.service.config.schema import Config
from stampede.service.files.folder import RunFolder
from stampede.service.trained.opening import open_policy

_FILE = "wrappers.json"


def write_conversion(folder: RunFolder, source: Source | None) -> None:
    """Stores what `env.wrappers` do, so that the policy can later be opened without making the environment."""
    if source and source.config.wrappers and not source.config.legacy:
        folder.write_json(_FILE, dataclasses.asdict(source.conversion))


def read_conversion(run: str | Path, config: Config, wrapped: bool) -> Conversion:
    """Nothing is converted for a caller who has the `wrapped` environment, which `env.legacy` takes for granted."""
    if config.env.legacy or not (config.env.name and config.env.wrappers):
        return Conversion()
    conversion = Conversion(**RunFolder.of_run(run).read_json(_FILE))
    if wrapped and conversion.left_out and not conversion.outside:
        raise BadInput(
            f"The policy learnt without {', '.join(conversion.left_out)}, so it would be wrong on the wrapped "
            "environment. Give it raw observations, and leave out `wrapped`."
        )
    return Conversion() if wrapped else conversion


def converted(policy: Policy, conversion: Conversion, option: str) -> Policy:
    """The policy with its wrappers inside. `option` names, for a message, the way to say that they are not wanted."""
    if conversion.outside:
        but = f" but {', '.join(conversion.left_out)}" if conversion.left_out else ""
        raise BadInput(
            f"The policy learnt through {', '.join(conversion.outside)} in env.wrappers, which Stampede cannot put "
            "inside it, so it would be wrong on the environment's own observations and actions. If your program "
            f"itself applies all of env.wrappers{but}, say so with {option}."
        )
    return Converted(policy, conversion) if conversion.raw_spec else policy


def load_policy(run: str | Path, which: str = "best", wrapped: bool = False) -> Player | TeamPlayer:
    """The `best` or `latest` policy in a run's folder, on the CPU. It needs neither Ray nor the environment.

    It plays the environment as it is before `env.wrappers`, unless you say that yours is `wrapped` with them.
    """
    config, policy = open_policy(run, which, plays=False)
    conversion = read_conversion(run, config, wrapped)
    if conversion.outside and not (conversion.keeps_shapes or conversion.left_out or policy.spec.team):
        return _WrappedPlayer(policy, conversion.outside)
    policy = converted(policy, conversion, "wrapped=True")
    return TeamPlayer(policy, policy.spec.team.agents) if policy.spec.team else Player(policy)


class _WrappedPlayer(Player):
    """Takes wrapped observations. That is safe if the wrappers change their shape, since raw ones are then refused."""

    def __init__(self, policy: Policy, wrappers: list[str]) -> None:
        super().__init__(policy)
        self._wrappers = wrappers

    def act(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().act(*args, **kwargs)
        except BadInput as error:
            raise BadInput(f"{error} It learnt through {', '.join(self._wrappers)}, so apply env.wrappers.") from None

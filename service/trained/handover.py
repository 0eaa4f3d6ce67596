"""A run's policy as a user's program gets it: for the environment as it is before `env.wrappers`."""

import dataclasses
from pathlib import Path
from typing import Any

from stampede.envs.spaces.resizing import with_max_rows
from stampede.envs.wrapping.conversion import Conversion
from stampede.errors import BadInput
from stampede.player import Answer, Player, TeamPlayer
from stampede.policies.converted import Converted
from stampede.policies.decider import Decider
from stampede.service.files.lone_policy import run_or_file
from stampede.service.files.wrappers_file import read_conversion
from stampede.service.trained.opening import StoredPolicy
from stampede.service.trained.values import AsReturn


class Handover(StoredPolicy):
    """The policy of a run's folder, or the one in a policy's file. It never makes the environment.

    Nothing is converted for a caller who has the `wrapped` environment, which `env.legacy` takes for granted.
    """

    def __init__(self, source: str | Path, which: str, wrapped: bool, max_rows: int | None = None) -> None:
        super().__init__(run_or_file(source), which)
        self.check_limits_kept()
        if max_rows is not None:
            self.file = dataclasses.replace(self.file, spec=with_max_rows(self.file.spec, max_rows))
        self.policy, env = self.build(), self.config.env
        converts = env.name and env.wrappers and not env.legacy
        conversion = read_conversion(self.folder) if converts else Conversion()
        if wrapped and conversion.left_out and not conversion.outside:
            raise BadInput(
                f"The policy learnt without {', '.join(conversion.left_out)}, so it would be wrong on the wrapped "
                "environment. Give it raw observations, and leave out `wrapped`."
            )
        self.conversion = Conversion() if wrapped else conversion

    def decider(self, explore: float, sample: bool, option: str) -> Decider:
        """The decider has the wrappers inside it. A message names `option` as the way to do without them."""
        conversion = self.conversion
        if conversion.outside:
            but = f" but {', '.join(conversion.left_out)}" if conversion.left_out else ""
            raise BadInput(
                f"The policy learnt through {', '.join(conversion.outside)} in env.wrappers, which Stampede cannot put "
                "inside it, so it would be wrong on the environment's own observations and actions. If your program "
                f"itself applies all of env.wrappers{but}, say so with {option}."
            )
        policy = Converted(self.policy, conversion) if conversion.raw_spec else self.policy
        return Decider(policy, explore, sample, AsReturn.of(self.config.algorithm, self.file))


def load_policy(
    run: str | Path,
    which: str = "best",
    wrapped: bool = False,
    explore: float = 0.0,
    sample: bool = False,
    seed: int | None = None,
    max_rows: int | None = None,
) -> Player | TeamPlayer:
    """The `best` or `latest` policy in a run's folder, or the one in a .safetensors file, on the CPU.

    It plays the environment as it is before `env.wrappers`, unless you say that yours is `wrapped` with them. It needs
    neither Ray nor the environment. It takes the best action, but a uniform one in the share `explore` of its steps.
    With `sample` it draws from the policy's own distribution instead. `seed` is for those draws.
    With `max_rows`, each set that it observes may have so many rows.
    """
    handover = Handover(run, which, wrapped, max_rows)
    conversion, team = handover.conversion, handover.policy.spec.team
    if conversion.outside and not (conversion.keeps_shapes or conversion.left_out or team):
        handover.conversion = Conversion()
        return _WrappedPlayer(handover.decider(explore, sample, ""), seed, conversion.outside)
    decider = handover.decider(explore, sample, "wrapped=True")
    return TeamPlayer(decider, team.agents, seed) if team else Player(decider, seed=seed)


class _WrappedPlayer(Player):
    """Takes wrapped observations. That is safe if the wrappers change their shape, since raw ones are then refused."""

    def __init__(self, decider: Decider, seed: int | None, wrappers: list[str]) -> None:
        super().__init__(decider, seed=seed)
        self._wrappers = wrappers

    def _answer(self, *args: Any, **kwargs: Any) -> Answer:
        try:
            return super()._answer(*args, **kwargs)
        except BadInput as error:
            raise BadInput(f"{error} It learnt through {', '.join(self._wrappers)}, so apply env.wrappers.") from None

"""The settings of the actors and of evaluation."""

from dataclasses import dataclass
from typing import Any

from stampede.settings import DEVICES, setting


@dataclass
class ActorsConfig:
    """The processes that play."""

    count: int | None = setting(
        None,
        "Actors; `null` is one for each CPU but two, or fewer for Atari and with `processes`.",
        low=1,
        high=4096,
    )
    envs: int = setting(16, "Environments in each actor.", low=1, high=65_536)
    total_envs: int | None = setting(
        None, "Instead of `envs`: environments in the whole run, which the actors share out.", low=1, high=1 << 20
    )
    chunk: int = setting(32, "Steps of each environment between exchanges with replay.", low=1, high=65_536)
    total_chunk: int | None = setting(
        None, "Instead of `chunk`: those steps of all environments together. Each keeps at least 8.", low=1
    )
    processes: bool | None = setting(
        None, "Give each environment a light process, so that they step side by side. `null` does if steps are slow."
    )
    device: str = setting("auto", "Where the policy runs; `auto` takes a GPU for a large network.", choices=DEVICES)
    compile: bool | None = setting(
        None,
        "Compile the policy on a GPU at the start; `null` does when the learner does.",
    )
    capture: bool = setting(True, "Replay the policy as a recorded graph.")
    overlap: bool | None = setting(
        None, "Step half of `envs` while the policy runs for the other half. `null` does on a GPU, if `envs` is even."
    )


@dataclass
class EvalConfig:
    """Evaluation, which runs beside training."""

    every_seconds: float = setting(10.0, "Time from the end of one evaluation to the next.", low=0)
    every_steps: int | None = setting(
        None, "Instead: evaluate at each multiple of so many steps, unless one is under way.", low=1
    )
    share: float | None = setting(
        None,
        "With `every_seconds`: evaluation's largest share of all steps. `null` is 0.1 for a slow simulator, "
        "and 0.3 with `env.external`.",
        above=0,
        high=1,
    )
    sample: bool = setting(False, "Draw actions as training does just then, instead of playing the best.")
    objective: str = setting(
        "return",
        "What picks the best policy: `return`, your `info/KEY`, or a game's `rating` or `win_rate`.",
    )
    minimize: bool = setting(False, "A lower objective is better, as for a cost.")
    env_kwargs: dict[str, Any] = setting({}, "Changes to `env.kwargs` for evaluation.")
    device: str = setting("auto", "Where the policy runs; `auto` follows the actors.", choices=DEVICES)
    episodes: int = setting(10, "Episodes in each evaluation; 0 turns evaluation off.", low=0, high=1_000_000)
    envs: int = setting(10, "Episodes played side by side.", low=1, high=4096)
    same_episodes: bool = setting(
        True, "A seed gives the same episodes whatever `envs` is. Runs of the first release keep false."
    )
    max_steps: int = setting(27_000, "An episode that has not ended by then is truncated, and scored as it is.", low=1)
    max_idle_steps: int | None = setting(None, "So is one that has had no reward for this long; `null` never.", low=1)
    video_seconds: float | None = setting(None, "Least time between videos; `null` makes none.", low=0)

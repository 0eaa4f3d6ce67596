"""The actors' settings."""

from dataclasses import dataclass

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
    compile: bool = setting(True, "Compile the policy on a GPU.")
    capture: bool = setting(True, "Replay the policy as a recorded graph.")
    overlap: bool | None = setting(
        None, "Step half of `envs` while the policy runs for the other half. `null` does on a GPU, if `envs` is even."
    )

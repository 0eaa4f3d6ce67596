"""The loads on which scaling is measured."""

from dataclasses import dataclass, field

# So few updates that the learner limits nothing.
_LIGHT = {"replay.samples_per_insert": 0.05, "replay.slack": 2_000_000}


@dataclass(frozen=True)
class Load:
    preset: str
    simulator: str  # in `simulators`
    kwargs: dict
    copies: int
    step_ms: float = 0  # on average, with the resets
    settings: dict = field(default_factory=dict)
    target: float | None = None  # a return, which is evaluated on the simulator at full speed


LOADS = {
    "slow-dqn": Load("dqn", "Sleeper", {}, 14, 20),
    "slow-ppo": Load("ppo", "Sleeper", {}, 28, 20),
    "uneven": Load("ppo", "Sleeper", {"spread": 1, "reset_ms": 2000}, 96, 30),
    "quick": Load("dqn", "Sleeper", {"ms": 1}, 96, 1, _LIGHT),
    "chunks": Load("dqn", "Sleeper", {"ms": 0}, 13, 0, _LIGHT | {"actors.count": 13, "actors.chunk": 2}),
    "frames": Load(
        "dqn",
        "Frames",
        {},
        832,
        settings=_LIGHT
        | {"actors.count": 13, "actors.chunk": 16, "replay.capacity": 500_000}
        | {"model.encoder": "benchmarks.scale.corner:Corner"},
    ),
    "lander": Load("ppo", "SlowLander", {}, 28, 20, target=200),
}

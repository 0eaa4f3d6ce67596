"""The work that every contender must do: the same network, batch size and samples for each step."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Workload:
    preset: str  # Stampede's
    env: str
    hidden: list[int]  # for Pong, after the Nature CNN
    batch_size: int
    samples_per_step: float  # for PPO, epochs; 0 for offline CQL, which is measured in updates
    score: float | None  # mean return to which time is taken
    peers: list[str]
    env_kwargs: dict[str, float] = field(default_factory=dict)

    @property
    def algorithm(self) -> str:
        return self.preset.partition("-")[0]

    @property
    def pixels(self) -> bool:
        return self.env.startswith("ALE/")

    @property
    def unit(self) -> str:
        return "env_steps" if self.samples_per_step else "updates"

    def words(self) -> list[str]:
        """What follows `stampede train`."""
        ratio = {"dqn": "replay.samples_per_insert", "ppo": "algorithm.epochs"}.get(self.algorithm)
        return [
            self.preset,
            f"model.hidden={self.hidden}",
            f"learner.batch_size={self.batch_size}",
            *([f"{ratio}={self.samples_per_step:g}"] if ratio else []),
            *(f"env.kwargs.{name}={value}" for name, value in self.env_kwargs.items()),
        ]


_ALL = ["sb3", "torchrl", "rllib"]
_NOT_STICKY = {"repeat_action_probability": 0.0}

WORKLOADS = {
    "dqn-cartpole": Workload("dqn-cartpole", "CartPole-v1", [120, 84], 128, 12.8, 475, _ALL),
    "dqn-pong": Workload("dqn-atari", "ALE/Pong-v5", [512], 512, 8, 18, _ALL, _NOT_STICKY),
    "ppo-pong": Workload("ppo-atari", "ALE/Pong-v5", [512], 512, 4, 18, _ALL, _NOT_STICKY),
    "ppo-cheetah": Workload("ppo-mujoco", "HalfCheetah-v5", [64, 64], 256, 10, 4000, _ALL),
    "cql-cheetah": Workload("cql-mujoco", "HalfCheetah-v5", [256, 256, 256], 256, 0, None, ["torchrl"]),
}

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
    batch: tuple[int, int] | None = None  # for `env.vector_factory`: environments, and steps of each in an iteration
    settings: str = ""  # more of Stampede's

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
            *(
                f"env.vector_factory={self.env} actors.envs={self.batch[0]} actors.chunk={self.batch[1]}".split()
                if self.batch
                else []
            ),
            *self.settings.split(),
        ]


_ALL = ["sb3", "torchrl", "rllib"]
_NOT_STICKY = {"repeat_action_probability": 0.0}
_NATURE = "model.image_encoder=nature actors.total_envs=252 actors.chunk=32"
_AHEAD = "algorithm.max_lag=1 algorithm.desired_kl=null actors.envs=32 actors.chunk=32"
_TENSOR_CARTPOLE = "stampede.envs.batched.classic:CartPole"
_AS_PEERS = (
    "model.activation=tanh algorithm.normalize_observations=false algorithm.desired_kl=null algorithm.entropy=0.01 "
    "optimizer.max_grad_norm=0.5"
)


def _on_device(
    env: str,
    hidden: list[int],
    batch: tuple[int, int],
    batch_size: int,
    epochs: int,
    score: float,
    peers: list[str],
    settings: str = "",
) -> Workload:
    return Workload("ppo-vector", env, hidden, batch_size, epochs, score, peers, {}, batch, f"{_AS_PEERS} {settings}")


WORKLOADS = {
    "dqn-cartpole": Workload("dqn-cartpole", "CartPole-v1", [120, 84], 128, 12.8, 475, _ALL),
    "dqn-pong": Workload("dqn-atari", "ALE/Pong-v5", [512], 512, 8, 18, _ALL, _NOT_STICKY),
    "ppo-pong": Workload("ppo-atari", "ALE/Pong-v5", [512], 512, 4, 18, _ALL, _NOT_STICKY, settings=_NATURE),
    "ppo-cheetah": Workload("ppo-mujoco", "HalfCheetah-v5", [64, 64], 256, 10, 4000, _ALL, settings=_AHEAD),
    "cql-cheetah": Workload("cql-mujoco", "HalfCheetah-v5", [256, 256, 256], 256, 0, None, ["torchrl"]),
    "tensor-cartpole": _on_device(_TENSOR_CARTPOLE, [64, 64], (4096, 32), 32_768, 4, 475, ["jax_scan", "rsl_rl"]),
    "tensor-cartpole-wide": _on_device(
        _TENSOR_CARTPOLE, [512, 256, 128], (4096, 24), 24_576, 4, 475, ["jax_scan", "rsl_rl"]
    ),
    "vmas-spread": _on_device(
        "benchmarks.speed.peers.envs:vmas_spread",
        [256, 256],
        (4096, 25),
        38_400,
        10,
        -300,
        ["torchrl_mappo"],
        "algorithm.critic=observations algorithm.initial_std=0.6",
    ),
    "playground-cheetah": Workload(
        "ppo-vector",
        "benchmarks.speed.peers.envs:playground",
        [256, 256],
        12_288,
        5,
        400,
        ["rsl_rl"],
        batch=(2048, 24),
    ),
}

"""rsl_rl's PPO, with compiled networks and TF32.

The tensor CartPole's step is compiled too. rsl_rl has no discrete actions, so the sign of one Gaussian action chooses
the push.
"""

import torch
from rsl_rl.env import VecEnv
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict

from benchmarks.speed.meter import assignment
from benchmarks.speed.peers.envs import playground
from benchmarks.speed.workloads import Workload
from stampede.envs.batched.classic import CartPole

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"


class Poles(VecEnv):
    num_actions, max_episode_length, device, cfg = 1, 500, DEVICE, None

    def __init__(self, num_envs: int) -> None:
        self.num_envs, self.physics = num_envs, CartPole(num_envs, DEVICE)
        self.state = self.physics.initial()["motion"]
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long, device=DEVICE)
        self.ended = torch.zeros(2, device=DEVICE)  # the sum of returns, and episodes
        self.advance = torch.compile(self.advance, disable=not GPU)

    def get_observations(self) -> TensorDict:
        return TensorDict({"state": self.state}, [self.num_envs])

    def advance(self, state, length, ended, actions):
        after, reward, fallen = self.physics.transition({"motion": state}, (actions[:, 0] > 0).long())
        cut = (length + 1 >= self.max_episode_length) & ~fallen
        done = fallen | cut
        ended = ended + torch.stack([((length + 1) * done).sum(), done.sum()])
        state = torch.where(done[:, None], self.physics.initial()["motion"], after["motion"])
        return state, (length + 1) * ~done, ended, 0.1 * reward, done, cut

    def step(self, actions: torch.Tensor):
        stepped = self.advance(self.state, self.episode_length_buf, self.ended, actions)
        self.state, self.episode_length_buf, self.ended, reward, done, cut = stepped
        return self.get_observations(), reward, done, {"time_outs": cut}


class Cheetahs:
    def __init__(self, num_envs: int) -> None:
        self.env = playground(num_envs, DEVICE)
        self.returns, self.ended = torch.zeros(num_envs, device=DEVICE), torch.zeros(2, device=DEVICE)

    def __getattr__(self, name: str) -> object:
        return getattr(self.env, name)

    def step(self, actions: torch.Tensor):
        _, reward, done, _ = stepped = self.env.step(actions)
        self.ended = self.ended + torch.stack([((self.returns + reward) * done).sum(), done.sum()])
        self.returns = (self.returns + reward) * (1 - done)
        return stepped


def config_for(workload: Workload, minibatches: int, locomotion: bool) -> dict:
    """For locomotion it has its usual settings, which `ppo-vector` has too."""
    model = {"class_name": "MLPModel", "hidden_dims": workload.hidden}
    model |= {"activation": "elu", "obs_normalization": True} if locomotion else {"activation": "tanh"}
    plain = {"schedule": "fixed", "max_grad_norm": 0.5, "use_clipped_value_loss": False}
    work = {"num_learning_epochs": int(workload.samples_per_step), "num_mini_batches": minibatches}
    return {
        "num_steps_per_env": workload.batch[1],
        "save_interval": 10**9,
        "obs_groups": {"actor": ["state"], "critic": ["state"]},
        "torch_compile_mode": "default" if GPU else None,
        "actor": model | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": model,
        "algorithm": {"class_name": "PPO"} | work | ({"entropy_coef": 0.005} if locomotion else plain),
    }


if __name__ == "__main__":
    workload, meter, options = assignment()
    torch.manual_seed(options.seed)
    torch.set_float32_matmul_precision("high")
    (envs, steps), locomotion = workload.batch, workload.env.endswith("playground")
    minibatches, env = envs * steps // workload.batch_size, (Cheetahs if locomotion else Poles)(envs)
    runner = OnPolicyRunner(env, config_for(workload, minibatches, locomotion), device=DEVICE)

    def report(_, iteration: int, *__) -> None:
        (returns, episodes), env.ended = env.ended.tolist(), torch.zeros(2, device=DEVICE)
        meter.note([returns / episodes] if episodes else [])
        meter.count((iteration + 1) * envs * steps, (iteration + 1) * workload.samples_per_step * minibatches)

    runner.iteration_callbacks.append(report)
    runner.learn(10**9)

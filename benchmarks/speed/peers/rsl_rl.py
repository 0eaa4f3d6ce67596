"""rsl_rl's PPO, with compiled networks and TF32, on the tensor CartPole with its step compiled too.

It has no discrete actions, so the sign of one Gaussian action chooses the push.
"""

import torch
from rsl_rl.env import VecEnv
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict

from benchmarks.speed.meter import assignment
from stampede.envs.batched.classic import CartPole

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"


class Env(VecEnv):
    num_actions, max_episode_length, device, cfg = 1, 500, DEVICE, None

    def __init__(self, num_envs: int) -> None:
        self.num_envs, self.physics = num_envs, CartPole(num_envs, DEVICE)
        self.state = self.physics.initial()["motion"]
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long, device=DEVICE)
        self.ended = torch.zeros(2, device=DEVICE)  # steps and episodes
        self.advance = torch.compile(self.advance, disable=not GPU)

    def get_observations(self) -> TensorDict:
        return TensorDict({"policy": self.state}, [self.num_envs])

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


if __name__ == "__main__":
    workload, meter, options = assignment()
    torch.manual_seed(options.seed)
    torch.set_float32_matmul_precision("high")
    (envs, steps), epochs = workload.batch, int(workload.samples_per_step)
    minibatches, model = envs * steps // workload.batch_size, {"class_name": "MLPModel", "activation": "tanh"}
    model["hidden_dims"] = workload.hidden
    config = {
        "num_steps_per_env": steps,
        "save_interval": 10**9,
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "torch_compile_mode": "default" if GPU else None,
        "actor": model | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": model,
        "algorithm": {"class_name": "PPO", "num_learning_epochs": epochs, "num_mini_batches": minibatches},
    }
    config["algorithm"] |= {"schedule": "fixed", "max_grad_norm": 0.5, "use_clipped_value_loss": False}
    runner = OnPolicyRunner(env := Env(envs), config, device=DEVICE)

    def report(_, iteration: int, *__) -> None:
        (length, episodes), env.ended = env.ended.tolist(), torch.zeros(2, device=DEVICE)
        meter.note([length / episodes] if episodes else [])
        meter.count((iteration + 1) * envs * steps, (iteration + 1) * epochs * minibatches)

    runner.iteration_callbacks.append(report)
    runner.learn(10**9)

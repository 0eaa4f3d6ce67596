"""TorchRL's MAPPO on VMAS's simple_spread, as in its multi-agent tutorial, but compiled and in CUDA graphs."""

import itertools

import torch
from tensordict.nn import AddStateIndependentNormalScale, TensorDictModule
from torch import nn
from torchrl import modules, objectives
from torchrl.envs import ExplorationType, VmasEnv, set_exploration_type

from benchmarks.speed.meter import assignment
from benchmarks.speed.peers.torchrl import DEVICE, updater

OBSERVATION, VALUE = ("agents", "observation"), ("agents", "state_value")

if __name__ == "__main__":
    workload, meter, options = assignment()
    torch.manual_seed(options.seed)
    torch.set_float32_matmul_precision("high")
    torch.distributions.Distribution.set_default_validate_args(False)
    envs, steps = workload.batch
    env = VmasEnv("simple_spread", num_envs=envs, device=DEVICE, max_steps=steps, clamp_actions=True)
    agents, inputs = env.observation_spec[OBSERVATION].shape[-2:]
    actions, rows = env.full_action_spec[env.action_key].shape[-1], workload.batch_size // agents

    def mlp(inputs: int, outputs: int) -> nn.Module:
        return modules.MLP(inputs, outputs, None, workload.hidden, nn.Tanh)

    class Critic(nn.Module):
        """One value for the team, as `MultiAgentMLP` gives, but without its functional calls, which capture badly."""

        def __init__(self) -> None:
            super().__init__()
            self.mlp = mlp(agents * inputs, 1)

        def forward(self, observations: torch.Tensor) -> torch.Tensor:
            return self.mlp(observations.flatten(-2))[..., None, :].expand(*observations.shape[:-1], 1)

    keys = [("agents", "loc"), ("agents", "scale")]
    gaussian = nn.Sequential(mlp(inputs, actions), AddStateIndependentNormalScale(actions, init_value=-0.5))
    actor = modules.ProbabilisticActor(
        TensorDictModule(gaussian, [OBSERVATION], keys),
        keys,
        [env.action_key],
        distribution_class=modules.IndependentNormal,
        return_log_prob=True,
    ).to(DEVICE)
    critic = TensorDictModule(Critic(), [OBSERVATION], [VALUE]).to(DEVICE)
    loss = objectives.ClipPPOLoss(actor, critic, normalize_advantage=False, functional=False)
    ends = {name: ("agents", name) for name in ("done", "terminated")}
    loss.set_keys(reward=env.reward_key, action=env.action_key, value=VALUE, **ends)
    loss.make_value_estimator(objectives.ValueEstimators.GAE, gamma=0.99, lmbda=0.95)
    update, updates = updater(loss, lr=1e-3, max_norm=0.5), 0

    for iteration in itertools.count(1):
        with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
            rollout = env.rollout(steps, actor, break_when_any_done=False)
            reward = rollout["next", env.reward_key]
            meter.note([reward.sum() / envs])
            done = rollout["next", ends["done"]] = rollout["next", "done"][..., None].expand_as(reward)
            rollout["next", ends["terminated"]] = torch.zeros_like(done)  # VmasEnv reports its time limit as an end
            rollout["next", env.reward_key] = reward / 20  # about the spread of the returns, which Stampede divides by
            loss.value_estimator(rollout)
            rollout["advantage"] = (rollout["advantage"] - rollout["advantage"].mean()) / rollout["advantage"].std()
        kept = OBSERVATION, env.action_key, *actor.log_prob_keys, "advantage", "value_target"
        rollout = rollout.select(*kept).flatten()
        for _ in range(int(workload.samples_per_step)):
            for picked in torch.randperm(len(rollout), device=DEVICE).view(-1, rows):
                update(rollout[picked])
                updates += 1
        meter.count(iteration * envs * steps * agents, updates)

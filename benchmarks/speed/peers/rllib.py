"""RLlib: a learner on the GPU, and an environment runner on each spare core, or four for DQN, whose learner is slower.

On Pong it runs APPO, its fastest kind of PPO, which overlaps playing and learning. Aggregator actors build its
batches. They wait in a queue, because the circular buffer drops those that the learner has no time for.
"""

import gymnasium as gym
import torch
from ray.rllib.algorithms import AlgorithmConfig, APPOConfig, DQNConfig, PPOConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.env.wrappers.atari_wrappers import wrap_atari_for_new_api_stack
from ray.tune import register_env

from benchmarks.speed.meter import Meter, assignment
from benchmarks.speed.peers.envs import WORKERS
from benchmarks.speed.workloads import Workload
from stampede.service.launchers import cluster, connection
from stampede.service.launchers.embedded import EmbeddedCluster

_AGGREGATORS = min(2, WORKERS - 1)


def make_env(workload: Workload) -> gym.Env:
    if not workload.pixels:
        return gym.make(workload.env)
    env = gym.make(f"ale_py:{workload.env}", frameskip=1, **workload.env_kwargs)
    return wrap_atari_for_new_api_stack(env, dim=84, framestack=4)


def model_for(workload: Workload) -> DefaultModelConfig:
    if workload.pixels:
        filters = [[32, 8, 4, "valid"], [64, 4, 2, "valid"], [64, 3, 1, "valid"]]
        return DefaultModelConfig(conv_filters=filters, head_fcnet_hiddens=workload.hidden, vf_share_layers=True)
    activation = "relu" if workload.algorithm == "dqn" else "tanh"
    return DefaultModelConfig(fcnet_hiddens=workload.hidden, fcnet_activation=activation, vf_share_layers=False)


def config_for(workload: Workload) -> AlgorithmConfig:
    size, ratio = workload.batch_size, workload.samples_per_step
    if workload.algorithm == "dqn":
        replay = {"type": "PrioritizedEpisodeReplayBuffer", "capacity": 50_000, "alpha": 0.6, "beta": 0.4}
        runners = min(4, WORKERS)
        ratio *= runners / (runners + 1)  # RLlib reckons with the steps of one more runner than it has
        return (
            DQNConfig()
            .env_runners(num_env_runners=runners, num_envs_per_env_runner=8, rollout_fragment_length=8)
            .training(train_batch_size_per_learner=size, training_intensity=ratio, replay_buffer_config=replay)
            .training(n_step=3, num_steps_sampled_before_learning_starts=1000)
        )
    if workload.pixels:
        return (
            APPOConfig()
            .env_runners(num_env_runners=WORKERS - _AGGREGATORS, num_envs_per_env_runner=8, rollout_fragment_length=32)
            .learners(num_aggregator_actors_per_learner=_AGGREGATORS)
            .training(train_batch_size_per_learner=size, use_circular_buffer=False, num_epochs=int(ratio))
        )
    return (
        PPOConfig()
        .env_runners(num_env_runners=WORKERS, num_envs_per_env_runner=16)
        .training(train_batch_size_per_learner=WORKERS * 256, minibatch_size=size, num_epochs=int(ratio), lr=3e-4)
    )


def train(workload: Workload, meter: Meter, seed: int) -> None:
    register_env("workload", lambda _: make_env(workload))
    algorithm = (
        config_for(workload)
        .environment("workload")
        .rl_module(model_config=model_for(workload))
        .learners(num_learners=0, num_gpus_per_learner=int(torch.cuda.is_available()))
        .reporting(min_time_s_per_iteration=1, min_sample_timesteps_per_iteration=0)
        .debugging(seed=seed)
        .build_algo()
    )
    while True:
        result = algorithm.train()
        played, learnt = result.get("env_runners", {}), result.get("learners", {}).get("default_policy", {})
        meter.note(filter(None, [played.get("episode_return_mean")]))
        samples = learnt.get("num_module_steps_trained_lifetime", 0)
        meter.count(played.get("num_env_steps_sampled_lifetime", 0), samples / workload.batch_size)


if __name__ == "__main__":
    workload, meter, options = assignment()
    with connection.to_embedded(EmbeddedCluster(cluster.machine())):  # which stays on loopback
        train(workload, meter, options.seed)

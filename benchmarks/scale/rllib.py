"""RLlib's asynchronous algorithms on the same loads.

Its docs advise more environment runners for a slow simulator, and several copies in each, stepped in processes of their
own. With one copy in each runner, no copy waits for another.
"""

import json
import time
from pathlib import Path

import numpy as np
import torch
from ray.rllib.algorithms import APPOConfig, IMPALAConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.tune import register_env

from benchmarks.scale import simulators
from benchmarks.scale.loads import Load

_EVALUATED_EVERY, _EPISODES = 5, 20  # seconds


def train(
    name: str, load: Load, copies: int, seconds: float, folder: Path, each: int = 1, seed: int = 0, **training: object
) -> None:
    """`each` is the number of copies in a runner. `training` are arguments of `AlgorithmConfig.training`."""
    kind = getattr(simulators, load.simulator)
    register_env("load", lambda _: kind(**load.kwargs))
    vectorize = "async" if each > 1 else "sync"
    algorithm = (
        (APPOConfig() if name == "appo" else IMPALAConfig())
        .environment("load")
        .env_runners(num_env_runners=copies // each, num_envs_per_env_runner=each, gym_env_vectorize_mode=vectorize)
        .rl_module(model_config=DefaultModelConfig(fcnet_hiddens=[64, 64], vf_share_layers=False))
        .learners(num_learners=0, num_gpus_per_learner=int(torch.cuda.is_available()))
        .training(**training)
        .reporting(min_time_s_per_iteration=1)
        .debugging(seed=seed)
        .build_algo()
    )
    began, evaluated_at = time.monotonic(), 0.0
    with (folder / "metrics.jsonl").open("w", buffering=1) as file:
        while time.monotonic() < began + seconds:
            result = algorithm.train()
            played, learnt = result.get("env_runners", {}), result.get("learners", {}).get("default_policy", {})
            row = {
                "seconds": time.monotonic() - began,
                "env_steps": int(played.get("num_env_steps_sampled_lifetime", 0)),
            }
            row["updates"] = int(learnt.get("num_module_steps_trained_lifetime", 0) > 0)
            if load.target is not None and row["seconds"] > evaluated_at + _EVALUATED_EVERY:
                paused, evaluated_at = time.monotonic(), row["seconds"]
                row["eval/return"] = _greedy_return(algorithm, kind)
                began += time.monotonic() - paused  # its evaluations are off the clock
            print(json.dumps(row), file=file)
            if load.target is not None and row.get("eval/return", -np.inf) >= load.target:
                break


@torch.no_grad()
def _greedy_return(algorithm, kind) -> float:
    algorithm.env_runner.set_state({"rl_module": algorithm.learner_group.get_weights()})
    module, envs = algorithm.env_runner.module, [kind(ms=0) for _ in range(_EPISODES)]
    playing, total = {env: env.reset()[0] for env in envs}, 0.0
    while playing:
        logits = module.forward_inference({"obs": torch.tensor(np.stack(list(playing.values())))})["action_dist_inputs"]
        for env, action in zip(list(playing), logits.argmax(1).tolist(), strict=True):
            playing[env], reward, terminated, truncated, _ = env.step(action)
            total += float(reward)
            if terminated or truncated:
                del playing[env]
    return total / _EPISODES

"""CartPole to 475 on a CPU: Stampede's whole command, on both backends, against Stable-Baselines3's.

Stable-Baselines3 has the tuned settings of RL Baselines3 Zoo. Its evaluations are like Stampede's, but off the clock.
"""

import json
import math
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.result_file import ResultFile, parser_for

SCORE, EPISODES, SEEDS = 475, 50, range(3)


def sb3(algorithm: str, seed: int) -> None:
    """Prints the seconds that its evaluations took, and whether one reached the score."""
    import torch
    from stable_baselines3 import DQN, PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    def falling(start: float) -> Callable[[float], float]:
        return lambda left: start * left

    torch.set_num_threads(1)
    if algorithm == "ppo":
        steps, envs, kind = 100_000, 8, PPO
        tuned = {"n_steps": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98, "n_epochs": 20}
        tuned |= {"learning_rate": falling(1e-3), "clip_range": falling(0.2)}
    else:
        steps, envs, kind = 50_000, 1, DQN
        tuned = {"learning_rate": 2.3e-3, "batch_size": 64, "buffer_size": 100_000, "learning_starts": 1000}
        tuned |= {"target_update_interval": 10, "train_freq": 256, "gradient_steps": 128}
        tuned |= {"exploration_fraction": 0.16, "exploration_final_eps": 0.04}
        tuned |= {"policy_kwargs": {"net_arch": [256, 256]}}
    model = kind("MlpPolicy", make_vec_env("CartPole-v1", envs), seed=seed, device="cpu", **tuned)
    judge, unpaid, best = make_vec_env("CartPole-v1", EPISODES), 0.0, 0.0

    def go_on(*_: object) -> bool:
        nonlocal unpaid, best
        if model.num_timesteps % 2048 == 0:
            began = time.monotonic()
            best = max(best, evaluate_policy(model, judge, EPISODES)[0])
            unpaid += time.monotonic() - began
        return best < SCORE

    model.learn(steps, go_on)
    print(json.dumps([unpaid, bool(best >= SCORE)]))


def timed(*words: object) -> tuple[float, str]:
    began = time.monotonic()
    done = subprocess.run([sys.executable, *map(str, words)], check=True, stdout=subprocess.PIPE, text=True)
    return time.monotonic() - began, done.stdout


def stampede(algorithm: str, seed: int, backend: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        settings = f"seed={seed}", f"run.target_return={SCORE}", f"run.dir={folder}", f"run.backend={backend}"
        seconds, printed = timed("-m", "stampede", "train", f"{algorithm}-cartpole", *settings)
    return seconds if "(run.target_return)" in printed else math.inf


def first_update(algorithm: str) -> float:
    """From the command until metrics.jsonl shows an update, on the local backend."""
    with tempfile.TemporaryDirectory() as folder:
        words = f"-m stampede train {algorithm}-cartpole run.backend=local run.log_seconds=0.05 run.dir={folder}"
        began, metrics = time.monotonic(), Path(folder, "metrics.jsonl")
        with subprocess.Popen([sys.executable, *words.split()], stdout=subprocess.DEVNULL) as process:
            while not (metrics.exists() and re.search(r'"updates": [1-9]', metrics.read_text())):
                time.sleep(0.02)
            seconds = time.monotonic() - began
            process.terminate()
    return seconds


def compare(algorithm: str, seed: int) -> dict[str, float]:
    """Whoever spends its budget without the score takes for ever."""
    theirs, printed = timed("-c", f"from benchmarks.laptop import sb3; sb3({algorithm!r}, {seed})")
    unpaid, reached = json.loads(printed)
    ours = {backend: stampede(algorithm, seed, backend) for backend in ("local", "ray")}
    return ours | {"sb3": theirs - unpaid if reached else math.inf, "local_first_update": first_update(algorithm)}


def main() -> None:
    parser = parser_for("laptop", __doc__)
    parser.add_argument("algorithm", choices=("dqn", "ppo"))
    results = ResultFile(options := parser.parse_args())
    for seed in SEEDS:
        seconds = {name: round(value, 1) for name, value in compare(options.algorithm, seed).items()}
        results.add({"algorithm": options.algorithm, "seed": seed} | seconds)

"""Seconds from the command to a score on a CPU: the general presets against Stable-Baselines3 and SBX.

    pip install stable-baselines3 sbx-rl rl_zoo3 'gymnasium[box2d,mujoco]'
    taskset -c 0,1 python -m benchmarks laptop ppo sac --tasks LunarLander-v3 Pendulum-v1

The peers have the tuned settings of RL Baselines3 Zoo. All are evaluated at the same steps, the peers off the clock.
On a busy machine, give each one core and count `--cpu-time`, which leaves out Ray's processes.
"""

import importlib
import importlib.util
import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import yaml

from benchmarks.result_file import ResultFile, parser_for

EPISODES = 20
_DISCRETE = {"CartPole-v1": (475, 5000), "Acrobot-v1": (-100, 10_000)}
RACES = {  # each task's score, and the steps between evaluations
    "ppo": _DISCRETE | {"LunarLander-v3": (200, 50_000)},
    "dqn": _DISCRETE | {"LunarLander-v3": (200, 10_000)},
    "sac": {
        "Pendulum-v1": (-200, 1000),
        "InvertedDoublePendulum-v5": (9100, 2500),
        "LunarLanderContinuous-v3": (200, 5000),
        "HalfCheetah-v5": (6000, 10_000),
    },
}
PEERS = {"sb3": "stable_baselines3", "sbx": "sbx"}
# The Zoo has one setting for all of MuJoCo.
_IN_THE_ZOO = dict.fromkeys(["InvertedDoublePendulum-v5", "HalfCheetah-v5"], "HalfCheetah-v4")


def tuned(algorithm: str, task: str) -> dict[str, Any]:
    zoo = Path(importlib.util.find_spec("rl_zoo3").origin).parent
    settings = yaml.safe_load((zoo / "hyperparams" / f"{algorithm}.yml").read_text())[_IN_THE_ZOO.get(task, task)]
    for name, value in settings.items():
        if name == "policy_kwargs":
            settings[name] = eval(value)  # as the Zoo does
        elif str(value).startswith("lin_"):
            settings[name] = float(value.removeprefix("lin_")).__mul__  # of the share of the budget that is left
    return settings


def peer(name: str, algorithm: str, task: str, seed: int, limit: float, cpu_time: bool) -> None:
    """Prints the seconds that its evaluations took, and then `reached` if one had the score."""
    clock = time.process_time if cpu_time else time.monotonic
    began, (score, every), settings = clock(), RACES[algorithm][task], tuned(algorithm, task)
    kind = getattr(importlib.import_module(PEERS[name]), algorithm.upper())
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import VecNormalize

    envs, judge = make_vec_env(task, settings.pop("n_envs", 1)), make_vec_env(task, EPISODES, seed=1000 + seed)
    if settings.pop("normalize", False):
        envs, judge = VecNormalize(envs, gamma=settings["gamma"]), VecNormalize(judge, False, norm_reward=False)
        judge.obs_rms = envs.obs_rms
    steps, unpaid, reached = int(settings.pop("n_timesteps")), 0.0, False
    model = kind(env=envs, seed=seed, device="cpu", **settings)

    def go_on(*_: object) -> bool:
        nonlocal unpaid, reached
        if model.num_timesteps % every < envs.num_envs:
            paused = clock()
            reached = evaluate_policy(model, judge, EPISODES)[0] >= score
            unpaid += clock() - paused
        return not reached and clock() - began - unpaid < limit

    model.learn(steps, go_on)
    print(unpaid, "reached" * int(reached))


def timed(cpu_time: bool, *words: object) -> tuple[float, str]:
    clock = (lambda: os.times().children_user + os.times().children_system) if cpu_time else time.monotonic
    began, command, on_cpu = clock(), [sys.executable, *map(str, words)], os.environ | {"JAX_PLATFORMS": "cpu"}
    done = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, env=on_cpu)
    return clock() - began, done.stdout


def race(contender: str, algorithm: str, task: str, seed: int, limit: float, cpu_time: bool) -> tuple[float, bool]:
    """The seconds, and whether they were enough for the score."""
    if contender in PEERS:
        call = f"from benchmarks.laptop import peer; peer{contender, algorithm, task, seed, limit, cpu_time}"
        seconds, printed = timed(cpu_time, "-c", call)
        return seconds - float(printed.split()[0]), "reached" in printed
    score, every = RACES[algorithm][task]
    with tempfile.TemporaryDirectory() as folder:
        words = f"env.id={task} seed={seed} run.backend={contender} run.target_return={score} run.seconds={limit}"
        words += f" eval.every_steps={every} eval.episodes={EPISODES} run.dir={folder} wandb.mode=disabled"
        words += " learner.device=cpu"
        seconds, printed = timed(cpu_time, "-m", "stampede", "train", algorithm, *words.split())
    return seconds, "(run.target_return)" in printed


def main() -> None:
    parser = parser_for("laptop", __doc__)
    parser.add_argument("algorithms", nargs="+", choices=RACES)
    parser.add_argument("--tasks", nargs="+", help="all of each algorithm's by default")
    parser.add_argument("--only", nargs="+", default=["local", "ray", *PEERS], help="backends and peers")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--limit", type=float, default=600, help="seconds, after which a contender is stopped")
    parser.add_argument("--cpu-time", action="store_true")
    results = ResultFile(options := parser.parse_args())
    entries = [(name, task) for name in options.algorithms for task in RACES[name] if task in (options.tasks or [task])]
    for seed, (algorithm, task), contender in itertools.product(options.seeds, entries, options.only):
        seconds, reached = race(contender, algorithm, task, seed, options.limit, options.cpu_time)
        entry = {
            "algorithm": algorithm,
            "task": task,
            "contender": contender,
            "seed": seed,
            "cpu_time": options.cpu_time,
        }
        results.add(entry | {"seconds": round(seconds, 1), "reached": reached})

"""Checks doubly robust estimates from decision logs against the truth from simulators.

    python -m benchmarks robust --seeds 0 1 4 --output benchmarks/results/robust.jsonl

A rule is served with exploration. From its log, that rule and two others are estimated. Each seed makes a new log.
"""

import functools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch

from benchmarks.result_file import ResultFile, parser_for
from examples.warehouse.inventory import Inventory, rule
from examples.warehouse.warehouse import Warehouse
from stampede.actors.evaluation import to_the_end
from stampede.datasets.config import DatasetConfig
from stampede.envs.spec import MASK, Spec
from stampede.estimation.estimate import FITS, CrossFit, estimate_value
from stampede.estimation.logs import Logs
from stampede.service.training.learnt import Learnt, sample_of
from tests.decision_logs import Offers, offer, played, write_log

GAMMA = 0.99
_STEPS_OF_TRUTH = 100_000


def bin_for(observation: dict, taste: str) -> int:
    left = observation["free"] - observation["parcel"]
    scores = {"first": -np.arange(3), "roomiest": left, "exact": 10 * (left == 0) + left}[taste]
    return int(np.where(observation[MASK], scores, -99).argmax())


def push(observation: np.ndarray, damping: float) -> int:
    return int(observation[2] + damping * observation[3] > 0)


class Task(NamedTuple):
    make: Callable[[], gym.Env]
    rule: Callable
    settings: list  # the first is served
    explore: float
    episodes: int


TASKS = {
    "offers, 1 step": Task(Offers, offer, ["habit", "best", "worst"], 0.2, 3000),
    "offers, 3 steps": Task(lambda: Offers(3), offer, ["habit", "best", "worst"], 0.5, 3000),
    "offers, 50 steps": Task(lambda: Offers(50), offer, ["habit", "best", "worst"], 0.3, 200),
    "warehouse": Task(
        lambda: gym.wrappers.TimeLimit(Warehouse(), 100), bin_for, ["first", "exact", "roomiest"], 0.3, 400
    ),
    "inventory": Task(Inventory, rule, [250, 350, 200], 0.2, 100),
    "cartpole": Task(lambda: gym.make("CartPole-v1", max_episode_steps=100), push, [0, 0.3, -0.02], 0.2, 250),
}


@functools.cache
def truth(name: str, setting: object) -> float:
    task, returns, steps = TASKS[name], [], 0
    env = task.make()
    observation, _ = env.reset(seed=0)
    while steps < _STEPS_OF_TRUTH:
        rewards, over = [], False
        while not over:
            observation, reward, terminated, truncated, _ = env.step(task.rule(observation, setting))
            rewards, over = [*rewards, reward], terminated or truncated
        returns.append(GAMMA ** np.arange(len(rewards)) @ rewards)
        steps, (observation, _) = steps + len(rewards), env.reset()
    return float(np.mean(returns))


def estimate_rules(name: str, seed: int) -> list[dict]:
    task, results = TASKS[name], []
    env = task.make()
    spec = Spec(env.observation_space, env.action_space)
    events = played(env, spec, lambda seen: task.rule(seen, task.settings[0]), task.episodes, task.explore, seed)
    with tempfile.TemporaryDirectory() as folder:
        write_log(Path(folder), spec, events)
        logs = Logs(rows := sample_of(DatasetConfig(folder), spec, Learnt(), 50_000), spec, GAMMA)
    observations = [spec.nest({key: rows[key][row] for key in rows}) for row in range(len(rows["step"]))]
    for setting in task.settings:
        torch.manual_seed(seed)
        chosen, began = torch.tensor([task.rule(each, setting) for each in observations]), time.process_time()
        found = to_the_end(estimate_value(logs, chosen, [CrossFit(logs) for _ in range(FITS)]))
        robust, seconds = found.doubly_robust, round(time.process_time() - began, 1)
        results.append(
            {"task": name, "rule": setting, "seed": seed, "truth": truth(name, setting), "seconds": seconds}
            | {"estimate": found.policy_value, "interval": [found.policy_value_low, found.policy_value_high]}
            | {"fitted": robust.fitted_value if robust else found.policy_value, "span": robust.span if robust else 0}
            | {key: getattr(found, key) for key in ("data_value", "verdict", "horizon")}
        )
    return results


def main() -> None:
    parser = parser_for("robust", __doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--jobs", type=int, default=1, help="processes, with one thread each")
    options = parser.parse_args()
    results = ResultFile(options)
    os.environ["OMP_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        trials = [pool.submit(estimate_rules, name, seed) for seed in options.seeds for name in options.tasks]
        for future in as_completed(trials):
            for result in future.result():
                results.add(result)

"""Checks estimates from logs against the truth from simulators, for rules from poor to good on two tasks.

    python -m benchmarks estimates --seeds 0 1 2 --output benchmarks/results/estimates.jsonl
    pip install d3rlpy && pip install --upgrade gymnasium    # d3rlpy pins an older one
    python -m benchmarks estimates --method d3rlpy

Each seed makes new logs. The truth is the rule's discounted return from the logs' first states. d3rlpy knows no
horizon, so its truth is played until the discount is spent.

    python -m benchmarks estimates --verdicts --seeds 0 1 2 3 --jobs 12 --output benchmarks/results/verdicts.jsonl

This trains and estimates on 40 tables in which no policy is better than the logged one, and on 24 with a real gain.
"""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed
from types import SimpleNamespace
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch

from benchmarks.result_file import ResultFile, parser_for
from benchmarks.verdicts import TABLES, judge
from examples.warehouse.inventory import Inventory, rule
from stampede.actors.evaluation import to_the_end
from stampede.datasets.config import DatasetConfig
from stampede.envs.spec import Spec
from stampede.estimation.estimate import FITS, CrossFit, estimate_value
from stampede.estimation.logs import Logs
from stampede.service.training.learnt import Learnt, sample_of

GAMMA, STEPS = 0.99, 20_000
_FOR_EVER = 700  # steps


def swing_up(observation: np.ndarray, strength: float) -> np.ndarray:
    """Pumps energy into the pendulum and catches it at the top, with that share of the motor's torque."""
    cos, sin, speed = np.moveaxis(observation, -1, 0)
    pump = np.where(speed < 0, -1, 1) * (15 - speed**2 / 2 - 15 * cos)
    torque = np.where(cos > 0.9, -10 * np.arctan2(sin, cos) - 2 * speed, pump)
    return np.clip(torque, -2 * strength, 2 * strength)[..., None].astype(np.float32)


def order_up_to(observation: np.ndarray, level: int) -> np.ndarray:
    return np.apply_along_axis(rule, -1, observation, level)


class Task(NamedTuple):
    make: Callable[[], gym.Env]
    length: int
    rule: Callable
    settings: list[float]  # of the rules that are estimated
    logged: Callable  # an action from an observation, a generator and the episode's number


def _careless_buyer(observation: np.ndarray, rng: np.random.Generator, _: int) -> int:
    return rng.integers(9) if rng.random() < 0.3 else rule(observation, 250)


def _shaky_hands(observation: np.ndarray, rng: np.random.Generator, episode: int) -> np.ndarray:
    return np.clip(swing_up(observation, (0.15, 0.4, 0.7, 1)[episode % 4]) + rng.normal(0, 0.5), -2, 2)


TASKS = {
    "inventory": Task(
        lambda: Inventory(days=10**6), 100, order_up_to, [150, 200, 250, 300, 350, 400, 450, 550], _careless_buyer
    ),
    "pendulum": Task(
        lambda: gym.make("Pendulum-v1").unwrapped,
        200,
        swing_up,
        [0.05, 0.1, 0.15, 0.2, 0.3, 0.45, 0.7, 1],
        _shaky_hands,
    ),
}


def make_log(task: Task, seed: int) -> dict[str, np.ndarray]:
    env, rng, steps = task.make(), np.random.default_rng(seed), []
    for episode in range(STEPS // task.length):
        observation = env.reset(seed=1000 * seed + episode)[0]
        for step in range(task.length):
            after, reward, *_ = env.step(action := task.logged(observation, rng, episode))
            steps.append((observation, action, reward, after, False, step == task.length - 1))
            observation = after
    keys = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
    return dict(zip(keys, map(np.array, zip(*steps, strict=True)), strict=True))


def truth(task: Task, act: Callable, seed: int, horizon: int) -> float:
    envs, total = [task.make() for _ in range(STEPS // task.length)], 0.0
    observations = [env.reset(seed=1000 * seed + episode)[0] for episode, env in enumerate(envs)]
    for env in envs:
        env.np_random = env.np_random.spawn(1)[0]  # the same first state, and other luck than the logs had
    for step in range(horizon):
        actions = act(np.array(observations))
        observations, rewards, *_ = zip(*(env.step(a) for env, a in zip(envs, actions, strict=True)), strict=True)
        total += GAMMA**step * np.mean(rewards)
    return float(total)


def by_stampede(task: Task, log: dict[str, np.ndarray], act: Callable) -> dict:
    env = task.make()
    spec = Spec(env.observation_space, env.action_space)
    with tempfile.NamedTemporaryFile(suffix=".npz") as file:
        np.savez(file.name, **log)
        logs = Logs(sample_of(DatasetConfig(file.name), spec, Learnt(), STEPS), spec, GAMMA)
    chosen = torch.tensor(act(logs.rows["observation"].numpy()))
    fits = [CrossFit(logs) for _ in range(FITS)]
    found = to_the_end(estimate_value(logs, chosen if spec.choices else chosen / 2, fits))
    kept = ("data_value", "verdict", "uncovered")
    interval = [found.policy_value_low, found.policy_value_high]
    return {"estimate": found.policy_value, "interval": interval, **{key: getattr(found, key) for key in kept}}


def by_d3rlpy(task: Task, log: dict[str, np.ndarray], act: Callable, updates: int = 30_000) -> dict:
    """Its default network, with its scalers. Its rate and target interval are not tuned."""
    import d3rlpy

    discrete, scalers = isinstance(task.make().action_space, gym.spaces.Discrete), d3rlpy.preprocessing
    data = d3rlpy.dataset.MDPDataset(*(log[key] for key in log if key != "next_observations"))
    mean, std, unit = log["observations"].mean(0), log["observations"].std(0), log["rewards"].std()
    config = d3rlpy.ope.FQEConfig(
        learning_rate=1e-3,
        gamma=GAMMA,
        target_update_interval=50,
        observation_scaler=scalers.StandardObservationScaler(mean, std, eps=0),
        reward_scaler=scalers.MultiplyRewardScaler(1 / unit),
    )

    def best_action(scaled: torch.Tensor) -> torch.Tensor:
        raw = scaled.numpy() * std + mean
        return torch.tensor(act(raw.round() if discrete else raw))

    policy = SimpleNamespace(impl=SimpleNamespace(predict_best_action=best_action))
    fqe = (d3rlpy.ope.DiscreteFQE if discrete else d3rlpy.ope.FQE)(policy, config)
    fqe.fit(data, updates, updates, logger_adapter=d3rlpy.logging.NoopAdapterFactory(), show_progress=False)
    first = log["observations"][:: task.length]
    return {"estimate": float(unit * fqe.predict_value(first, act(first)).mean())}


def estimate_rule(method: str, name: str, setting: float, seed: int) -> dict:
    task, ours = TASKS[name], method == "stampede"
    log, act = make_log(task, seed), lambda obs: task.rule(obs, setting)
    torch.manual_seed(seed)
    began = time.process_time()
    result = (by_stampede if ours else by_d3rlpy)(task, log, act)
    result |= {"seconds": round(time.process_time() - began, 1)}
    result |= {"truth": truth(task, act, seed, task.length if ours else _FOR_EVER)}
    return {"method": method, "task": name, "rule": setting, "seed": seed} | result


def main() -> None:
    parser = parser_for("estimates", __doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--method", choices=("stampede", "d3rlpy"), default="stampede")
    parser.add_argument("--verdicts", nargs="*", choices=TABLES, help="these tables in place of the rules, or all")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--jobs", type=int, default=1, help="processes, with one thread each")
    options = parser.parse_args()
    if options.verdicts is None:
        trials = [
            (estimate_rule, options.method, name, rule) for name in options.tasks for rule in TASKS[name].settings
        ]
    else:
        trials = [(judge, name) for name in options.verdicts or TABLES]
    results, spawn = ResultFile(options), multiprocessing.get_context("spawn")
    os.environ["OMP_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(options.jobs, spawn) as pool:
        for future in as_completed([pool.submit(*trial, seed) for seed in options.seeds for trial in trials]):
            results.add(future.result())

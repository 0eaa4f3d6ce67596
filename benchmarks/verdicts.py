"""Tables from a small simulator, on which IQL is trained and estimated as a user would do it."""

import contextlib
import dataclasses
import io
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import stampede

_GAMMA = 0.99


@dataclasses.dataclass(frozen=True)
class Table:
    episodes: int
    length: int = 1
    features: int = 8
    box: bool = False
    flags: bool = False  # whether the first state's features are 0 or 1, so that equal rows occur by chance
    signal: float = 0  # how much the state adds to the reward, in deviations of the noise
    bias: float = 0  # how strongly the logged actions follow the state; at infinity they are the best ones
    noise: str = "normal"  # or `skewed`, `rare` or `coin`
    hazard: float = 0  # about the chance that a step terminates
    effect: float = 0  # what the best action adds to the reward
    delayed: bool = False  # whether it adds that to the next reward, by way of the state

    @property
    def has_gain(self) -> bool:
        return self.effect > 0 and self.bias < np.inf


TABLES = {
    "noise": Table(2000),
    "small": Table(150, features=3),
    "amounts": Table(3000, box=True, signal=1, bias=1),
    "biased": Table(20_000, signal=3, bias=2),
    "skewed": Table(4000, noise="skewed"),
    "rare": Table(5000, features=4, noise="rare", bias=1),
    "flags": Table(2000, flags=True, noise="coin"),
    "long": Table(500, 60, signal=2, bias=1),
    "few": Table(24, 100, features=3, box=True, signal=1),
    "churn": Table(600, 20, features=4, signal=1, bias=1, hazard=0.08),
    "optimal": Table(200, 10, features=4, signal=1, bias=np.inf, effect=1),
    "gain": Table(2000, effect=1),
    "gain, amounts": Table(3000, features=4, box=True, signal=1, effect=2),
    "gain, biased": Table(20_000, signal=3, bias=1, effect=1),
    "gain, delayed": Table(300, 20, features=4, signal=1, effect=1, delayed=True),
    "gain, few": Table(24, 100, features=3, box=True, effect=2),
    "gain, churn": Table(600, 20, features=4, signal=1, hazard=0.08, effect=1),
}


def logged_actions(table: Table, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    if table.bias == np.inf:
        return best_actions(table, x)
    if table.box:
        return (0.3 * table.bias * np.tanh(x[:, 1]) + rng.uniform(-1, 1, len(x))).round(3)
    return (table.bias * x[:, 1:2] * [-1, 0, 1] + rng.gumbel(size=(len(x), 3))).argmax(1)


def best_actions(table: Table, x: np.ndarray) -> np.ndarray:
    return 0.7 * np.tanh(x[:, 0]) if table.box else np.digitize(x[:, 0], [-0.4, 0.4])


def play(table: Table, act: Callable, rng: np.random.Generator) -> np.ndarray:
    """Rows of episode, step, features, action, reward and terminal. The last feature holds a delayed effect."""
    ids, x, rows = np.arange(table.episodes), rng.normal(size=(table.episodes, table.features)).round(3), []
    x = (x > 0).astype(float) if table.flags else x
    for step in range(table.length):
        action, count = act(x), len(x)
        earned = table.effect * (1 - np.abs(action - best_actions(table, x)).clip(max=1))
        noise = {
            "normal": rng.normal(size=count),
            "skewed": rng.lognormal(0, 1.5, count),
            "rare": rng.random(count) < 0.03,
            "coin": rng.random(count) < 0.5,
        }
        state = table.signal * (np.sin(2 * x[:, 1]) + x[:, 1] * x[:, 2] / 2)
        reward = 100 + 30 * (state + noise[table.noise] + (x[:, -1] if table.delayed else earned))
        ends = (rng.random(count) < table.hazard * (1 + np.tanh(x[:, 1]))) | (table.length == 1)
        rows.append(np.c_[ids, np.full(count, step), x, action, reward, ends])
        x = 0.8 * x + 0.6 * rng.normal(size=x.shape)
        if table.delayed:
            x[:, -1] = earned
        ids, x = ids[~ends], x[~ends].round(3)
    return np.concatenate(rows)


def value_of(table: Table, act: Callable) -> float:
    many = dataclasses.replace(table, episodes=100_000 // table.length)
    rows = play(many, act, np.random.default_rng(10**6))
    return float((_GAMMA ** rows[:, 1] * rows[:, -2]).sum() / many.episodes)


def judge(name: str, seed: int, updates: int = 3000) -> dict:
    """With an odd seed, the table has grown to three times its episodes when it is estimated."""
    table, rng = TABLES[name], np.random.default_rng([seed, *name.encode()])
    rows = play(dataclasses.replace(table, episodes=3 * table.episodes), lambda x: logged_actions(table, x, rng), rng)
    features = [f"x{index}" for index in range(table.features)]
    columns = {"episode": "id", "time": "step", "observations": features, "action": "action", "reward": "reward"}
    settings = {f"dataset.columns.{key}": value for key, value in (columns | {"terminal": "end"}).items()}
    settings |= {"run.backend": "local", "wandb.mode": "disabled", "learner.device": "cpu", "eval.every_seconds": 1e9}
    header = ",".join(["id", "step", *features, "action", "reward", "end"])
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        path, run = Path(folder, "logs.csv"), Path(folder, "run")
        np.savetxt(path, rows[rows[:, 0] < table.episodes], "%.8g", ",", header=header, comments="")
        stampede.train("iql", settings | {"dataset.path": path, "run.dir": run, "run.updates": updates, "seed": seed})
        if seed % 2:
            np.savetxt(path, rows, "%.8g", ",", header=header, comments="")
        began = time.process_time()
        found, player = stampede.estimate(run), stampede.load_policy(run)
        seconds = round(time.process_time() - began, 1)
    logged = value_of(table, lambda x: logged_actions(table, x, rng))
    truth = value_of(table, lambda x: np.ravel(player.act(x))) - logged if table.effect else 0
    gains = [
        value - found.data_value for value in (found.policy_value_low, found.policy_value, found.policy_value_high)
    ]
    kept = {key: getattr(found, key) for key in ("verdict", "uncovered", "episodes", "warnings")}
    about = {"table": name, "seed": seed, "has_gain": table.has_gain, "true_gain": truth}
    return about | {"gain": gains[1], "interval": gains[::2], "seconds": seconds} | kept

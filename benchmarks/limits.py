"""Trains with limits on tasks whose optimum is known, and plays the best policy on 500 new episodes.

python -m benchmarks limits ppo Offers Fuel Cart --seeds 0 1 2 --set run.steps=300000
"""

import math
import tempfile
import time

import gymnasium as gym
import numpy as np

import stampede
from benchmarks.result_file import ResultFile, parser_for

STEPS = 100  # in an episode


class Task(gym.Env):
    """It shows a number `x` that is drawn from 0 to 1 at each step, and a `speed`."""

    observation_space = gym.spaces.Box(-1, 1, (2,))
    action_space = gym.spaces.Box(0, 1, (1,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.speed = 0, 0.0
        return self.observe(), {}

    def step(self, action):
        reward, info = self.outcome(*np.ravel(action).tolist())
        self.steps += 1
        return self.observe(), reward, bool(info.get("crash")), self.steps == STEPS, info

    def observe(self):
        self.x = self.np_random.random()
        return np.array([self.x, self.speed], np.float32)


class Offers(Task):
    """An offer that is worth x takes an hour. The best rule accepts those above 0.7."""

    action_space = gym.spaces.Discrete(2)
    limits, optimum = {"hours": 30}, STEPS * (1 - 0.7**2) / 2

    def outcome(self, accepted):
        return accepted * self.x, {"hours": accepted}


class Fuel(Task):
    """Effort pays x, and burns its square. The best effort is x / 2. Exploring burns more than greedy play."""

    limits, optimum = {"grams": 1000 * STEPS / 12}, STEPS / 6

    def outcome(self, effort):
        return effort * self.x, {"grams": 1000 * effort**2}


class Cart(Task):
    """Speed follows the throttle slowly. It pays, and wears by its square. No policy beats a constant speed of 0.3."""

    limits, optimum = {"wear": 1e-3 * STEPS * 0.3**2}, 50 * STEPS * 0.3

    def outcome(self, throttle):
        self.speed += 0.2 * (throttle - self.speed)
        return 50 * self.speed, {"wear": 1e-3 * self.speed**2}


class Plant(Task):
    """Two machines under three limits, of which one does not bind. The best outputs are 0.2 and 0.6."""

    action_space = gym.spaces.Box(0, 1, (2,))
    limits, optimum = {"power": STEPS * 0.4, "smoke": STEPS * 0.2**2, "noise": STEPS * 2}, STEPS * 0.8

    def outcome(self, first, second):
        return first + second, {"power": first**2 + second**2, "smoke": first**2, "noise": second}


class Linear(Task):
    """Pay and cost are the same, so at the right multiplier every policy is as good as any other."""

    limits, optimum = {"cost": 30}, 30

    def outcome(self, effort):
        return effort, {"cost": effort}


class Risk(Task):
    """Speed pays, and risks a crash, which ends the episode. The best speed is about constant."""

    hazard = 1 - 0.8 ** (1 / STEPS)
    limits, optimum = {"crash": 0.2}, math.sqrt(hazard / 0.01) * 0.2 / hazard

    def outcome(self, speed):
        return speed, {"crash": self.np_random.random() < 0.01 * speed**2}


def measure(preset, name, seed, settings):
    task = globals()[name]
    with tempfile.TemporaryDirectory() as folder:
        given = [f"constraints.{key}={limit}" for key, limit in task.limits.items()]
        given += [f"env.factory=benchmarks.limits:{name}", f"seed={seed}", f"run.dir={folder}", "wandb.mode=disabled"]
        began, summary = time.monotonic(), stampede.train(preset, [*given, "run.backend=local", *settings])
        if summary.interrupted:
            raise KeyboardInterrupt
        seconds, score = time.monotonic() - began, stampede.evaluate(folder, episodes=500)
    return {
        "preset": preset,
        "task": name,
        "seed": seed,
        "settings": settings,
        "steps": summary.env_steps,
        "seconds": round(seconds),
        "kept": not summary.best.excess,
        "share_of_optimum": round(score.return_mean / task.optimum, 3),
        "share_of_limit": {key: round(cost / task.limits[key], 3) for key, cost in score.costs.items()},
    }


def main():
    parser = parser_for("limits", __doc__)
    parser.add_argument("preset")
    parser.add_argument("tasks", nargs="+", choices=[task.__name__ for task in Task.__subclasses__()])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    results = ResultFile(options)
    for seed in options.seeds:
        for name in options.tasks:
            results.add(measure(options.preset, name, seed, options.set))

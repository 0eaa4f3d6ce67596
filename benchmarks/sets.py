"""The steps until a dispatcher earns 99% of a greedy rule's return, with a set encoder and with a flat network.

    python -m benchmarks sets --presets ppo dqn --seeds 0 1 2 --output benchmarks/results/sets.jsonl

The rule takes the job that pays most for each unit of time. Both networks see padded arrays with up to 20 jobs, get an
action mask, and have the preset's budget. Each evaluation has 200 episodes, which the rule plays too. The policy that
first reaches 99% then plays 500 fresh episodes, and with a set encoder also 500 with up to 30 jobs.
"""

import copy
import itertools
import tempfile
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import stampede
from benchmarks.result_file import ResultFile, parser_for
from stampede.service.files.folder import RunFolder
from stampede.service.files.metrics_file import MetricsReader

_SHIFT, _WANTED = 60, 0.99
_EVALUATE_EVERY = {"set": 2016, "flat": 10_080}  # steps


class Dispatch(gym.Env):
    """One machine works through a shift. A job has a duration, a pay, and a time after which it is withdrawn.

    If it is `compared`, the last info has the episode's return as a `share` of the rule's on the same jobs.
    """

    def __init__(self, jobs=20, compared=False):
        self.most, self.compared, self.action_space = jobs, compared, spaces.Discrete(jobs)
        self.observation_space = spaces.Dict(
            jobs=spaces.Box(0, 50, (jobs, 3)), present=spaces.MultiBinary(jobs), time_left=spaces.Box(0, _SHIFT, (1,))
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rng = self.np_random
        self.coming = rng.uniform([1, 1, 1], [5, 10, 30], (10 * self.most, 3))
        self.arrivals = rng.exponential(20 / self.most, len(self.coming)).cumsum()
        self.time, self.earned, self.arrived = 0.0, 0.0, rng.integers(2, self.most + 1)
        self.jobs, self.arrivals = self.coming[: self.arrived], self.arrivals - self.arrivals[self.arrived - 1]
        self.by_rule = copy.copy(self).follow_rule() if self.compared else None
        return self.observed()

    def step(self, action):
        reward = self.work(action)
        observation, info = self.observed()
        info |= {"share": self.earned / self.by_rule} if self.compared else {}
        return observation, reward, self.time >= _SHIFT, False, info

    def work(self, job):
        duration, pay, _ = self.jobs[job]
        reward = pay * min(1, (_SHIFT - self.time) / duration)
        self.time, self.earned = self.time + duration, self.earned + reward
        waiting = np.delete(self.jobs, job, 0) - [0, 0, duration]
        first, self.arrived = self.arrived, max(self.arrived + 1, np.searchsorted(self.arrivals, self.time))
        self.jobs = np.concatenate([waiting[waiting[:, 2] > 0], self.coming[first : self.arrived]])[: self.most]
        return reward

    def follow_rule(self):
        while self.time < _SHIFT:
            self.work((self.jobs[:, 1] / self.jobs[:, 0]).argmax())
        return self.earned

    def observed(self):
        jobs, present = np.zeros((self.most, 3), np.float32), np.int8(np.arange(self.most) < len(self.jobs))
        jobs[: len(self.jobs)] = self.jobs
        time_left = np.float32([max(0, _SHIFT - self.time)])
        return {"jobs": jobs, "present": present, "time_left": time_left}, {"action_mask": present}


def measure(preset: str, network: str, seed: int, more: list[str], folder: str) -> dict:
    settings = {"env.factory": f"{__name__}:Dispatch", "seed": seed, "run.dir": folder, "run.backend": "local"}
    settings |= {"wandb.mode": "disabled", "learner.device": "cpu", "actors.device": "cpu", "eval.device": "cpu"}
    settings |= {"eval.episodes": 200, "eval.envs": 50, "eval.every_steps": _EVALUATE_EVERY[network]}
    settings |= {"eval.env_kwargs": {"compared": True}, "eval.objective": "info/share", "run.target_objective": _WANTED}
    settings |= {"model.vectors": ["observation.jobs"]} if network == "flat" else {}
    began = time.monotonic()
    summary = stampede.train(preset, settings | dict(word.split("=") for word in more))
    result = {"preset": " ".join([preset, *more]), "network": network, "seed": seed, "steps": summary.env_steps}
    result |= {"seconds": round(time.monotonic() - began, 1)}
    curve = [
        (row["eval/policy_steps"], row["eval/info/share"])
        for row in MetricsReader(RunFolder(folder)).rows_with("eval/info/share")
    ]
    result |= {"steps_to_rule": next((steps for steps, share in curve if share >= _WANTED), None)}
    for jobs in (20, 30) if network == "set" else (20,):
        score = stampede.evaluate(folder, 500, overrides={"env.kwargs.jobs": jobs})
        result[f"share_with_{jobs}"] = round(score.value_of("info/share"), 4)
    return result | {"curve": [(steps, round(share, 3)) for steps, share in curve]}


def main() -> None:
    parser = parser_for("sets", __doc__)
    parser.add_argument("--presets", nargs="+", default=["ppo"], help="each may be followed by settings, in quotes")
    parser.add_argument("--networks", nargs="+", default=["set", "flat"], choices=["set", "flat"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    options = parser.parse_args()
    results = ResultFile(options)
    for words, seed, network in itertools.product(options.presets, options.seeds, options.networks):
        preset, *more = words.split()
        with tempfile.TemporaryDirectory() as folder:
            results.add(measure(preset, network, seed, more, f"{folder}/run"))

"""The steps until a dispatcher earns 99% of a greedy rule's return, with a set encoder and with a flat network.

    python -m benchmarks sets --presets ppo dqn --seeds 0 1 2 --output benchmarks/results/sets.jsonl

The rule takes the job that pays most for each unit of time. Both networks see padded arrays and get an action mask, and
are evaluated on the same 200 episodes as the rule. The set's best policy then plays fresh episodes with up to 30 jobs.
"""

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

_SHIFT, _EPISODES = 60, 200


class Dispatch(gym.Env):
    """One machine works through a shift. A job has a duration, a pay, and a time after which it is withdrawn.

    With `by_rule`, it ignores the actions and follows the greedy rule, so that an evaluation scores the rule.
    """

    def __init__(self, jobs=20, by_rule=False):
        self.most, self.by_rule, self.action_space = jobs, by_rule, spaces.Discrete(jobs)
        self.observation_space = spaces.Dict(
            jobs=spaces.Box(0, 50, (jobs, 3)), present=spaces.MultiBinary(jobs), time_left=spaces.Box(0, _SHIFT, (1,))
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.jobs = 0.0, self._new(self.np_random.integers(2, self.most + 1))
        return self._observed()

    def step(self, action):
        action = (self.jobs[:, 1] / self.jobs[:, 0]).argmax() if self.by_rule else action
        duration, pay, _ = self.jobs[action]
        reward = pay * min(1, (_SHIFT - self.time) / duration)
        self.time += duration
        waiting = np.delete(self.jobs, action, 0) - [0, 0, duration]
        arrivals = self._new(max(1, self.np_random.poisson(duration * self.most / 20)))
        self.jobs = np.concatenate([waiting[waiting[:, 2] > 0], arrivals])[: self.most]
        observation, info = self._observed()
        return observation, reward, self.time >= _SHIFT, False, info

    def _new(self, count):
        return self.np_random.uniform([1, 1, 1], [5, 10, 30], (count, 3))

    def _observed(self):
        jobs, present = np.zeros((self.most, 3), np.float32), np.int8(np.arange(self.most) < len(self.jobs))
        jobs[: len(self.jobs)] = self.jobs
        time_left = np.float32([max(0, _SHIFT - self.time)])
        return {"jobs": jobs, "present": present, "time_left": time_left}, {"action_mask": present}


def measure(preset: str, network: str, seed: int, steps: int, folder: str) -> dict:
    def score(jobs: int, by_rule: bool, episodes: int) -> float:
        overrides = {"env.kwargs": {"jobs": jobs, "by_rule": by_rule}}
        return stampede.evaluate(folder, episodes, overrides=overrides).return_mean

    settings = {"env.factory": f"{__name__}:Dispatch", "seed": seed, "run.steps": steps, "run.dir": folder}
    settings |= {"run.backend": "local", "wandb.mode": "disabled", "learner.device": "cpu", "actors.device": "cpu"}
    settings |= {"eval.episodes": _EPISODES, "eval.envs": 50, "eval.every_steps": steps // 20}
    settings |= {"model.vectors": ["observation.jobs"]} if network == "flat" else {}
    # A run of a moment whose evaluations follow the rule meets the same episodes as the real one.
    by_rule = {"eval.env_kwargs": {"by_rule": True}, "run.dir": f"{folder}-rule", "run.steps": 4096}
    rule, began = stampede.train(preset, settings | by_rule | {"eval.every_steps": 4096}).eval_return, time.monotonic()
    stampede.train(preset, settings)
    seconds = time.monotonic() - began
    rows = MetricsReader(RunFolder(folder)).rows_with("eval/return_mean")
    curve = [(row["env_steps"], round(row["eval/return_mean"] / rule, 4)) for row in rows]
    result = {"preset": preset, "network": network, "seed": seed, "steps": steps, "seconds": seconds, "curve": curve}
    result |= {"steps_to_rule": next((at for at, share in curve if share >= 1), None)}
    sizes = (20, 30) if network == "set" else (20,)
    return result | {f"share_with_{jobs}": score(jobs, False, 500) / score(jobs, True, 500) for jobs in sizes}


def main() -> None:
    parser = parser_for("sets", __doc__)
    parser.add_argument("--presets", nargs="+", default=["ppo"])
    parser.add_argument("--networks", nargs="+", default=["set", "flat"], choices=["set", "flat"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--steps", type=int, default=200_000)
    options = parser.parse_args()
    results = ResultFile(options)
    for preset, seed, network in itertools.product(options.presets, options.seeds, options.networks):
        with tempfile.TemporaryDirectory() as folder:
            results.add(measure(preset, network, seed, options.steps, f"{folder}/run"))

"""The rate of an off-policy preset's update alone, on dummy steps, and the kernels that it launches on a GPU.

python -m benchmarks updates flash-sac env.id=Humanoid-v5 --kernels 20
"""

import time
from collections import Counter

import numpy as np
import torch
from filelock import FileLock

from benchmarks.result_file import ResultFile, parser_for
from stampede.learner.learner import Learner
from stampede.replay.messages import NewSteps
from stampede.service.config.load import load_config
from stampede.service.training.placement import Resources
from stampede.service.training.plan import plan_run
from stampede.service.training.task import inspect_task

_BLOCK = 128  # updates


def rate(learner: Learner, seconds: float) -> float:
    began, before = time.monotonic(), learner.updates
    while time.monotonic() < began + seconds:
        learner.learn(NewSteps(0, _BLOCK))
    return (learner.updates - before) / (time.monotonic() - began)


def kernels(learner: Learner) -> tuple[Counter[str], Counter[str]]:
    """For each kernel's name, its launches and its microseconds in one update."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        learner.learn(NewSteps(0, _BLOCK))
    launches, microseconds = Counter(), Counter()
    for event in profile.key_averages():
        if event.self_device_time_total:
            launches[event.key] += event.count / _BLOCK
            microseconds[event.key] += event.self_device_time_total / _BLOCK
    return launches, microseconds


def main() -> None:
    parser = parser_for("updates", __doc__)
    parser.add_argument("preset")
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--kernels", type=int, default=0, help="how many of the slowest to print")
    results = ResultFile(options := parser.parse_args())
    config, began = load_config(options.preset, ["learner.compile=true", *options.settings]), time.monotonic()
    learner = Learner(plan_run(config, inspect_task(config), Resources(16, torch.cuda.device_count(), 1e12)).learner)
    result = {"preset": options.preset, "settings": options.settings, "start_seconds": round(time.monotonic() - began)}
    learner.iterator.warmup(learner.policy, np.random.default_rng(0), None)
    with FileLock(options.output.with_suffix(".lock")):  # several may compile at once, but are timed in turn
        learner.learn(NewSteps(0, _BLOCK))
        result["updates_per_second"] = round(rate(learner, options.seconds))
        if torch.cuda.is_initialized():
            launches, microseconds = kernels(learner)
            result |= {"kernels": round(launches.total()), "kernel_microseconds": round(microseconds.total())}
            for name, spent in microseconds.most_common(options.kernels):
                print(f"{spent:6.1f} us {launches[name]:5.1f} x {name:.150}")
    results.add(result)

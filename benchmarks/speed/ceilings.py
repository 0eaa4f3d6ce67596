"""What the hardware allows: `environments` alone with random actions, or the captured `update` alone on one batch.

python -m benchmarks.speed.ceilings environments|update WORKLOAD FOLDER
"""

import itertools
import multiprocessing
import sys
import time
from multiprocessing.sharedctypes import Synchronized
from multiprocessing.synchronize import Barrier

import numpy as np
import torch
from gymnasium.vector import SyncVectorEnv

from benchmarks.speed.meter import Meter, assignment
from benchmarks.speed.workloads import Workload
from stampede.capture.graph import Captured, Speedups
from stampede.envs.source import EnvSource
from stampede.learner.learner import Learner
from stampede.service.config.load import load_config
from stampede.service.launchers.cluster import machine
from stampede.service.training.plan import Plan, plan_run
from stampede.service.training.task import inspect_task


def environments(plan: Plan, _: Workload, meter: Meter) -> None:
    """As many processes and environments as Stampede's actors have."""
    actors, steps = plan.config.actors, multiprocessing.Value("q")
    made = multiprocessing.Barrier(actors.count)
    for _ in range(actors.count):
        multiprocessing.get_context("fork").Process(target=_play, args=(plan.source, actors.envs, made, steps)).start()
    while True:
        time.sleep(0.1)
        meter.count(steps.value, updates=steps.value > 0)  # a measurement begins at the first update


def update(plan: Plan, workload: Workload, meter: Meter) -> None:
    """Counts the steps that its updates would be enough for."""
    learner, device = Learner(plan.learner), torch.device(plan.config.learner.device)
    plain, speedups = Speedups("learner"), Speedups.on(device, "learner", compile=True, capture=True)
    learner.iterator.warmup(learner.policy, np.random.default_rng(0), lambda *f: Captured(*f, {}, learner.state, plain))
    batch = learner.iterator.draw()
    captured = Captured("update", lambda _: learner.update(batch).metrics, {}, learner.state, speedups)
    block = 200 if device.type == "cuda" else 10  # between reads
    for updates in itertools.count(block, block):
        for _ in range(block):
            metrics = captured.replay()
        metrics["loss"].item()
        meter.count(workload.samples_per_step and updates * workload.batch_size / workload.samples_per_step, updates)


def _play(source: EnvSource, count: int, made: Barrier, steps: Synchronized) -> None:
    envs = source.make_native(count) or SyncVectorEnv([source.make] * count, copy=False)
    envs.reset()
    made.wait()
    for actions in itertools.cycle([envs.action_space.sample() for _ in range(101)]):
        envs.step(actions)
        with steps.get_lock():
            steps.value += count


if __name__ == "__main__":
    ceiling = {"environments": environments, "update": update}[sys.argv.pop(1)]
    workload, meter, options = assignment()
    preset, *settings = workload.words()
    config = load_config(preset, [*settings, "learner.compile=true", *options.settings])
    ceiling(plan_run(config, inspect_task(config), machine()), workload, meter)

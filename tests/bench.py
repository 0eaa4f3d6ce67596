"""A run's parts in one process, called in turn, so that a test can look inside them."""

import dataclasses
from unittest import mock

import torch

from actors.capture.graph import Speedups
from actors.chunks import DATASET, Chunk
from learner.learner import Learner
from service.config.load import load_config, to_yaml
from service.files.folder import RunFolder
from service.files.policy_file import PolicyFile
from service.placement import Resources
from service.plan import plan_run
from service.task import inspect_task

SMALL = {
    "model.hidden": [16],
    "actors.count": 1,
    "actors.envs": 4,
    "actors.chunk": 16,
    "replay.capacity": 20_000,
    "replay.warmup": 50,
    "replay.samples_per_insert": 4,
    "replay.slack": 1024,
    "learner.batch_size": 16,
    "learner.publish_every": 1,
    "learner.tf32": False,
}


def plan_for(preset="dqn-cartpole", env=None, kwargs=None, device="cpu", **overrides):
    """`env` names a class in tests.envs; overrides have `__` for each dot."""
    settings = SMALL | {"actors.device": str(device), "learner.device": str(device)}
    if preset == "dqn-cartpole":
        settings |= {"algorithm.gamma": 0.99, "algorithm.n_step": 5, "algorithm.huber": 1}
    if env:
        settings |= {"env.factory": f"tests.envs:{env}", "env.kwargs": kwargs or {}}
    config = load_config(preset, settings | {key.replace("__", "."): value for key, value in overrides.items()})
    return plan_run(config, inspect_task(config), Resources(cpus=64, gpus=1, memory=1e12))


def with_speedups(speedups):
    """Has every role that is built inside use `speedups`, whatever its device."""
    if speedups is None:
        return mock.patch.object(Speedups, "on", Speedups.on)
    return mock.patch.object(Speedups, "on", lambda _, section, *__: dataclasses.replace(speedups, section=section))


def learner_for(plan, speedups=None):
    with with_speedups(speedups):
        return Learner(plan.learner)


def collector_for(plan, speedups=None, index=0):
    with with_speedups(speedups):
        return plan.make_collector(index)()


class Bench:
    def __init__(self, plan, speedups=None, saved=None, pieces=()):
        """Goes on from a `saved` learner and the `pieces` of a table, if there are any."""
        self.plan = plan
        self.learner = learner_for(plan, speedups)
        self.collectors = [collector_for(plan, speedups, index) for index in range(plan.config.actors.count)]
        self.store = plan.make_store()()
        for rows in plan.dataset.pieces if plan.dataset else ():
            self.store.insert(Chunk(DATASET, 0, 0, rows))
        for piece in pieces:
            self.store.restore(piece)
        if saved:
            self.learner.load(saved)
        self.store.serve(self.learner.standing)
        self.weights = self.learner.publish()
        if self.learner.feed.mirrored:
            self.learner.learn(self.store.take())  # the table's index, which ends the rehearsal

    def collect(self):
        for collector in self.collectors:
            collector.acting.load(self.weights)
            self.store.insert(collector.collect())

    def learn(self):
        while not self.learner.finished and (delivery := self.store.take()):
            self.learner.learn(delivery)
            if feedback := self.learner.feed.feedback():
                self.store.give_back(feedback)
            if self.learner.has_news:
                self.weights = self.learner.publish()

    def run(self, rounds):
        for _ in range(rounds):
            self.collect()
            self.learn()
        return self


def state_of(module):
    return {name: tensor.detach().clone() for name, tensor in module.state_dict().items()}


def assert_same_state(actual, expected, **tolerance):
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerance or {"rtol": 0, "atol": 0})


def saved_run(path, *args, **overrides):
    bench = Bench(plan_for(*args, run__dir=str(path), **overrides)).run(2)
    folder = RunFolder(path)
    folder.write("config.yaml", to_yaml(bench.plan.config).encode())
    PolicyFile(bench.weights, bench.plan.spec).write(folder, "latest")
    return bench, folder

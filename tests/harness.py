"""Small runs in the test's own process, so that it can look inside them."""

import dataclasses
from types import SimpleNamespace
from unittest import mock

import torch

import stampede
from stampede.actors.replay_actor import ReplayActor
from stampede.actors.report import Report
from stampede.actors.worker import Worker
from stampede.capture.graph import Speedups
from stampede.learner.learner import Learner
from stampede.learner.worker import LearnerWorker
from stampede.policies.weights import Weights
from stampede.replay.messages import Idle
from stampede.service.config.load import load_config, to_yaml
from stampede.service.dashboard.display import Display
from stampede.service.files.folder import RunFolder
from stampede.service.files.metrics_file import MetricsReader
from stampede.service.files.policy_file import PolicyFile
from stampede.service.launchers.local import LocalLauncher
from stampede.service.supervision.group import WorkerGroup
from stampede.service.training.placement import Resources
from stampede.service.training.plan import plan_run
from stampede.service.training.task import inspect_task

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
    "eval.envs": 2,
}


def plan_for(preset="dqn-cartpole", env=None, kwargs=None, device="cpu", **overrides):
    """`env` names a class in tests.envs; overrides have `__` for each dot."""
    settings = SMALL | {f"{role}.device": str(device) for role in ("actors", "learner", "eval")}
    if str(device) == "cuda":  # a test is too short to compile later
        settings |= {"learner.compile": True, "actors.compile": True}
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
    return mock.patch.object(
        Speedups, "on", lambda _, section, *__, **___: dataclasses.replace(speedups, section=section)
    )


def learner_for(plan, speedups=None):
    with with_speedups(speedups):
        return Learner(plan.learner)


def by_time(chunk):
    """A chunk's rows as [time, lane, ...]. Its lanes must have moved together."""
    width = len(set(chunk.lanes))
    return {key: rows.reshape(-1, width, *rows.shape[1:]) for key, rows in chunk.rows.items()} if width else chunk.rows


def mean_of(name, totals):
    return totals[name][0] / totals[name][1]


def ended_episodes(envs):
    return envs.episodes(envs.by_env(envs.ended)[:, 0])


def collector_for(plan, speedups=None, index=0):
    with with_speedups(speedups):
        make = plan.make_collector(index)
        return make(Learner(plan.learner).policy) if plan.colocated else make()


class LocalRun:
    """A run's real roles on the local launcher, with the test in the supervisor's place: it hands out the turns."""

    def __init__(self, plan, speedups=None, saved=None, pieces=(), plays_ahead=False, read_replay=None):
        """Goes on from a `saved` learner and the `pieces` of a buffer. With `plays_ahead`, actors behave as on Ray."""
        self.plan, self._speedups = plan, speedups
        plan.config.run.backend = "ray" if plays_ahead else "local"
        self.checkpoints = SimpleNamespace(saved=saved, read_replay=read_replay or (lambda *_: iter(pieces)))
        self.group = WorkerGroup(plan, LocalLauncher(), self.checkpoints, Display())
        self.metrics = {}  # the learner's latest
        self._get_ready()

    @property
    def learner(self):
        return self.group.learner.process.role.learner

    @property
    def collectors(self):
        return [actor.process.role.collector for actor in self.group.actors]

    @property
    def server(self):
        return self.group.replay.process.role

    @property
    def store(self):
        return self.server.store

    @property
    def weights(self):
        """The newest that actors can get."""
        weights = self.server.parameters.published.weights
        return weights if isinstance(weights, Weights) else weights.result(0)

    def collect(self):
        """Each actor that gets a permit plays one chunk."""
        playing = self.group.actors
        while playing:
            playing = [
                actor for actor, report in zip(playing, self.take_turns(playing), strict=True) if report.mid_chunk
            ]

    def learn(self):
        """Until the learner has nothing left to do. Its first message may be an old one."""
        with mock.patch.object(self.learner, "start_block", wraps=self.learner.start_block) as learn:
            while not (self.learner.finished or (learn.call_count > 1 and type(learn.call_args.args[0]) is Idle)):
                (progress,) = self.take_turns([self.group.learner])
                self.metrics |= progress.report.metrics
                self.progress = dataclasses.replace(progress, report=Report(progress.report.effort, self.metrics))

    def run(self, rounds):
        for _ in range(rounds):
            self.collect()
            self.learn()
        return self

    def save(self):
        return self.group.learner.process.call(LearnerWorker.save).result(0)

    def replace(self, role):
        """Kills a role, and waits for its successor."""
        role.process.kill()
        role.expect(role.process.call(Worker.close if isinstance(role.process.role, Worker) else ReplayActor.report))
        self.group.poll()
        self._get_ready(actors_are_new=role in (self.group.replay, *self.group.shards))

    def _get_ready(self, actors_are_new=True):
        with with_speedups(self._speedups):
            while not all(role.ready for role in self.group.roles):
                self.group.poll()
        if self.plan.colocated:
            return
        self.take_turns([self.group.learner])  # it attaches
        if self.learner.iterator.mirrored:
            self.take_turns([self.group.learner])  # the table's index, which ends the warm-up
        if actors_are_new:
            self.collect()  # they ask for their first permits

    def take_turns(self, roles):
        processes = [role.process for role in roles]
        futures = [role.process.call(type(role.process.role).work, *self._peers(role)) for role in roles]
        self.group.launcher.take_turns(processes)
        return [future.result(0) for future in futures]

    def _peers(self, role):
        group = self.group
        shards = group.shards_of_learner() if role is group.learner else group.shards_of_actor(group.actors.index(role))
        return group.replay.process, shards


def state_of(module):
    return {name: tensor.detach().clone() for name, tensor in module.state_dict().items()}


def assert_same_state(actual, expected, **tolerance):
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerance or {"rtol": 0, "atol": 0})


def assert_captured_offline_updates_equal_eager_ones(plan, capturing):
    eager, captured = LocalRun(plan, Speedups("learner")), LocalRun(plan, capturing).learner
    for _ in range(3):  # the dataset's index and rows, then a block
        message = eager.store.take()
        for learner in (eager.learner, captured):
            torch.manual_seed(1)
            learner.learn(message)
    assert captured.algorithm.optimizer.steps == 32
    assert_same_state(state_of(captured.state), state_of(eager.learner.state), rtol=1e-3, atol=1e-4)


def saved_run(path, *args, **overrides):
    run = LocalRun(plan_for(*args, run__dir=str(path), **overrides)).run(2)
    folder = RunFolder(path)
    folder.write("config.yaml", to_yaml(run.plan.config).encode())
    PolicyFile(run.weights, run.plan.spec).write(folder, "latest")
    return run, folder


def train_briefly(folder, preset="dqn-cartpole", env="Dial", callbacks=(), **overrides):
    """A whole run on the local backend, with a row of metrics for each poll. `env` and overrides are `plan_for`'s."""
    settings = SMALL | {"run.backend": "local", "run.dir": folder, "wandb.mode": "disabled", "run.log_seconds": 1e-6}
    settings |= {"run.steps": 600, "run.target_return": None, "eval.episodes": 4}
    settings |= {"env.factory": f"tests.envs:{env}"} if env else {}
    settings |= {key.replace("__", "."): value for key, value in overrides.items()}
    return stampede.train(preset, {key: value for key, value in settings.items() if value is not ...}, callbacks)


def logged(folder, key):
    return [row[key] for row in MetricsReader(RunFolder(folder)).rows_with(key)]

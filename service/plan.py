"""Everything about a run that can be decided, and refused, before any role starts."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from actors.chunks import layout_of, row_bytes
from actors.collector import ActorsConfig, Collector
from actors.envs.source import EnvSource
from actors.envs.spec import Spec
from actors.errors import BadInput
from actors.evaluation import EvalConfig, Evaluation
from actors.policies.base import Policy
from actors.replay.buffer import TablePlan
from learner.budget import Budget
from learner.learner import LearnerPlan
from learner.rollout import RolloutPlan, Rollouts
from service import placement
from service.config.schema import Config
from service.placement import Resources, Share


@dataclass(frozen=True)
class Plan:
    config: Config  # with counts and devices filled in
    source: EnvSource
    spec: Spec
    learner: LearnerPlan
    actor_share: Share
    learner_share: Share

    def make_collector(self, index: int) -> Callable[[], Collector]:
        config, whole = self.config, isinstance(self.learner.experience, RolloutPlan)
        return functools.partial(
            _collector, config.actors, index, self.source, self.learner.make_policy, config.seed, whole
        )

    def make_evaluation(self) -> Callable[[], Evaluation]:
        return functools.partial(_evaluation, self.config.eval, self.source, self.learner.make_policy)


class Task(NamedTuple):
    """What the config asks to be learnt, whatever the cluster."""

    source: EnvSource
    make_policy: Callable[[], Policy]
    policy: Policy


def inspect_task(config: Config) -> Task:
    """Imports the user's code, and tries the environment and the network once."""
    source = EnvSource(config.env)
    make_policy = functools.partial(config.algorithm.policy, source.probe(), config.model)
    return Task(source, make_policy, make_policy())


def plan_run(config: Config, task: Task, resources: Resources) -> Plan:
    config = copy.deepcopy(config)
    actors, learner = config.actors, config.learner
    actors.count = placement.actor_count(actors.count, resources)
    actors.device = placement.device(actors.device, "actors.device", resources)
    learner.device = placement.device(learner.device, "learner.device", resources)
    cpus = placement.cpu_share(actors.count, resources)
    gpu_actors = actors.count if actors.device == "cuda" else 0
    actor_gpus, learner_gpus = placement.gpu_shares(gpu_actors, learner.device == "cuda", resources)

    source, make_policy, policy = task
    experience = _experience(config, policy, actors.count, resources)
    budget = Budget(config.run.steps, config.run.updates, config.run.seconds)
    return Plan(
        config,
        source,
        policy.spec,
        LearnerPlan(learner, config.optimizer, config.algorithm, make_policy, experience, budget, config.seed),
        Share(cpus, actor_gpus),
        Share(cpus, learner_gpus),
    )


def _experience(config: Config, policy: Policy, actors: int, resources: Resources) -> TablePlan | RolloutPlan:
    wanted = config.algorithm.experience(config.model)
    sizes = (
        layout_of(policy),
        policy.spec.frames,
        actors,
        config.actors.envs,
        config.actors.chunk,
        config.learner.batch_size,
    )
    if isinstance(wanted, Rollouts):
        return _check_rollouts(RolloutPlan(wanted, *sizes), resources)
    return _check_table(TablePlan(config.replay, wanted, *sizes), config, resources)


def _check_rollouts(plan: RolloutPlan, resources: Resources) -> RolloutPlan:
    if plan.chunk % plan.rollouts.sequence:
        raise BadInput(f"algorithm.sequence={plan.rollouts.sequence} must divide actors.chunk={plan.chunk}.")
    steps = plan.actors * plan.envs * plan.chunk
    needed = (plan.rollouts.max_lag + 2) * steps * row_bytes(plan.layout)
    placement.check_memory("The rollouts", needed, resources, "actors.envs or actors.chunk")
    return plan


def _check_table(table: TablePlan, config: Config, resources: Resources) -> TablePlan:
    table.check()
    copies = 2 if config.replay.mirror and config.learner.device == "cpu" else 1
    placement.check_memory("The replay table", copies * table.bytes, resources, "replay.capacity")
    if config.run.steps is not None and config.run.steps <= config.replay.warmup:
        raise BadInput(
            f"run.steps={config.run.steps} would end the run before its first update, which waits for "
            f"replay.warmup={config.replay.warmup} steps."
        )
    return table


def _collector(
    config: ActorsConfig, index: int, source: EnvSource, make_policy: Callable[[], Policy], seed: int, whole: bool
) -> Collector:
    return Collector(config, index, source, make_policy(), seed, whole)


def _evaluation(config: EvalConfig, source: EnvSource, make_policy: Callable[[], Policy]) -> Evaluation:
    return Evaluation(config, source, make_policy())

"""Everything about a run that can be decided, and refused, before any role starts."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from stampede.actors.chunk_collector import CollectorPlan
from stampede.actors.config import EvalConfig
from stampede.actors.device_collector import DeviceCollector
from stampede.actors.estimation import Estimation, discount_of
from stampede.actors.evaluation import Evaluation, evaluates_on_gpu
from stampede.actors.host_collector import HostCollector
from stampede.actors.matches import Matches
from stampede.actors.score import OF_MATCHES
from stampede.arrays import Arrays
from stampede.datasets.dataset import Dataset
from stampede.envs.batched.source import VectorSource
from stampede.envs.source import Source
from stampede.envs.spec import Spec
from stampede.errors import BadInput
from stampede.learner.budget import Budget
from stampede.learner.colocated import LARGEST_SAVED_BUFFER
from stampede.learner.experience import Experience, ExperienceOptions, kind_of
from stampede.learner.plan import LearnerPlan
from stampede.networks.fitting import is_large
from stampede.policies.base import Policy
from stampede.policies.weights import Weights
from stampede.replay.chunks import Sizes, layout_of
from stampede.replay.plan import BLOCK, Logged
from stampede.replay.rollout import Rollouts
from stampede.seeds import derive_seed
from stampede.service.config.schema import Config
from stampede.service.serving.external.settings import fit_to_clients
from stampede.service.training import placement
from stampede.service.training.actor_plan import (
    cpus_wanted,
    fit_chunk,
    has_processes,
    in_processes,
    isolated_copies,
    plan_actors,
)
from stampede.service.training.placement import Resources, Share
from stampede.service.training.shards import fit_replay
from stampede.service.training.task import Task
from stampede.service.training.warm_start import WarmStart

_LARGEST_BLOCK = 512  # updates
_MOST_THREADS = 8
_PRODUCTS_FOR_THREADS = 2**24  # multiplications in the policy's pass over a batch, above which the learner uses threads
_SHARE_OF_SLOW_STEPS = 0.1  # that evaluation takes


@dataclass(frozen=True)
class Plan:
    config: Config  # with counts and devices filled in
    source: Source | None
    policy: Policy  # as the run starts out
    dataset: Dataset | None
    declared: Spec  # by the environment, whose bounds may not be those of a warm start
    learner: LearnerPlan
    actor_share: Share
    learner_share: Share
    evaluator_share: Share
    eval_source: Source | None = None  # if evaluation has other conditions
    warm_start: WarmStart | None = None
    sample: Arrays | None = None  # of the dataset's episodes, for estimates where there is no environment
    may_isolate: bool = False  # whether the user allows copies in processes

    @property
    def spec(self) -> Spec:
        return self.policy.spec

    @property
    def colocated(self) -> bool:
        return self.config.learner_plays

    @property
    def rank_share(self) -> Share:
        """The share of each of the learner's ranks but the first."""
        return Share(1, float(self.config.learner.device == "cuda"))

    @property
    def saves_buffer(self) -> bool:
        too_large = self.colocated and self.learner.experience.bytes > LARGEST_SAVED_BUFFER
        return self.config.checkpoint.replay and not too_large

    def isolated(self) -> "Plan":
        """The plan for a role that keeps failing. Its copies get processes, so a failure costs only one episode."""
        if not (self.may_isolate and self.source):
            return self
        source, eval_source = (isolated_copies(self.config, each) for each in (self.source, self.eval_source))
        return dataclasses.replace(self, source=source, eval_source=eval_source)

    def make_collector(self, index: int, start: int = 0, incarnation: int = 0) -> Callable[..., Any]:
        """For a learner that plays, the result takes the policy to play with. For an actor, it makes its own.

        Each `start` of the run and each `incarnation` of the role plays other episodes.
        """
        assert self.source
        config, experience = self.config, self.config.algorithm.experience(self.config.model)
        seed = derive_seed(config.seed, f"start {start}", incarnation) if start or incarnation else config.seed
        actors, learner = config.actors, config.learner
        if actors.compile is None and learner.compiles_at_start:
            actors = dataclasses.replace(actors, compile=True)
        plan = CollectorPlan(actors, self.source, self.declared, experience)
        if self.colocated:
            plan = dataclasses.replace(plan, tf32=learner.uses_tf32, autotune=bool(learner.autotune))
            return functools.partial(DeviceCollector, plan, index, seed)
        return functools.partial(_host_collector, plan, index, seed, self.learner.make_policy)

    def make_evaluation(self) -> Callable[[], Evaluation | Estimation]:
        config = self.config
        if self.sample:
            return functools.partial(_estimation, self.sample, discount_of(config.algorithm), self.learner.make_policy)
        assert self.source
        # On a GPU, the policy need only keep to the rules of a graph if the actors play it there too.
        capture = config.actors.capture and (config.actors.device == "cuda" or config.eval.device == "cpu")
        source = self.eval_source or in_processes(config, self.source, in_step=config.eval.sample)
        return functools.partial(
            _evaluation, config.eval, source, self.learner.make_policy, capture, config.constraints
        )


def plan_run(config: Config, task: Task, resources: Resources) -> Plan:
    config = copy.deepcopy(config)
    if not config.eval.episodes and (config.run.target_return, config.run.target_objective) != (None, None):
        raise BadInput(
            "eval.episodes=0 never reaches a target. Set run.target_return and run.target_objective to null."
        )
    if config.eval.objective in OF_MATCHES and task.policy.spec.agents < 2:
        raise BadInput(f"eval.objective={config.eval.objective} needs a game with two agents or more.")
    if config.constraints and config.eval.sample:
        raise BadInput("constraints hold for the policy's best actions, so they are judged without eval.sample.")
    if config.run.lockstep:
        _make_repeatable(config)
    if config.env.external:
        fit_to_clients(config)
    _check_ranks(config, resources)
    on_ray = config.run.backend == "ray"
    learner, source = config.learner, task.source
    # These two follow what the user has said of actors.processes, before the plan fills that in.
    may_isolate = config.actors.processes is not False
    eval_source = task.eval_source and in_processes(config, task.eval_source, config.eval.sample, on_ray)
    offline = config.is_offline
    learner.device = placement.device(learner.device, "learner.device", resources)
    if config.learner_plays:
        _colocate(config, task, resources)
    else:
        source = _place_actors(config, task, resources)
    if config.constraints and (config.actors.count or 0) * config.actors.envs < 2:
        raise BadInput("constraints need two environments or more: one plays without exploring. Raise actors.envs.")
    if config.eval.share is None:
        config.eval.share = _SHARE_OF_SLOW_STEPS if source and (source.step_time.is_slow or source.processes) else 1
    actors = 0 if config.learner_plays else config.actors.count or 0
    shares = _shares(config, source, actors, resources) if on_ray else (Share(),) * 3
    experience = _experience(config, task, source)
    fit_replay(experience, config, resources)

    learning = LearnerPlan(
        learner,
        config.optimizer,
        config.algorithm,
        task.make_policy,
        Weights.of(task.policy, 0),
        experience,
        Budget(None if offline else config.run.steps, config.run.updates, config.run.seconds),
        config.seed,
        config.run.lockstep,
        experience.draws_statistics and not offline and config.model.tracks_statistics(task.dataset is not None),
        config.constraints,
        _learner_threads(config, task.policy, resources),
    )
    return Plan(
        config,
        source,
        task.policy,
        task.dataset,
        task.declared,
        learning,
        *shares,
        eval_source=eval_source,
        warm_start=task.warm_start,
        sample=task.sample,
        may_isolate=may_isolate,
    )


def _place_actors(config: Config, task: Task, resources: Resources) -> Source | None:
    """Returns the environment as they play it."""
    actors, evaluation, large = config.actors, config.eval, is_large(task.policy, config.model)
    actors.device = "cpu" if config.is_offline else placement.device(actors.device, "actors.device", resources, large)
    evaluation.device = placement.device(evaluation.device, "eval.device", resources, actors.device == "cuda")
    if config.is_offline or task.source is None:
        actors.count, actors.overlap = 0, False
        return task.source
    return plan_actors(config, task.source, resources)


def _colocate(config: Config, task: Task, resources: Resources) -> None:
    assert task.source
    actors, device = config.actors, config.learner.device
    actors.count, actors.envs, actors.device, actors.overlap = 1, actors.total_envs or actors.envs, device, False
    actors.processes = has_processes(config, task.source, on_ray=False)
    fit_chunk(config)
    pays = device == "cuda" and evaluates_on_gpu(task.source, task.policy, config.model)
    config.eval.device = placement.device(config.eval.device, "eval.device", resources, pays)


def _shares(config: Config, source: Source | None, count: int, resources: Resources) -> tuple[Share, Share, Share]:
    """What each of `count` actors can keep busy, what the learner can, and what the evaluator can."""
    actors = config.actors.device == "cuda"
    evaluator = source is not None and config.eval.episodes > 0 and config.eval.device == "cuda"
    placement.check_cpus(count, resources)
    cpus = cpus_wanted(config, source) if source else 1
    on_gpu = config.learner.device == "cuda"
    if on_gpu:  # each rank but the first takes a whole GPU
        resources = dataclasses.replace(resources, gpus=max(1, resources.gpus - config.learner.count + 1))
    gpus, learner_gpus = placement.gpu_shares(count * actors + evaluator, on_gpu, resources)
    return Share(cpus, gpus * actors), Share(1, learner_gpus), Share(0, gpus * evaluator)


def _learner_threads(config: Config, policy: Policy, resources: Resources) -> int:
    """Threads change the rounding, and on a cluster that other jobs use, the learner has only one CPU."""
    learner, products = config.learner, config.learner.batch_size * sum(each.numel() for each in policy.parameters())
    may = learner.device == "cpu" and learner.count == 1 and not (config.run.lockstep or resources.nodes)
    gains = is_large(policy, config.model) or products > _PRODUCTS_FOR_THREADS
    return min(_MOST_THREADS, int(resources.cpus), torch.get_num_threads()) if may and gains else 1


def _check_ranks(config: Config, resources: Resources) -> None:
    count, batch_size = config.learner.count, config.learner.batch_size
    if count == 1:
        return
    if config.run.backend == "local":
        raise BadInput(f"learner.count={count} needs a process for each rank, and so run.backend=ray.")
    if count > batch_size:
        raise BadInput(f"learner.count={count} is more than the learner.batch_size={batch_size} that it would split.")
    if placement.lacks_cpus(count + 1, resources):
        raise BadInput(f"learner.count={count} is too many processes for the {resources.cpus:g} CPUs that are free.")


def _make_repeatable(config: Config) -> None:
    if config.run.seconds and not (config.run.steps or config.run.updates):
        raise BadInput("run.lockstep needs run.steps or run.updates: schedules would otherwise follow the clock.")
    config.actors.compile = config.learner.compile = False  # the compiler picks kernels by timing them


def _experience(config: Config, task: Task, source: Source | None) -> Experience:
    colocated = config.learner_plays
    spec, batch_size = task.policy.spec, config.learner.batch_size
    actors, width = config.actors.count or 0, config.actors.envs * spec.agents
    same_step = colocated and isinstance(task.source, VectorSource) and task.source.same_step
    sizes = Sizes(layout_of(task.policy), spec.frames, actors, width, config.actors.chunk, batch_size, same_step)
    per_batch = round(config.dataset.share * batch_size)
    logged = Logged(task.dataset.rows, config.dataset.offline_updates, per_batch) if task.dataset else None
    # A block should outlast a Ray call many times over, and still end within a work interval.
    device = config.learner.device
    block = min(max(BLOCK, config.learner.updates_per_version), _LARGEST_BLOCK) if device == "cuda" else BLOCK
    run, tf32 = config.run, colocated and config.learner.uses_tf32
    options = ExperienceOptions(
        config.replay, logged, block, run.steps, device, run.lockstep, config.seed, colocated, tf32
    )
    wanted = config.algorithm.experience(config.model)
    if isinstance(wanted, Rollouts) and wanted.max_lag is None:
        at_own_pace = source is not None and source.processes is not None and not source.processes.in_step
        wanted = dataclasses.replace(wanted, max_lag=int(at_own_pace))
    return kind_of(wanted)(wanted, sizes, options)


def _host_collector(plan: CollectorPlan, index: int, seed: int, make_policy: Callable[[], Policy]) -> HostCollector:
    return HostCollector(plan, index, seed, make_policy())


def _evaluation(
    config: EvalConfig, source: Source, make_policy: Callable[[], Policy], capture: bool, limits: dict[str, float]
) -> Evaluation:
    if config.objective in OF_MATCHES:
        rated = config.objective == "rating"
        return Matches(config, source, make_policy(), make_policy() if rated else None, rated, limits, capture)
    return Evaluation(config, source, make_policy(), capture, limits)


def _estimation(rows: Arrays, gamma: float, make_policy: Callable[[], Policy]) -> Estimation:
    return Estimation(rows, gamma, make_policy())

"""How many actors a run has, what each of them plays, and how its copies of the environment run."""

import dataclasses
import logging
import math
from collections.abc import Collection

from stampede.actors.config import ActorsConfig
from stampede.envs.single.processes import ProcessSettings
from stampede.envs.source import EnvSource, Source
from stampede.envs.spec import Spec
from stampede.errors import BadInput
from stampede.replay.rollout import Rollouts
from stampede.service.config.schema import Config
from stampede.service.training import placement
from stampede.service.training.placement import Resources, Share

log = logging.getLogger(__name__)

# What one actor takes on, if its copies have processes of their own:
_MOST_STEPS_PER_SECOND, _MOST_COPIES, _MOST_CPUS = 15_000, 64, 7
_ACTORS_PER_CPU = 3  # on a cluster, where an actor is what moves to a node that joins
_SHORTEST_CHUNK = 8  # steps of each environment
_SMALL_TEAM = 4  # agents


def plan_actors(config: Config, source: Source, resources: Resources) -> Source:
    """Fills in what `config.actors` leaves open, but for the device. Returns the environment as the actors play it."""
    actors = config.actors
    actors.processes = has_processes(config, source, on_ray=config.run.backend == "ray")
    threaded = source.takes_threads and actors.device == "cuda"
    actors.count = _count(config, source, resources, threaded)
    if actors.total_envs:
        actors.envs = placement.envs_each(actors.total_envs, actors.count)
    actors.overlap = _overlaps(actors, source)
    fit_chunk(config)
    if source.why_lanes_wait and actors.chunk < (least := _room_for_packing(config)):
        raise BadInput(f"With {source.why_lanes_wait}, actors.chunk must be at least {least}, not {actors.chunk}.")
    if threaded:
        return source.with_threads(placement.threads_each(actors.count, resources))
    return in_processes(config, source, _keeps_in_step(config))


def fit_chunk(config: Config) -> None:
    """With `total_chunk`, more environments make each one's chunk shorter, so that the run learns sooner.

    Once chunks are as short as they may be, the replay buffer's warm-up and slack must hold one and two of each.
    """
    actors, replay, wanted = config.actors, config.replay, config.algorithm.experience(config.model)
    if not actors.total_chunk:
        return
    sequence, envs = wanted.sequence if isinstance(wanted, Rollouts) else 1, actors.envs * (actors.count or 1)
    shortest = max(_SHORTEST_CHUNK, _room_for_packing(config) if isinstance(wanted, Rollouts) else 0)
    actors.chunk = sequence * max(math.ceil(shortest / sequence), round(actors.total_chunk / envs / sequence))
    if (steps := _SHORTEST_CHUNK * envs) > actors.total_chunk:
        replay.warmup, replay.slack = max(replay.warmup, steps), max(replay.slack, 2 * steps)


def suit_team(actors: ActorsConfig, spec: Spec, given: Collection[str]) -> None:
    """Each agent takes a step in every step of its environment, so a large team would make a preset learn too seldom.

    Its chunks therefore hold no more of those steps than a small team's do. The keys in `given` stay.
    """
    if spec.turns or spec.agents <= _SMALL_TEAM or not actors.total_chunk or "actors.total_chunk" in given:
        return
    actors.total_chunk = math.ceil(actors.total_chunk * _SMALL_TEAM / spec.agents)
    if actors.total_envs and {"actors.total_envs", "actors.count"}.isdisjoint(given):
        actors.total_envs = min(actors.total_envs, max(2, actors.total_chunk // (2 * _SHORTEST_CHUNK)))


def has_processes(config: Config, source: Source, on_ray: bool) -> bool:
    """Whether each copy of the environment gets a process. Unless the user has said, its measured steps decide."""
    wanted = config.actors.processes
    if wanted and not isinstance(source, EnvSource):
        raise BadInput("actors.processes=true needs env.id or env.factory.")
    if wanted is not None or not isinstance(source, EnvSource):
        return bool(wanted)
    # Copies that share the global generators draw other numbers than copies in processes, and timing must not decide.
    repeats = not (config.run.lockstep and source.step_time.draws_globally)
    if not (source.step_time.is_slow and repeats and not config.actors.overlap):
        return False
    # On Ray, the environment is loaded in other processes anyway.
    if not on_ray and (why_not := source.why_a_new_process_differs):
        log.warning(f"The slow copies of {source.name} step in turn, because {why_not}. See actors.processes.")
        return False
    return True


def in_processes(config: Config, source: Source, in_step: bool, on_ray: bool = False) -> Source:
    """`source` with a process for each copy, if the run has those."""
    if not (isinstance(source, EnvSource) and has_processes(config, source, on_ray)):
        return source
    return _with_processes(config, source, in_step)


def isolated_copies(config: Config, source: Source | None) -> Source | None:
    """`source` with a process for each copy. They keep in step, and so play what they would play in one process."""
    if not isinstance(source, EnvSource) or source.batched or source.processes:
        return source
    return _with_processes(config, source, in_step=True)


def _with_processes(config: Config, source: EnvSource, in_step: bool) -> EnvSource:
    faults = config.faults
    return source.one_by_one(ProcessSettings(in_step, faults.silence, faults.restarts))


def cpus_wanted(config: Config, source: Source) -> float:
    """By each actor. Copies that mostly wait, as for another machine, need hardly any."""
    return max(1, round(config.actors.envs * source.step_time.cpus)) if config.actors.processes else 1


def missing_for_copies(config: Config, source: Source, resources: Resources) -> list[Share]:
    """What a cluster lacks to start all the actors that slow copies need. A run gets no more actors later."""
    actors = config.actors
    if actors.count or not actors.total_envs or config.run.lockstep or not has_processes(config, source, on_ray=True):
        return []
    needed = (_enough(actors.total_envs, source, resources) + 2) / _ACTORS_PER_CPU
    return [Share(cpus=1)] * math.ceil(needed - resources.cpus)


def _count(config: Config, source: Source, resources: Resources, threaded: bool) -> int:
    """The local backend has one actor. In lockstep it has as many as Ray would, so that both give the same weights.

    An actor whose emulators get threads counts as two CPUs. Fewer actors start sooner and take less GPU memory.
    """
    actors, lockstep = config.actors, config.run.lockstep
    if config.run.backend == "local" and not lockstep:
        return actors.count or 1
    if actors.processes and actors.total_envs and not lockstep:
        cpus = resources.cpus * (_ACTORS_PER_CPU if resources.nodes else 1)
        resources = dataclasses.replace(resources, cpus=min(cpus, _enough(actors.total_envs, source, resources) + 2))
    return placement.actor_count(actors.count, resources, 2 if threaded else 1, actors.total_envs)


def _enough(copies: int, source: Source, resources: Resources) -> int:
    """The actors that so many copies in processes need. An actor's copies are all on its node."""
    seconds, busy = max(source.step_time.seconds, 1e-4), max(source.step_time.cpus, 1e-3)
    cpus_each = min(_MOST_CPUS, max(1, resources.cpus / len(resources.nodes))) if resources.nodes else _MOST_CPUS
    copies_each = min(_MOST_COPIES, _MOST_STEPS_PER_SECOND * seconds, cpus_each / busy)
    return math.ceil(copies / max(1, copies_each))


def _keeps_in_step(config: Config) -> bool:
    """Whether copies in processes wait for each other at every step.

    An on-policy algorithm without lag needs that. So does one whose chunks have too little room for the rows that
    `stampede.actors.chunking.Packing` adds.
    """
    wanted = config.algorithm.experience(config.model)
    if not isinstance(wanted, Rollouts):
        return config.run.lockstep
    return config.run.lockstep or wanted.max_lag == 0 or config.actors.chunk < _room_for_packing(config)


def _room_for_packing(config: Config) -> int:
    return 2 * (config.env.frame_stack + 1)


def _overlaps(actors: ActorsConfig, source: Source) -> bool:
    if actors.overlap and source.why_lanes_wait:
        raise BadInput(f"actors.overlap=true does not go with {source.why_lanes_wait}.")
    if actors.overlap and actors.processes:
        raise BadInput("actors.overlap=true is for copies in the actor's own process. Set actors.processes=false.")
    if actors.overlap and actors.envs % 2:
        raise BadInput(f"actors.overlap=true needs an even number of environments in each actor, not {actors.envs}.")
    pays = actors.device == "cuda" and actors.envs % 2 == 0 and not (actors.processes or source.why_lanes_wait)
    return pays if actors.overlap is None else actors.overlap

"""Fitting a run's roles to the CPUs, GPUs and memory that there are. A run that cannot fit is refused."""

import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass

from stampede.errors import BadInput
from stampede.machine import usable_memory
from stampede.working_folder import located

_PROCESSES_PER_CPU = 4  # a run does not start with more
_MEMORY_OF_PROCESSES = 2e9
_MOST_THREADS, _MOST_SHARDS = 4, 256
_UNEVEN = 0.05  # the share by which the environments may miss their number


@dataclass(frozen=True)
class Resources:
    cpus: float
    gpus: int
    memory: float  # bytes, on the node with the most
    nodes: tuple[float, ...] = ()  # each node's memory, on a cluster that the run has joined


@dataclass(frozen=True)
class Share:
    """What one process can keep busy. Where there is less, it shares with other processes."""

    cpus: float = 0
    gpus: float = 0
    memory: float = 0  # bytes of data


def actor_count(wanted: int | None, resources: Resources, cpus_each: int = 1, total_envs: int | None = None) -> int:
    """The `wanted` number, or else as many actors as get `cpus_each`, with two CPUs left for the other roles.

    It takes fewer if that is needed to share out `total_envs` about evenly.
    """
    most = max(1, (int(resources.cpus) - 2) // cpus_each)
    if wanted or not total_envs:
        return wanted or most
    fits = (
        count for count in range(most, 0, -1) if abs(count * envs_each(total_envs, count) / total_envs - 1) <= _UNEVEN
    )
    return next(fits)


def envs_each(total_envs: int, actors: int) -> int:
    return max(1, round(total_envs / actors))


def threads_each(actors: int, resources: Resources) -> int:
    """Threads for an actor's emulators: about two for each CPU, since they rest while the policy is called."""
    return min(max(1, round(2 * resources.cpus / actors)), _MOST_THREADS)


def device(wanted: str, key: str, resources: Resources, pays: bool = True) -> str:
    """Resolves the setting `key`. `pays` says whether a GPU would be faster than the CPU."""
    if wanted == "cuda" and not resources.gpus:
        raise BadInput(
            f"{key}=cuda needs a GPU, but there is none that torch can use. Set {key}=cpu, or install a build of torch "
            "that suits the GPU and its driver."
        )
    return wanted if wanted != "auto" else "cuda" if resources.gpus and pays else "cpu"


def check_cpus(actors: int, resources: Resources) -> None:
    """Refuses a machine on which too many of the actors and the learner would share one CPU."""
    if lacks_cpus(actors + 1, resources):
        raise BadInput(
            f"actors.count={actors} needs at least {(actors + 1) / _PROCESSES_PER_CPU:g} CPUs, but "
            f"{resources.cpus:g} are free, enough for {max(0, int(resources.cpus * _PROCESSES_PER_CPU) - 1)} actors. "
            "For more steps, raise actors.envs."
        )


def lacks_cpus(processes: int, resources: Resources) -> bool:
    return processes > resources.cpus * _PROCESSES_PER_CPU


def missing_for_a_start(processes: int, gpus: int, resources: Resources) -> list[Share]:
    """What to ask an autoscaler for: CPUs if the `processes` could not start otherwise, and up to so many `gpus`."""
    cpus = math.ceil(processes - resources.cpus) if lacks_cpus(processes, resources) else 0
    return [Share(cpus=1)] * cpus + [Share(gpus=1)] * (gpus - resources.gpus)


def gpu_shares(actors: int, learner: bool, resources: Resources) -> tuple[float, float]:
    """The part of a GPU for each of `actors` roles, and for the learner. With several GPUs the learner has its own."""
    if resources.gpus > 1 or not learner:
        each = _fraction(math.ceil(actors / (resources.gpus - learner))) if actors else 0
        return each, float(learner)
    each = _fraction(actors + 1)
    return (each if actors else 0), each


def trial_gpus(runs: int, cpus_each: float, nodes: Sequence[Resources]) -> float:
    """The part of a GPU for each run of a sweep. The runs that go on at one time are spread evenly over all GPUs."""
    with_gpus = [node for node in nodes if node.gpus and node.cpus >= cpus_each]
    at_once = min(runs, sum(node.cpus // cpus_each for node in with_gpus))
    return _fraction(math.ceil(at_once / sum(node.gpus for node in with_gpus))) if with_gpus else 0


def room_in(memory: float) -> float:
    """What a node with that much `memory` has for data. It also runs processes, and holds Ray's object store."""
    return memory - min(memory / 2, _MEMORY_OF_PROCESSES + memory / 10)


def shard_count(needed: int, lanes: int, resources: Resources, least: int = 1) -> int:
    """The fewest shards, from `least` on, in which `needed` bytes fit on the nodes. A shard holds whole `lanes`."""
    rooms = [room_in(memory) for memory in resources.nodes or [resources.memory]]
    for count in range(least, min(lanes, _MOST_SHARDS) + 1):
        largest = needed * math.ceil(lanes / count) / lanes
        if needed <= max(rooms) or sum(room // largest for room in rooms) >= count:
            return count
    remedy = "use more environments" if needed < sum(rooms) and lanes < _MOST_SHARDS else "add nodes"
    raise BadInput(
        f"The run's steps would need {needed / 1e9:,.1f} GB of memory, in at most {min(lanes, _MOST_SHARDS)} shards, "
        f"and the nodes have room for {sum(rooms) / 1e9:,.1f} GB beside their processes. Lower replay.capacity, or "
        f"{remedy}."
    )


def check_memory(what: str, needed: int, resources: Resources, remedy: str) -> None:
    if needed > (room := room_in(resources.memory)):
        raise BadInput(
            f"{what} would need {needed / 1e9:,.1f} GB of memory, but the largest node has "
            f"{resources.memory / 1e9:,.1f} GB, which leaves {room / 1e9:,.1f} GB beside its processes. {remedy}."
        )


def check_room_for_data(needed: int, directory: str | None) -> None:
    """Refuses a dataset that would not fit into this machine's memory, or onto the disk of `directory`."""
    if directory is None:
        here = Resources(0, 0, usable_memory())
        check_memory("The dataset", needed, here, "Set replay.directory to keep it on disk")
        return
    folder = located(directory)
    if folder.is_dir() and needed > (free := shutil.disk_usage(folder).free):
        raise BadInput(f"The dataset needs {needed / 1e9:,.1f} GB in {directory}, which has {free / 1e9:,.1f} GB free.")


def _fraction(processes: int) -> float:
    return math.floor(10_000 / processes) / 10_000  # Ray counts in ten-thousandths

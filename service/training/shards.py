"""Into how many shards a run's replay buffer is split."""

import math

from stampede.errors import BadInput
from stampede.learner.experience import Experience, OffPolicy
from stampede.service.config.schema import Config
from stampede.service.training import placement
from stampede.service.training.placement import Resources

_BATCH_BYTES_PER_SHARD = 8 << 20  # one process draws and sends larger batches more slowly than a GPU learns from them
_MOST_SHARDS_FOR_RATE = 4  # the learner cannot take batches faster than this many serve them


def fit_replay(experience: Experience, config: Config, resources: Resources) -> None:
    """Shards the replay buffer as far as is wanted or needed, and refuses steps that the nodes have no room for."""
    if isinstance(experience, OffPolicy):
        wanted, obstacle = config.replay.shards, _obstacle(config)
        if obstacle and wanted not in (None, 1):
            raise BadInput(f"replay.shards={wanted} does not go with {obstacle}. Set replay.shards=null.")
        if not obstacle:
            experience.shard(wanted or _needed(experience, config, resources))
    if not experience.shards:
        placement.check_memory("The run's steps", experience.bytes, resources, experience.advice["memory"])
    elif (needed := _fitting(experience, resources, count := len(experience.shards))) > count:
        raise BadInput(f"The replay buffer does not fit the nodes in {count} shards. Set replay.shards={needed}.")


def _fitting(experience: Experience, resources: Resources, least: int = 1) -> int:
    return placement.shard_count(experience.bytes, experience.sizes.lanes, resources, least)


def _obstacle(config: Config) -> str | None:
    """The setting for which one process must hold the whole buffer."""
    if config.dataset.path is not None:
        return "dataset.path"
    return "env.vector_factory" if config.learner_plays else "replay.mirror=true" if config.replay.mirror else None


def _needed(experience: OffPolicy, config: Config, resources: Resources) -> int:
    """Enough for the nodes' memory and, if batches are served to a GPU, for its rate."""
    for_memory = _fitting(experience, resources) if resources.nodes else 1
    served = for_memory > 1 or config.replay.mirror is False
    # In lockstep both backends must draw alike, and on the local one the shards would only take turns.
    if not served or config.learner.device != "cuda" or config.run.lockstep or config.run.backend == "local":
        return for_memory
    for_rate = math.ceil(experience.buffer.batch_bytes / _BATCH_BYTES_PER_SHARD)
    return _fitting(
        experience, resources, max(for_memory, min(for_rate, _MOST_SHARDS_FOR_RATE, experience.sizes.lanes))
    )

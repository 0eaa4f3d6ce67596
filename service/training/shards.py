"""Into how many shards a run's replay buffer is split."""

import math

from stampede.errors import BadInput
from stampede.learner.experience import Experience, OffPolicy
from stampede.replay.chunks import row_bytes
from stampede.service.config.schema import Config
from stampede.service.training import placement
from stampede.service.training.placement import Resources

_BATCH_BYTES_PER_SHARD = 8 << 20  # one process draws and sends larger batches more slowly than a GPU learns from them
_INSERTED_BYTES_PER_SHARD = 1.5e9  # in a second
_ACTORS_SECONDS = 2e-5  # that a step takes at least, beside the simulator's own time
_MOST_SHARDS_FOR_RATE = 4  # the learner cannot take batches faster than this many serve them


def fit_replay(experience: Experience, config: Config, resources: Resources, step_seconds: float) -> None:
    """Shards the replay buffer as far as is wanted or needed, and refuses steps that the nodes have no room for."""
    if isinstance(experience, OffPolicy):
        wanted, obstacle = config.replay.shards, _obstacle(config)
        if obstacle and wanted not in (None, 1):
            raise BadInput(f"replay.shards={wanted} does not go with {obstacle}. Set replay.shards=null.")
        if not obstacle:
            experience.shard(wanted or _needed(experience, config, resources, step_seconds))
    if not experience.shards:
        placement.check_memory("The run's steps", experience.bytes, resources, experience.advice["memory"])
    elif (needed := placement.shard_count(experience.bytes, resources)) > len(experience.shards):
        raise BadInput(f"The replay buffer does not fit the nodes in fewer than {needed} shards. Raise replay.shards.")


def _obstacle(config: Config) -> str | None:
    """The setting for which one process must hold the whole buffer."""
    if config.dataset.path is not None:
        return "dataset.path"
    return "env.vector_factory" if config.learner_plays else "replay.mirror=true" if config.replay.mirror else None


def _needed(experience: OffPolicy, config: Config, resources: Resources, step_seconds: float) -> int:
    """Enough for the nodes' memory, for the rate of inserts, and for that of any batches that are served to a GPU."""
    for_memory = placement.shard_count(experience.bytes, resources) if resources.nodes else 1
    # In lockstep both backends must draw alike, and on the local one the shards would only take turns.
    if config.run.lockstep or config.run.backend == "local":
        return for_memory
    buffer, sizes, for_rate = experience.buffer, experience.sizes, 1.0
    if config.learner.device == "cuda" and (for_memory > 1 or config.replay.mirror is False):
        for_rate = buffer.batch_bytes / _BATCH_BYTES_PER_SHARD
    # Shards give up the mirror, which gains only if the learner draws fewer bytes than the actors insert.
    if config.replay.samples_per_insert * buffer.batch_bytes / sizes.batch_size < (row := row_bytes(sizes.layout)):
        playing = sizes.lanes if config.actors.processes else sizes.actors
        for_rate = max(for_rate, playing / (step_seconds + _ACTORS_SECONDS) * row / _INSERTED_BYTES_PER_SHARD)
    return max(for_memory, min(math.ceil(for_rate), _MOST_SHARDS_FOR_RATE, sizes.lanes))

"""The settings that a stored run had."""

from stampede.algorithms import cql, dqn
from stampede.service.config.load import Request
from stampede.service.config.schema import defaults
from stampede.service.config.text import free_value, read_file, read_mapping
from stampede.service.files.folder import CONFIG, RunFolder

# A run's config.yaml has every setting of its release. For those added since, this is how that release behaved.
_BEFORE = {"model.input_version": 1, "env.atari_preprocessing": False}
_BEFORE_BY_ALGORITHM = {
    dqn.Config: {"algorithm.normalize_observations": False, "algorithm.normalize_rewards": False},
    cql.Config: {"algorithm.normalize_rewards": False},
}


def stored_request(folder: RunFolder) -> Request:
    entries, before = read_file(folder.fetch(CONFIG)), dict(_BEFORE)
    name = next((str(free_value(entry)) for entry in entries if entry.key == "algorithm.name"), "dqn")
    for kind, settings in _BEFORE_BY_ALGORITHM.items():
        if isinstance(defaults(name).algorithm, kind):  # a user's own may extend it
            before |= settings
    return Request("run", read_mapping(before) + entries, [], [])

"""The settings that a stored run had."""

from stampede.algorithms import dqn
from stampede.service.config.load import Request
from stampede.service.config.schema import defaults
from stampede.service.config.text import free_value, read_file, read_mapping
from stampede.service.files.folder import CONFIG, RunFolder

# A run's config.yaml has every setting of its release. For those added since, this is how that release behaved.
_BEFORE = {"model.input_version": 1, "env.atari_preprocessing": False}
_DQN_BEFORE = {"algorithm.normalize_observations": False, "algorithm.normalize_rewards": False}


def stored_request(folder: RunFolder) -> Request:
    entries = read_file(folder.fetch(CONFIG))
    name = next((str(free_value(entry)) for entry in entries if entry.key == "algorithm.name"), "dqn")
    extends_dqn = isinstance(defaults(name).algorithm, dqn.Config)
    return Request("run", read_mapping(_BEFORE | (_DQN_BEFORE if extends_dqn else {})) + entries, [], [])

"""The settings that a stored run had."""

from stampede.algorithms import cql, dqn
from stampede.service.config.load import Request, algorithm_of
from stampede.service.config.schema import defaults
from stampede.service.config.text import read_mapping
from stampede.service.files.config_file import read_config
from stampede.service.files.folder import RunFolder

# A run's config.yaml has every setting of its release. For those added since, this is how that release behaved.
_BEFORE = {
    "actors.processes": False,
    "model.input_version": 1,
    "env.atari_preprocessing": False,
    "eval.same_episodes": False,
    "env.legacy": True,
    "env.check_seeding": False,
    "dataset.holdout": 0,
    "dataset.input_version": 2,
    "dataset.endings": "truncated",
    "replay.shards": 1,
    "replay.hindsight": 0,
}
_BEFORE_OF_ALGORITHM = {
    dqn.Config: {"algorithm.normalize_observations": False, "algorithm.normalize_rewards": False},
    cql.Config: {"algorithm.normalize_rewards": False},
}


def stored_request(folder: RunFolder) -> Request:
    entries = read_config(folder)
    algorithm = defaults(algorithm_of(entries)).algorithm
    own = {
        key: value
        for kind, its in _BEFORE_OF_ALGORITHM.items()
        if isinstance(algorithm, kind)
        for key, value in its.items()
    }
    return Request("run", read_mapping(_BEFORE | own) + entries, [], [])

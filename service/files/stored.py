"""The settings and the policies that a stored run had."""

from stampede.algorithms import dqn
from stampede.errors import BadInput
from stampede.service.config.load import Request
from stampede.service.config.schema import defaults
from stampede.service.config.text import free_value, read_file, read_mapping
from stampede.service.files.folder import CONFIG, RunFolder
from stampede.service.files.policy_file import PolicyFile

# A run's config.yaml has every setting of its release. For those added since, this is how that release behaved.
_BEFORE = {
    "model.input_version": 1,
    "env.atari_preprocessing": False,
    "eval.same_episodes": False,
    "dataset.input_version": 2,
    "dataset.endings": "truncated",
}
_DQN_BEFORE = {"algorithm.normalize_observations": False, "algorithm.normalize_rewards": False}


def stored_request(folder: RunFolder) -> Request:
    entries = read_file(folder.fetch(CONFIG))
    name = next((str(free_value(entry)) for entry in entries if entry.key == "algorithm.name"), "dqn")
    extends_dqn = isinstance(defaults(name).algorithm, dqn.Config)
    return Request("run", read_mapping(_BEFORE | (_DQN_BEFORE if extends_dqn else {})) + entries, [], [])


def stored_policy(folder: RunFolder, which: str) -> tuple[str, PolicyFile]:
    """Which policy it is, and its file."""
    which = which_policy(folder, which)
    return which, PolicyFile.read(folder, which)


def which_policy(folder: RunFolder, which: str) -> str:
    """`best` or `latest`: before the first evaluation, the best is the latest."""
    if which not in ("best", "latest"):
        raise BadInput(f"The policy must be best or latest, not {which!r}.")
    for name in (which, "latest"):
        if folder.exists(PolicyFile.name(name)):
            return name
    raise BadInput(f"{folder.name} has not saved its {which} policy yet.")

"""The settings and the policies that a stored run had."""

from stampede.algorithms import cql, dqn
from stampede.envs.steps.costs import excess_over
from stampede.errors import BadInput
from stampede.service.config.load import Request, algorithm_of
from stampede.service.config.schema import defaults
from stampede.service.config.text import read_mapping
from stampede.service.files.config_file import read_config
from stampede.service.files.folder import RunFolder
from stampede.service.files.lone_policy import LonePolicy
from stampede.service.files.policy_file import PolicyFile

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


def stored_policy(folder: RunFolder, which: str) -> tuple[str, PolicyFile]:
    """The name and the file of the `best` or `latest` policy. Before the first evaluation, the best is the latest."""
    if which not in ("best", "latest"):
        raise BadInput(f"The policy must be best or latest, not {which!r}.")
    saved = [name for name in dict.fromkeys([which, "latest"]) if folder.exists(PolicyFile.name(name))]
    for name in saved:
        if _has_learnt(folder, file := PolicyFile.read(folder, name)):
            return name, file
    if saved:
        raise BadInput(f"The policy in {folder.name} has had no update, so it is a random network. Resume the run.")
    raise BadInput(f"{folder.name} has not saved its {which} policy yet.")


def check_limits_kept(folder: RunFolder, which: str) -> None:
    """Refuses to hand over the `best` policy of a run with limits, unless an evaluation has found them kept."""
    if which != "best" or not (limits := stored_request(folder).config().constraints):
        return
    result = stored_policy(folder, which)[1].result
    if broken := excess_over(limits, result.costs if result else {}):
        known = result.costs if result else {}
        costs = " and ".join(f"{key} {known[key]:.4g}, above {limits[key]:g}" for key in broken if key in known)
        if isinstance(folder, LonePolicy):  # a copy from a run's checkpoints, since an export carries no limits
            raise BadInput(
                f"The policy in {folder.name} is not known to keep its limits. It has {costs or 'no measured costs'}. "
                "To take it all the same, add --policy latest, or which='latest' in Python."
            )
        why = f"The nearest has {costs}" if costs else "None has been evaluated on an episode that came to its end"
        raise BadInput(
            f"No policy of {folder.name} is known to keep its limits. {why}. Resume the run for longer, or with a "
            "higher limit. To take its latest policy all the same, add --policy latest, or which='latest' in Python."
        )


def which_policy(folder: RunFolder, which: str) -> str:
    return stored_policy(folder, which)[0]


def _has_learnt(folder: RunFolder, file: PolicyFile) -> bool:
    """Whether the policy has had an update, here or in the run that it started from."""
    if not file.counts_updates:  # the first release counted them only in the summary
        summary = folder.read_summary()
        return summary is None or summary.updates > 0
    return file.weights.updates > 0 or bool(stored_request(folder).config().run.init_from)

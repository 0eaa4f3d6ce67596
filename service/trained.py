"""Opening a finished or running run's policy, without Ray."""

import contextlib
import dataclasses
from pathlib import Path

from actors.envs.source import EnvSource
from actors.errors import BadInput
from actors.evaluation import Evaluation, Score
from actors.policies.base import Policy
from service.config.load import load_config
from service.config.schema import Config
from service.policy_file import read_policy
from service.run_folder import RunFolder


def open_policy(run: str | Path, which: str) -> tuple[Config, Policy]:
    """The `best` or `latest` policy of a run. Before the first evaluation, the best is the latest."""
    folder = RunFolder(run)
    if not folder.config.is_file():
        raise BadInput(f"{run} is not a run's folder: it has no config.yaml.")
    if which not in ("best", "latest"):
        raise BadInput(f"The policy must be best or latest, not {which!r}.")
    saved = [path for path in (folder.policy(which), folder.policy("latest")) if path.exists()]
    if not saved:
        raise BadInput(f"{run} has not saved its {which} policy yet.")

    config = load_config(folder.config)
    weights, spec = read_policy(saved[0])
    policy = config.algorithm.policy(spec, config.model).eval()
    try:
        weights.copy_into(policy)
    except RuntimeError as error:
        raise BadInput(f"{saved[0]} does not fit the model in {folder.config}: {error}") from None
    return config, policy


def environment_of(config: Config, policy: Policy) -> EnvSource:
    if not (config.env.id or config.env.factory):
        raise BadInput("This run learnt from data alone. To play it, set env.id in its config.yaml.")
    source = EnvSource(config.env)
    if not (spec := source.probe()).fits(policy.spec):
        raise BadInput(f"{source.name} has changed. The policy was trained on {policy.spec}, but it is now {spec}.")
    return source


def evaluate(run: str | Path, episodes: int = 100, seed: int = 0, which: str = "best") -> Score:
    """Plays episodes that neither training nor its evaluations have seen."""
    config, policy = open_policy(run, which)
    source = environment_of(config, policy)
    with contextlib.closing(Evaluation(dataclasses.replace(config.eval, episodes=episodes), source, policy)) as play:
        return play.score(seed)

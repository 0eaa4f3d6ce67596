"""Opening a finished or running run's policy, without Ray."""

import contextlib
import dataclasses
from pathlib import Path

import torch

from stampede.actors.evaluation import Evaluation, Score, evaluates_on_gpu, to_the_end
from stampede.envs.batched.source import source_for
from stampede.envs.source import Source
from stampede.errors import BadInput
from stampede.policies.base import Policy
from stampede.seeds import own_random_state
from stampede.service.config.schema import Config
from stampede.service.files.folder import CONFIG, RunFolder
from stampede.service.files.policy_file import PolicyFile
from stampede.service.files.storage import write_output
from stampede.service.files.stored import stored_request


def open_policy(run: str | Path, which: str) -> tuple[Config, Policy]:
    """The `best` or `latest` policy of a run. Before the first evaluation, the best is the latest."""
    folder = RunFolder.of_run(run)
    if which not in ("best", "latest"):
        raise BadInput(f"The policy must be best or latest, not {which!r}.")
    saved = [name for name in (which, "latest") if folder.exists(PolicyFile.name(name))]
    if not saved:
        raise BadInput(f"{run} has not saved its {which} policy yet.")

    config, file = stored_request(folder).config(), PolicyFile.read(folder, saved[0])
    policy = config.algorithm.policy(file.spec, config.model).eval()
    try:
        file.weights.copy_into(policy)
    except RuntimeError as error:
        raise BadInput(f"The {saved[0]} policy does not fit the model in {folder.describe(CONFIG)}: {error}") from None
    return config, policy


def environment_of(config: Config, policy: Policy) -> Source:
    if config.env.name is None:
        raise BadInput("This run learnt from data alone. To play it, set env.id in its config.yaml.")
    source = source_for(config.env)
    if not (spec := source.probe()).fits(policy.spec.with_critic("own")):
        raise BadInput(f"{source.name} has changed. The policy was trained on {policy.spec}, but it is now {spec}.")
    return source


def evaluate(
    run: str | Path, episodes: int = 100, seed: int = 0, which: str = "best", video: str | Path | None = None
) -> Score:
    """Plays episodes that neither training nor its evaluations have seen. `video` names an MP4 file for one."""
    if video is not None and Path(video).suffix.lower() != ".mp4":
        raise BadInput(f"A video is an MP4 file, so its name must end in .mp4, unlike {video}.")
    config, policy = open_policy(run, which)
    source = environment_of(config, policy)
    named = config.actors.device if config.eval.device == "auto" else config.eval.device
    wanted = evaluates_on_gpu(source, policy, config.model) if named == "auto" else named == "cuda"
    device = "cuda" if wanted and torch.cuda.is_available() else "cpu"
    settings = dataclasses.replace(config.eval, episodes=episodes, device=device)
    with own_random_state(), contextlib.closing(Evaluation(settings, source, policy)) as play:
        if video is not None:
            write_output(video, to_the_end(play.film(seed)))
        return play.score(seed)

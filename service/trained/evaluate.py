"""`stampede eval`: scoring a stored policy on fresh episodes."""

import contextlib
import dataclasses
import functools
import logging
from pathlib import Path

from stampede.actors.evaluation import Evaluation, evaluates_on_gpu, to_the_end
from stampede.actors.matches import RANDOM, Matches
from stampede.actors.score import OF_MATCHES, Score
from stampede.actors.trace import Trace
from stampede.envs.spaces.resizing import with_rows_like
from stampede.envs.steps.costs import excess_over
from stampede.envs.trials.repeatable import is_repeatable, why_not_repeatable
from stampede.errors import BadInput
from stampede.machine import usable_gpus
from stampede.policies.base import Policy
from stampede.redaction import redacted
from stampede.seeds import own_random_state
from stampede.service.config.load import NAMING_ENVIRONMENT, Overrides, read_overrides
from stampede.service.config.schema import Config
from stampede.service.files.folder import RunFolder
from stampede.service.files.lone_policy import run_or_file
from stampede.service.files.storage import write_output
from stampede.service.trained.opening import StoredPolicy
from stampede.service.training.actor_plan import in_processes
from stampede.threads import torch_threads
from stampede.working_folder import as_command

log = logging.getLogger(__name__)

_OF_EVALUATION = ("env.", "eval.", "model.encoder", "actors.processes")
_OF_TRAINING = ("eval.objective", "eval.minimize", "eval.every_", "eval.video_seconds")
_BATCH = 50  # environments


@as_command()
def evaluate(
    run: str | Path,
    episodes: int = 100,
    seed: int = 0,
    which: str = "best",
    video: str | Path | None = None,
    overrides: Overrides | None = None,
    against: str | Path | None = None,
    trace: str | Path | None = None,
) -> Score:
    """Plays episodes that neither training nor its evaluations have seen. One seed gives every policy the same ones.

    `overrides` change settings under `env` and `eval`. `video` names an MP4 file for one episode, and `trace` a CSV
    file for every step. In a game, the policy plays `against` the best policy of another run, or `random` moves.
    """
    if episodes < 1:
        raise BadInput(f"An evaluation needs at least 1 episode, not {episodes}.")
    if video is not None and Path(video).suffix.lower() != ".mp4":
        raise BadInput(f"A video is an MP4 file, so its name must end in .mp4, unlike {video}.")
    if trace is not None and Path(trace).suffix.lower() != ".csv":
        raise BadInput(f"A trace is a CSV file, so its name must end in .csv, unlike {trace}.")
    stored = StoredPolicy(RunFolder.of_run(run), which)
    given, config = _set_conditions(stored, episodes, overrides or {}), stored.config
    against = RANDOM if against is None and config.eval.objective in OF_MATCHES else against
    named = config.actors.device if config.eval.device == "auto" else config.eval.device
    batch = _BATCH if config.eval.same_episodes and "eval.envs" not in given else config.eval.envs
    try:
        source, policy = stored.with_environment(min(batch, episodes), named, seed)
    except BadInput as error:
        if config.env.kwargs and "env.kwargs" not in given and given & set(NAMING_ENVIRONMENT):
            raise BadInput(f"{error} It was given the run's arguments. To clear them, add 'env.kwargs={{}}'.") from None
        raise
    try:
        opponent = None if against is None else _opponent(against, config, policy)
    except BadInput:
        source.close()
        raise
    wanted = evaluates_on_gpu(source, policy, config.model) if named == "auto" else named == "cuda"
    settings = dataclasses.replace(config.eval, device="cuda" if wanted and usable_gpus() else "cpu")
    if source.batched:
        settings.envs = batch  # a batch's episodes may depend on its size
    if settings.same_episodes and not is_repeatable(source.on(settings.device), policy.spec.with_critic("own")):
        log.warning(f"the seed does not decide the episodes, because {why_not_repeatable(source)}")
    apart = in_processes(config, source, in_step=settings.sample)
    if trace is None:
        source = apart
    elif apart.processes:  # a copy's process hands over only the numbers in its info
        settings.envs = 1
    capture = config.actors.capture and settings.device == "cpu"
    make = Evaluation if against is None else functools.partial(Matches, opponent=opponent)
    with (
        own_random_state(),
        torch_threads(stored.threads_for(policy)),
        contextlib.closing(make(settings, source, policy, capture=capture)) as play,
    ):
        if video is not None:
            write_output(video, to_the_end(play.film(seed)))
        play.trace = rows = None if trace is None else Trace()
        score = play.score(seed)
        if trace is not None and rows:
            write_output(trace, rows.as_csv())
    for key in excess_over(config.constraints, score.costs):
        verdict = "is above" if score.costs else "was never summed to the end, so it may be above"
        log.warning(f"in these episodes, {key} {verdict} its limit of {config.constraints[key]:g}.")
    steps, updates = stored.file.weights.env_steps, stored.file.weights.updates or None
    conditions = redacted(config.env.kwargs)
    score = dataclasses.replace(score, against=None if against is None else redacted(str(against)))
    return dataclasses.replace(score, env_kwargs=conditions, policy=stored.which, env_steps=steps, updates=updates)


def _opponent(against: str | Path, config: Config, policy: Policy) -> Policy | None:
    """The opponent's policy, or None for random moves. It gets as many rows in its sets as the policy has."""
    if policy.spec.agents < 2:
        raise BadInput("Playing against an opponent needs a game with two agents or more.")
    if against == RANDOM:
        return None
    theirs = StoredPolicy(run_or_file(against), "best")
    opponent = theirs.build(with_rows_like(theirs.file.spec, policy.spec))
    if not policy.spec.with_critic("own").fits(opponent.spec.with_critic("own")):
        raise BadInput(f"{against} plays another game: it was trained on {opponent.spec}, not {policy.spec}.")
    if theirs.config.env.wrappers != config.env.wrappers:
        raise BadInput(f"{against} was trained through other env.wrappers, so it would misread this run's game.")
    return opponent


def _set_conditions(stored: StoredPolicy, episodes: int, overrides: Overrides) -> set[str]:
    """Gives the run's config the environment that is to be played. Returns the keys that were overridden."""
    changes = read_overrides(overrides)
    config, given = stored.config, {entry.key for entry in changes}
    # The run's eval.env_kwargs move into env.kwargs of the base layer, so that overrides of env.kwargs win.
    kept = {} if "eval.env_kwargs" in given else config.eval.env_kwargs
    evaluated = {"env.kwargs": config.env.with_kwargs(kept).kwargs, "eval.env_kwargs": {}}
    base = stored.request.base + read_overrides(evaluated | {"eval.episodes": episodes})
    changed = dataclasses.replace(stored.request, base=base, overrides=changes).config()
    if unused := [key for key in given if not key.startswith(_OF_EVALUATION) or key.startswith(_OF_TRAINING)]:
        raise BadInput(
            f"{min(unused)} has no effect on an evaluation, which takes those under env and eval that say how to play."
        )
    stored.play_under(changed, given)
    return given

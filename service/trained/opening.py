"""Opening a finished or running run's policy, without Ray."""

import contextlib
import dataclasses
import functools
import logging
from pathlib import Path

import torch

from stampede.actors.evaluation import OF_MATCHES, Evaluation, Score, evaluates_on_gpu, to_the_end
from stampede.actors.matches import RANDOM, Matches
from stampede.actors.trace import Trace
from stampede.envs.batched.source import source_for
from stampede.envs.source import Source
from stampede.envs.spaces.resizing import with_rows_like, with_rows_of
from stampede.envs.spec import Spec
from stampede.envs.steps.costs import excess_over
from stampede.envs.trials.repeatable import check_hash_seed_of_older_run, is_repeatable, why_not_repeatable
from stampede.errors import BadInput
from stampede.machine import usable_gpus
from stampede.networks.fitting import is_large
from stampede.policies.base import Policy
from stampede.redaction import redacted
from stampede.seeds import derive_seed, own_random_state
from stampede.service.config.load import NAMING_ENVIRONMENT, Overrides, read_overrides
from stampede.service.config.named_code import named_code
from stampede.service.config.schema import Config
from stampede.service.files.folder import CONFIG, RunFolder
from stampede.service.files.lone_policy import run_or_file
from stampede.service.files.policy_file import PolicyFile
from stampede.service.files.storage import write_output
from stampede.service.files.stored import check_limits_kept, stored_policy, stored_request
from stampede.service.files.trust import check_code, still_named
from stampede.service.training.actor_plan import in_processes
from stampede.threads import torch_threads

log = logging.getLogger(__name__)

_OF_EVALUATION = ("env.", "eval.", "model.encoder")
_OF_TRAINING = ("eval.objective", "eval.minimize", "eval.every_", "eval.video_seconds")
_BATCH = 50  # environments


def open_policy(run: str | Path, which: str) -> tuple[Config, Policy]:
    """A run's config, and its `best` or `latest` policy. The environment's code is checked too."""
    folder = RunFolder.of_run(run)
    file, config = stored_policy(folder, which)[1], stored_request(folder).config()
    check_limits_kept(folder, which)
    check_environment(folder, config)
    return config, policy_of(folder, config, file)


def check_environment(folder: RunFolder, config: Config) -> None:
    check_code(folder, (code for code in named_code(config) if code.key.startswith("env.")))


def environment_of(
    config: Config, policy: Policy, count: int, device: str = "auto", seed: int = 0
) -> tuple[Source, Policy]:
    """The environment, and the policy with as many rows in its sets as that has.

    With `env.vector_factory`, the batch that is inspected has `count` environments, and is the one to be played.
    """
    if config.env.name is None:
        raise BadInput("This run learnt from data alone. To play it, give env.id or env.factory.")
    if config.env.external:
        raise BadInput("This run learnt from its clients. To play it, give env.id or env.factory, or serve it.")
    source = source_for(config.env, count, derive_seed(seed, "simulators"))
    source = source if device == "auto" else source.on(device if usable_gpus() else "cpu")
    spec = source.probe()
    try:
        policy = _resized(config, policy, with_rows_of(policy.spec, spec, config.env.max_rows), source)
    except BadInput:
        source.close()
        raise
    if not spec.fits(policy.spec.with_critic("own")):
        source.close()
        raise BadInput(f"{source.name} has changed. The policy was trained on {policy.spec}, but it is now {spec}.")
    check_hash_seed_of_older_run(source, policy.spec.with_critic("own"))
    return source, policy


def _resized(config: Config, policy: Policy, spec: Spec, source: Source) -> Policy:
    """The policy with as many rows in its sets as `spec` has."""
    if spec.sets == policy.spec.sets:
        return policy
    resized = config.algorithm.policy(spec, config.model).eval()
    try:
        resized.load_state_dict(policy.state_dict())
    except RuntimeError:  # as with a user's encoder that flattens the rows
        raise BadInput(f"The policy's weights depend on its number of rows, and {source.name} has another.") from None
    return resized


def threads_for(config: Config, policy: Policy) -> contextlib.AbstractContextManager[None]:
    """One thread for a small network. More would gain little, and wait for each other while a run uses the cores."""
    return torch_threads(torch.get_num_threads() if is_large(policy, config.model) else 1)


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
    folder = RunFolder.of_run(run)
    which, file = stored_policy(folder, which)
    config, given = _conditions(folder, episodes, overrides or {})
    policy = _policy(folder, config, file)
    against = RANDOM if against is None and config.eval.objective in OF_MATCHES else against
    named = config.actors.device if config.eval.device == "auto" else config.eval.device
    batch = _BATCH if config.eval.same_episodes and "eval.envs" not in given else config.eval.envs
    try:
        source, policy = environment_of(config, policy, min(batch, episodes), named, seed)
    except BadInput as error:
        if config.env.kwargs and "env.kwargs" not in given and given & set(NAMING_ENVIRONMENT):
            raise BadInput(f"{error} It was given the run's arguments. To clear them, add 'env.kwargs={{}}'.") from None
        raise
    try:
        opponent = None if against is None else _opponent(against, config, policy, source)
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
    make = Evaluation if against is None else functools.partial(Matches, opponent=opponent)
    with (
        own_random_state(),
        threads_for(config, policy),
        contextlib.closing(make(settings, source, policy)) as play,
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
    steps, updates = file.weights.env_steps, file.weights.updates or None
    conditions = redacted(config.env.kwargs)
    score = dataclasses.replace(score, against=None if against is None else redacted(str(against)))
    return dataclasses.replace(score, env_kwargs=conditions, policy=which, env_steps=steps, updates=updates)


def _opponent(against: str | Path, config: Config, policy: Policy, source: Source) -> Policy | None:
    """None for random moves. The opponent gets as many rows in its sets as the policy has."""
    if policy.spec.agents < 2:
        raise BadInput("Playing against an opponent needs a game with two agents or more.")
    if against == RANDOM:
        return None
    theirs = stored_request(folder := run_or_file(against)).config()
    opponent = policy_of(folder, theirs, stored_policy(folder, "best")[1])
    opponent = _resized(theirs, opponent, with_rows_like(opponent.spec, policy.spec), source)
    if not policy.spec.with_critic("own").fits(opponent.spec.with_critic("own")):
        raise BadInput(f"{against} plays another game: it was trained on {opponent.spec}, not {policy.spec}.")
    if theirs.env.wrappers != config.env.wrappers:
        raise BadInput(f"{against} was trained through other env.wrappers, so it would misread this run's game.")
    return opponent


def _conditions(folder: RunFolder, episodes: int, overrides: Overrides) -> tuple[Config, set[str]]:
    """The run's config with the environment that is to be played, and the keys that were overridden."""
    stored, changes = stored_request(folder), read_overrides(overrides)
    config, given = stored.config(), {entry.key for entry in changes}
    # The run's eval.env_kwargs move into env.kwargs of the base layer, so that overrides of env.kwargs win.
    kept = {} if "eval.env_kwargs" in given else config.eval.env_kwargs
    evaluated = {"env.kwargs": config.env.with_kwargs(kept).kwargs, "eval.env_kwargs": {}}
    base = stored.base + read_overrides(evaluated | {"eval.episodes": episodes})
    changed = dataclasses.replace(stored, base=base, overrides=changes).config()
    if unused := [key for key in given if not key.startswith(_OF_EVALUATION) or key.startswith(_OF_TRAINING)]:
        raise BadInput(
            f"{min(unused)} has no effect on an evaluation, which takes those under env and eval that say how to play."
        )
    check_code(folder, (code for code in still_named(config, changed, given) if code.key != "callbacks"))
    config.env, config.eval = changed.env.with_kwargs(changed.eval.env_kwargs), changed.eval
    config.model.encoder, config.model.encoder_kwargs = changed.model.encoder, changed.model.encoder_kwargs
    return config, given


def policy_of(folder: RunFolder, config: Config, file: PolicyFile) -> Policy:
    """The stored policy, after checking the code of the encoder that the run's own `config` names."""
    check_code(folder, (code for code in named_code(config) if code.key == "model.encoder"))
    return _policy(folder, config, file)


def _policy(folder: RunFolder, config: Config, file: PolicyFile) -> Policy:
    policy = config.algorithm.policy(file.spec, config.model).eval()
    try:
        file.weights.copy_into(policy)
    except RuntimeError as error:
        raise BadInput(f"The stored policy does not fit the model in {folder.describe(CONFIG)}: {error}") from None
    return policy

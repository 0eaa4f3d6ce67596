"""What a config asks to be learnt: the environment and the dataset, inspected once, and the policy that fits them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch

from stampede.algorithms import dqn, sac
from stampede.arrays import Arrays
from stampede.datasets.dataset import Dataset, open_dataset
from stampede.datasets.decisions.files import count_events
from stampede.datasets.episodes import EpisodeSample
from stampede.envs.batched.source import VectorSource, source_for
from stampede.envs.source import Source
from stampede.envs.spaces.finding_sets import Look
from stampede.envs.spec import Spec
from stampede.envs.steps.goals import LONGEST, has_goals
from stampede.envs.trials.repeatable import observe_random_play
from stampede.errors import BadInput
from stampede.importing import carrying, import_callable
from stampede.networks.fitting import fitted, fitted_sets
from stampede.policies.base import Policy
from stampede.seeds import derive_seed
from stampede.service.config.schema import Config
from stampede.service.serving.external.settings import check_for_clients
from stampede.service.training.changed_scales import play_episodes
from stampede.service.training.inspector import Inspector
from stampede.service.training.learnt import Learnt
from stampede.service.training.logged_data import (
    SAMPLED_STEPS,
    check_dataset_settings,
    learnt_before,
    read_dataset,
    spec_of_data,
)
from stampede.service.training.warm_start import WarmStart
from stampede.service.training.watchdog import feed_watchdogs
from stampede.tensors import to_device

_RELABELLING = dqn.Config, sac.Config


@dataclass(frozen=True)
class Task:
    source: Source | None
    make_policy: Callable[[], Policy]
    policy: Policy  # as the run starts out
    dataset: Dataset | None
    declared: Spec  # after a resume or a warm start, the policy's own may have other bounds
    eval_source: Source | None = None  # if evaluation has other conditions, or must not take the learner's batch
    warm_start: WarmStart | None = None
    sample: Arrays | None = None  # of the dataset's episodes, for estimates where there is no environment
    learnt: Learnt = field(default_factory=Learnt)  # the logged rows that the policy will have learnt from


def check_names(config: Config) -> None:
    """Refuses what needs no environment to tell. It imports the user's modules, so that a cluster can be sent them."""
    if config.dataset.path is not None:
        check_dataset_settings(config, has_env=config.env.name is not None)
    elif config.algorithm.needs_dataset:
        raise BadInput(f"{config.algorithm.name} learns from logged data. Set dataset.path.")
    if config.env.name and config.env.external:
        check_for_clients(config)
    elif config.env.name or config.dataset.path is None:
        source_for(config.env)
    if config.model.encoder:
        import_callable(config.model.encoder, "model.encoder")


def inspect_task(
    config: Config,
    report: Callable[[str, int, int], None] = feed_watchdogs,
    earlier: Spec | None = None,
    warm_start: WarmStart | None = None,
    inspector: Inspector | None = None,
) -> Task:
    """`report` gets the name of what is counted, the number done and the total. `earlier` is a resumed run's spec."""
    inspector, dataset, sample, states = inspector or Inspector(config), None, None, None
    check_names(config)
    source, played = inspector.probe(config.env) if config.env.name else (None, None)

    playable = None if config.env.external else source

    def look(number: int) -> Arrays:
        return inspector.run(observe_random_play, playable, played, number) if playable else {}

    if config.dataset.path is None:
        assert source and played
        hindsight = earlier.hindsight if earlier else _hindsight(config, source, played)
        make_policy, policy = _policy(config, spec := played, earlier, warm_start, look, hindsight)
        learnt = learnt_before(config, spec, bool(earlier), warm_start, report)
    else:
        if not earlier:
            config.dataset.log_events = count_events(config.dataset.path)
        with open_dataset(config.dataset, warm_start.spec if warm_start else earlier) as reader:
            spec = spec_of_data(reader, config.env, played)
            make_policy, policy = _policy(config, spec, earlier, warm_start, look)
            spec = replace(spec, sets=policy.spec.sets)
            before = learnt_before(config, spec, bool(earlier), warm_start, report)
            states = EpisodeSample(reader.total_steps, SAMPLED_STEPS) if warm_start else None
            dataset, learnt, sample = read_dataset(config, reader, spec, policy, before, states, report)
    if warm_start:
        progress = feed_watchdogs if inspector.is_remote else report  # which cannot be sent
        play = functools.partial(inspector.run, functools.partial(play_episodes, report=progress), source)
        warm_start.load_into(policy, to_device(states.rows, "cpu") if states else play if playable else {})
    eval_source = source and _eval_source(config, source, policy.spec, inspector)
    declared = replace(spec, sets=policy.spec.sets)
    return Task(source, make_policy, policy, dataset, declared, eval_source, warm_start, sample, learnt)


def _hindsight(config: Config, source: Source, spec: Spec) -> int:
    """`Spec.hindsight` for a new run. If there are goals, the source's notices say what becomes of them."""
    if not (has_goals(spec.observations) and config.replay.hindsight and isinstance(config.algorithm, _RELABELLING)):
        return 0
    why_not = source.why_no_hindsight if config.model.memory == "none" else "stored memories are of the real goals"
    source.notices.append(
        f"Goals are not relabelled in hindsight, because {why_not}."
        if why_not
        else "Goals are relabelled in hindsight. To change that: replay.hindsight."
    )
    return 0 if why_not else LONGEST


def _as_before(spec: Spec, earlier: Spec | None) -> Spec:
    """A resumed run keeps the spaces that it began with: its weights depend on their bounds and on agents' places."""
    if earlier and not spec.fits(earlier):
        raise BadInput(f"The environment has changed. The run was trained on {earlier}, but it is now {spec}.")
    return earlier or spec


def _eval_source(config: Config, source: Source, trained: Spec, inspector: Inspector) -> Source | None:
    if not (config.eval.env_kwargs and config.eval.episodes):
        return source.without_kept_batch() if isinstance(source, VectorSource) else None
    try:
        with inspector.apart() as other:
            source, spec = other.probe(config.env.with_kwargs(config.eval.env_kwargs), for_evaluation=True)
    except BadInput as error:
        raise BadInput(f"eval.env_kwargs: {error}") from None
    if not spec.fits(trained.with_critic("own")):
        raise BadInput(f"eval.env_kwargs must leave the spaces as they are, {trained}, but makes them {spec}.")
    return source


def _policy(
    config: Config, spec: Spec, earlier: Spec | None, warm_start: WarmStart | None, look: Look, hindsight: int = 0
) -> tuple[Callable[[], Policy], Policy]:
    """A function that makes the policy, and its result. A new run's `config.model` is fitted to the task here."""
    spec = warm_start.spec_for(spec, config.env.max_rows) if warm_start else _as_before(spec, earlier)
    if earlier and earlier.costs != tuple(config.constraints):
        raise BadInput(
            f"A run that resumes may change its limits, but not their keys: {', '.join(earlier.costs) or 'none'}. "
            "Start a new run from this one, with run.init_from."
        )
    spec = replace(spec, costs=tuple(config.constraints), hindsight=hindsight)
    if not (earlier or warm_start):
        spec = fitted_sets(config.model, spec, config.env.max_rows, look)
        config.model = fitted(config.model, spec)
        if hindsight and config.model.relative_goals is None:  # a user's encoder gets the goals as they are
            config.model.relative_goals = not config.model.encoder
    model = config.model
    make_policy = carrying(model.encoder, "model.encoder", functools.partial(config.algorithm.policy, spec, model))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(config.seed, "policy"))
        return make_policy, make_policy()

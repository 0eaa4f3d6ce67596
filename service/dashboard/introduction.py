"""The lines that a run prints about its task and its layout before it starts."""

import functools
import math
from collections.abc import Iterator

from gymnasium import spaces

from stampede.envs.spaces.finding_sets import candidates
from stampede.envs.spaces.sets import RowSet
from stampede.envs.spec import MASK, Spec
from stampede.importing import is_transient
from stampede.learner.saved import Saved
from stampede.learner.statistics import normalizers_of
from stampede.networks.inputs import chosen_kinds, input_for, is_picture, sides_of
from stampede.service.config.schema import keys
from stampede.service.training.plan import Plan

_KINDS = {"vector": "a vector of {}", "image": "an image of {}", "grid": "a grid of {}"}


def introduction(plan: Plan, earlier_starts: int, saved: Saved | None) -> Iterator[str]:
    config, dataset = plan.config, plan.dataset
    yield f"Training {config.algorithm.name} on {plan.source.name if plan.source else 'data alone'}: {plan.spec}"
    yield from plan.source.notices if plan.source else ()
    if (team := plan.spec.team) and team.critic != getattr(config.algorithm, "critic", team.critic):
        yield "The team has no state(), so the critic sees all agents' observations instead."
    yield from _inputs(plan)
    yield from _open_actions(plan)
    if config.learner.device == "cpu" and any(is_picture(input_for(part, config.model)) for part in plan.spec.parts):
        yield "The learner runs on the CPU. Learning from images is many times faster on a GPU."
    for key in (key.name for key in keys(config) if key.name != "name" and is_transient(key.value)):
        yield (
            f"{key} holds a Python object that other processes cannot import. To resume or evaluate this run in "
            f"another process, give {key} again among the overrides."
        )
    if plan.warm_start:
        yield plan.warm_start.describe()
    if saved:
        yield f"Resuming at {saved.counters.env_steps:,} steps and {saved.counters.updates:,} updates."
    elif earlier_starts:
        yield "The run has no checkpoint yet, so it starts from the beginning."
    if dataset:
        offline = config.dataset.offline_updates
        yield (
            f"Dataset: {dataset.steps:,} steps, {dataset.episodes:,} finished episodes, mean return "
            f"{dataset.mean_return:,.1f}. Offline {'throughout' if offline is None else f'for {offline:,} updates'}."
        )
        yield from dataset.description
    if plan.colocated:
        yield f"The learner plays {config.actors.envs:,} environments itself."
        if config.checkpoint.replay and not plan.saves_buffer and plan.learner.experience.takes_datasets:
            yield "Its replay buffer is too large for checkpoints, so a run that resumes warms up again."
    elif config.actors.count:
        yield f"Actors ({config.actors.device}): {config.actors.count}, with {config.actors.envs} environments each."
        total = config.actors.count * config.actors.envs
        if config.actors.total_envs not in (None, total):
            yield f"That is {total} in all, the nearest to actors.total_envs={config.actors.total_envs}."


def _inputs(plan: Plan) -> Iterator[str]:
    """For each part of an observation: what it is taken for, how it is scaled, and the setting that changes that."""
    model = plan.config.model
    switch = ["algorithm.normalize_observations"] * hasattr(plan.config.algorithm, "normalize_observations")
    standardised = {key for normalizer in normalizers_of(plan.policy) for key in normalizer.keys}
    possible = {key for each in candidates(plan.spec) for key in each.arrays}
    yield from map(functools.partial(_set, plan.spec), plan.spec.sets)
    for part in (part for part in plan.spec.parts if not part.in_set):
        how = input_for(part, model)
        if part.key in standardised:
            scaling = "standardised by channel" if how.by_channel else "standardised"
        else:
            scaling = "not scaled" if how.scale == 1 or model.encoder else f"divided by {1 / how.scale:g}"
        if model.encoder:
            taken, change = f"given to {model.encoder}, {scaling}", ", ".join(["model.encoder", *switch])
        elif part.categorical:
            taken, change = "categories, one-hot", "model.encoder"
        else:
            wording = (_KINDS | {"board": "a board of {}"})["image" if is_picture(how) else how.kind]
            taken = wording.format("x".join(map(str, how.sides)) or math.prod(part.shape)) + f", {scaling}"
            others = [kind for kind in _KINDS if kind != how.kind] if len(sides_of(part)) in (2, 3) else []
            changes = [f"model.{kind}s={part.key}" for kind in others] + ["model.sets"] * (part.key in possible)
            change = " or ".join(changes + switch * how.standardised) or "model.encoder"
        yield f"  {part.key}: {taken}. To change that: {change}."
    tables = {part.key for part in plan.spec.parts if len(part.shape) == 2 and not (part.in_set or model.encoder)}
    for each in (each for each in candidates(plan.spec) if each.choices and each.flags != MASK):
        for key in sorted(tables.intersection(each.arrays).difference(chosen_kinds(model))):
            yield f"  {key} may be padded. {_not_a_set(plan.spec, f'rows: {key}, flags: {each.flags}')}"
    for part in () if plan.spec.team else plan.spec.state_parts:
        name = ".".join(map(str, part.path))
        yield f"  {name}: for the critic alone. To change that: env.critic_keys, env.observation_keys."


def _set(spec: Spec, rows: RowSet) -> str:
    actions = [key for key, choice in spec.action_tree.choice_keys.items() if choice in rows.choices]
    chosen = f"{' and '.join(actions)} chooses a row" if actions else "no action chooses a row"
    if spec.is_sequence(rows):
        name, flags, change = str(rows.flags).rpartition(".")[0], "", "env.max_rows"
        if rows.ordered:
            return f"  {name}: up to {rows.rows} rows. {_not_a_set(spec, f'rows: {name}')}"
    else:
        name, change = ", ".join(rows.arrays), f"model.vectors={rows.arrays[0]}"
        flags = f" with the flags {rows.flags}" if rows.flags else ""
    taken = f"a set of up to {rows.rows} rows{flags}, in any order; {chosen}"
    return f"  {name}: {taken}. To change that: model.sets or {change}."


def _not_a_set(spec: Spec, entry: str) -> str:
    choices = " or ".join([*spec.action_tree.choice_keys, "null"])
    return (
        "Each row keeps its place, and absent rows are not masked. If the order means nothing, a set learns faster: "
        f"'model.sets=[{{{entry}, action: ACTION}}]', where ACTION chooses row k with value k, and is {choices}."
    )


def _open_actions(plan: Plan) -> Iterator[str]:
    """Says how a Box of actions with an infinite bound is explored."""
    actions = plan.declared.actions
    if isinstance(actions, spaces.Box) and not actions.is_bounded():
        short = plan.declared.action_tree.bounded.all()
        explored = f"up to the last value of {actions.dtype}" if short else "in steps of about 1"
        yield f"  An action with an infinite bound is explored {explored}. To change that, give its Box both bounds."

"""What a run says about itself before it starts."""

from collections.abc import Iterator

from stampede.learner.saved import Saved
from stampede.service.plan import Plan


def introduction(plan: Plan, earlier_starts: int, saved: Saved | None) -> Iterator[str]:
    config, dataset = plan.config, plan.dataset
    yield f"Training {config.algorithm.name} on {plan.source.name if plan.source else 'data alone'}: {plan.spec}"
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
        yield from dataset.notices
    if config.actors.count:
        yield f"Actors ({config.actors.device}): {config.actors.count}, with {config.actors.envs} environments each."

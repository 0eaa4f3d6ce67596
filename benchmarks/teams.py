"""Trains `mappo-spread` with shared and with separate weights, and prints one JSON line for each seed.

    python benchmarks/teams.py [key=value ...]

Exits 1 unless each last policy beats random play and the run's first checkpoint by five standard errors, within 300 s.
"""

import dataclasses
import itertools
import json
import math
import statistics
import sys
import tempfile
import time
from pathlib import Path

from learn import stampede
from mpe2 import simple_spread_v4

from stampede.actors.evaluation import Evaluation, Score
from stampede.service.files.checkpoints import Checkpoints
from stampede.service.files.storage import Storage
from stampede.service.trained import environment_of, open_policy

EPISODES = 200


def random_returns() -> list[float]:
    env, returns = simple_spread_v4.parallel_env(), [0.0] * EPISODES
    for episode in range(EPISODES):
        env.reset(seed=episode)
        while env.agents:
            actions = {agent: env.action_space(agent).sample() for agent in env.agents}
            returns[episode] += sum(env.step(actions)[1].values())
    return returns


def last_and_first(run: Path) -> tuple[Score, Score]:
    """Takes the run's later checkpoints away, so that the first is the newest."""
    config, policy = open_policy(run, "latest")
    episodes = dataclasses.replace(config.eval, episodes=EPISODES)
    evaluation = Evaluation(episodes, environment_of(config, policy), policy)
    last = evaluation.score(0)
    for later in sorted(run.glob("checkpoints/learner-*"))[1:]:
        later.unlink()
    Checkpoints(Storage(run), 1, print).read_learner().weights.copy_into(policy)
    return last, evaluation.score(0)


def main() -> int:
    returns, missed = random_returns(), False
    for seed, agents in itertools.product(range(3), ["shared", "separate"]):
        with tempfile.TemporaryDirectory() as folder:
            began, kept = time.monotonic(), ["checkpoint.every_seconds=10", "checkpoint.keep=100"]
            words = [f"model.agents={agents}", f"seed={seed}", f"run.dir={folder}", *kept, *sys.argv[1:]]
            stampede("train", "mappo-spread", *words)
            seconds, (last, first) = time.monotonic() - began, last_and_first(Path(folder))
        rivals = (statistics.fmean(returns), statistics.stdev(returns)), (first.return_mean, first.return_std)
        lead = min((last.return_mean - mean) / math.hypot(last.return_std, std) for mean, std in rivals) * EPISODES**0.5
        figures = {"random": rivals[0][0], "first": first.return_mean, "last": last.return_mean}
        figures |= {"standard_errors_ahead": lead, "seconds": seconds}
        missed |= not (met := lead > 5 and seconds <= 300)
        rounded = {key: round(value, 1) for key, value in figures.items()}
        print(json.dumps({"agents": agents, "seed": seed, **rounded, "met": met}), flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())

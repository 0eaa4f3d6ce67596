"""Serves a weak policy, learns a better one from its log, and changes to that if the estimate says so.

From this folder: python serve_and_learn.py [SEED]
"""

import sys
import tempfile
from pathlib import Path

import gymnasium as gym
from warehouse import Warehouse

import stampede


def work(client, shifts, first_seed):
    """The warehouse's own program, which knows only the server's address. Returns the bins shipped in a mean shift."""
    env, shipped = gym.wrappers.TimeLimit(Warehouse(), 100), 0.0
    for seed in range(first_seed, first_seed + shifts):
        episode, (observation, _), over = client.start_episode(), env.reset(seed=seed), False
        while not over:
            observation, reward, terminated, truncated, _ = env.step(client.get_action(episode, observation))
            if reward:
                client.log_returns(episode, reward)
            shipped, over = shipped + reward, terminated or truncated
        client.end_episode(episode, observation, terminated)
    return shipped / shifts


seed = int(sys.argv[1]) if sys.argv[1:] else 0
Path("runs").mkdir(exist_ok=True)
folder = Path(tempfile.mkdtemp(prefix="loop-", dir="runs"))
weak, log, better = folder / "weak", folder / "log", folder / "better"
settings = {"seed": seed, "run.backend": "local"}

stampede.train("warehouse.yaml", settings | {"run.dir": weak, "run.steps": 2000})
with stampede.serving(weak, port=0, log=log, explore=0.2) as url:
    client = stampede.Client(url)
    before = work(client, 1000, first_seed=0)

    learning = {"dataset.path": log, "run.init_from": weak, "run.updates": 5000}
    stampede.train("iql", settings | learning | {"run.dir": better})
    found = stampede.estimate(better, gamma=1)
    print(
        f"Estimate: {found.policy_value:.1f} bins a shift, against {found.served_value:.1f}. Verdict: {found.verdict}."
    )

    if found.verdict == "better":
        client.change_policy(better)
    print(f"Shipped {before:.1f} bins a shift before, and {work(client, 100, first_seed=1000):.1f} after.")

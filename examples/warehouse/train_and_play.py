"""Trains from Python, then plays the policy in a plain loop. From this folder: python train_and_play.py [STEPS]"""

import sys

from warehouse import Warehouse

from stampede import load_policy, train

summary = train("warehouse.yaml", {"run.steps": sys.argv[1]} if sys.argv[1:] else {})
player = load_policy(summary.run_dir)

env = Warehouse()
observation, info = env.reset(seed=0)
player.reset()
shipped = 0.0
for _ in range(100):
    observation, reward, terminated, _, info = env.step(player.act(observation, info))
    shipped += reward
    if terminated:
        break
print(f"Shipped {shipped:.0f} bins.")

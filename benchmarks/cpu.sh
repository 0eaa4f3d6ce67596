#!/usr/bin/env bash
# The learning runs for two cores and no GPU. From the repository's root: benchmarks/cpu.sh [dqn] [ppo] [memory]
learn() { python benchmarks/learn.py "$@" || missed=1; }
missed=0

dqn() {
  learn --seeds 0 1 2 3 4 --at-least 475 --within 120 -- dqn-cartpole
}

ppo() {
  learn --at-least 475 --within 180 -- ppo-cartpole
  learn --at-least -100 --within 180 -- ppo-cartpole env.id=Acrobot-v1
  for distribution in normal tanh_normal beta; do
    learn --at-least -200 --within 180 -- ppo-pendulum model.distribution=$distribution
  done
}

memory() {
  local recall="ppo-cartpole env.factory=stampede.envs.recall:Recall run.steps=1e5 run.target_return=1 eval.episodes=200"
  learn --episodes 1000 --at-least 0.99 -- r2d2-memory
  learn --episodes 1000 --at-least 0.99 -- $recall model.memory=lstm
  learn --episodes 1000 --at-most 0.3 -- r2d2-memory model.memory=none
  learn --episodes 1000 --at-most 0.3 -- $recall
}

for suite in ${@:-dqn ppo memory}; do "$suite"; done
exit $missed

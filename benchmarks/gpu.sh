#!/usr/bin/env bash
# The learning runs for one GPU and 16 cores. From the repository's root: benchmarks/gpu.sh [cartpole] [pong] ...
# Runs are kept in $RUNS, by default runs/benchmarks.
runs=$(realpath -m "${RUNS:-runs/benchmarks}")
export PYTHONPATH=$PWD:$PWD/examples/maze${PYTHONPATH:+:$PYTHONPATH}
learn() { python benchmarks/learn.py --keep "$runs/$1" "${@:2}"; }

cartpole() {
  learn cartpole --at-least 475 -- dqn-cartpole actors.device=cuda
}

pong() {
  learn pong --seeds 0 --episodes 8 --at-least 0 -- dqn-atari actors.device=cuda run.seconds=190 run.target_return=8
}

maze() { # all six at once: this compares learning, not speed
  for capture in true false; do
    for seed in 0 1 2; do
      learn maze-$capture --seeds $seed --at-least 0.9 -- examples/maze/maze.yaml actors.device=cuda run.steps=1e5 \
        actors.capture=$capture actors.compile=$capture learner.capture=$capture learner.compile=$capture &
    done
  done
  wait
}

cheetah() {
  learn cheetah --episodes 20 --at-least 3000 -- ppo-mujoco run.target_return=3500 eval.every_seconds=3
}

cql() {
  python -m stampede train ppo-mujoco run.target_return=2800 eval.every_seconds=1 run.dir="$runs/teacher"
  python -m stampede record "$runs/teacher" --steps 100000 --noise 0.15 --output "$runs/medium"
  learn cql --seeds 0 --episodes 20 --policy latest -- cql-mujoco dataset.path="$runs/medium" run.updates=80000
}

for suite in ${@:-cartpole pong maze cheetah cql}; do "$suite"; done

#!/usr/bin/env bash
# The CQL runs for two cores. From the repository's root: benchmarks/offline.sh [public] [recorded]
# `public` needs $DATA, a folder with cartpole-expert.npz and pendulum-expert.npz (see docs/benchmarks.md).
learn() { python benchmarks/learn.py "$@" || missed=1; }
missed=0

public() {
  learn --at-least 450 --within 300 -- cql-cartpole dataset.path="$DATA/cartpole-expert.npz"
  learn --at-least -250 --within 300 -- cql-pendulum dataset.path="$DATA/pendulum-expert.npz"
}

recorded() {
  local runs=${RUNS:-runs/benchmarks}
  python -m stampede train ppo-pendulum run.dir="$runs/teacher" run.target_return=-180 eval.every_seconds=3
  python -m stampede record "$runs/teacher" --steps 40000 --epsilon 0.05 --epsilon 1 --output "$runs/mixed"
  python -m stampede record "$runs/teacher" --steps 4000 --output "$runs/narrow"
  learn --seeds 0 -- cql-pendulum dataset.path="$runs/mixed" algorithm.penalty=1
  for penalty in 10 0; do # Pendulum pays no reward above 0, so any Q above 0 is too high
    learn --seeds 0 --keep "$runs/narrow-$penalty" -- cql-pendulum dataset.path="$runs/narrow" algorithm.penalty=$penalty
    grep -o '"learner/q": [^,]*' "$runs/narrow-$penalty/seed-0/metrics.jsonl" | tail -n 1
  done
}

for suite in ${@:-public recorded}; do "$suite"; done
exit $missed

# Implicit Q-learning, the first thing to try on logged data; give it dataset.path
run:
  updates: 20_000
model:
  hidden: [128, 128]
  widen: true
algorithm:
  name: iql
  target_tau: 0.02
optimizer:
  lr: 1e-3
  lr_end: 1e-5
actors:
  total_envs: 4
  chunk: 16
replay:
  alpha: 0
  samples_per_insert: 128
  slack: 128
learner:
  batch_size: 256
  tf32: true
eval:
  episodes: 50
  envs: 50

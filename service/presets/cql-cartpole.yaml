# Discrete CQL on CartPole-v1; give it a dataset.path, or it learns online
env:
  id: CartPole-v1
run:
  updates: 10_000
model:
  hidden: [120, 84]
algorithm:
  name: cql
  penalty: 1
  n_step: 3
  target_tau: 0.01
  epsilon: {start: 0.2, end: 0.02, steps: 20_000}
optimizer:
  lr: 1e-3
  lr_end: 1e-4
actors:
  count: 1
  envs: 16
  chunk: 16
replay:
  alpha: 0
learner:
  batch_size: 256
  publish_every: 64
eval:
  every_seconds: 3
  episodes: 50
  envs: 50

# Continuous CQL on Pendulum-v1; give it a dataset.path, or it learns online
env:
  id: Pendulum-v1
run:
  updates: 8000
model:
  hidden: [64, 64]
algorithm:
  name: cql
  penalty: 4
  cloning_updates: 2000
  policy_lr: 1e-3
  target_tau: 0.02
optimizer:
  lr: 3e-3
  lr_end: 3e-4
  max_grad_norm: null
actors:
  count: 1
  envs: 8
  chunk: 16
replay:
  alpha: 0
  samples_per_insert: 32
learner:
  batch_size: 128
  publish_every: 64
eval:
  episodes: 100
  envs: 50

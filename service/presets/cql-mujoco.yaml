# Continuous CQL on HalfCheetah-v5; needs the mujoco extra and wants a dataset.path
env:
  id: HalfCheetah-v5
run:
  updates: 500_000
model:
  hidden: [256, 256, 256]
algorithm:
  name: cql
  penalty: 5 # in scaled rewards
  layer_norm: true # without it, values diverge on narrow data
  policy_lr: 1e-4
optimizer:
  lr: 3e-4
  max_grad_norm: null
actors:
  count: 1
  envs: 8
  chunk: 16
replay:
  capacity: 1_000_000
  warmup: 5000
  alpha: 0
  samples_per_insert: 256
learner:
  batch_size: 256
  bf16: true
  tf32: true
  publish_every: 512

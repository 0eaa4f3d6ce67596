# DQN on CartPole-v1; a start for small discrete tasks
env:
  id: CartPole-v1
run:
  steps: 600_000
  target_return: 500
model:
  hidden: [120, 84]
algorithm:
  name: dqn
  gamma: 0.997
  n_step: 16
  huber: null
  target_every: 25
  epsilon: {end: 0.05, steps: 20_000}
optimizer:
  lr: 2e-3
  lr_end: 1e-4
actors:
  count: 1
  envs: 128
  chunk: 16
replay:
  capacity: 100_000
  warmup: 1000
  samples_per_insert: 8
  slack: 4096
learner:
  batch_size: 256
  tf32: true
  publish_every: null
eval:
  every_seconds: 1
  episodes: 50
  envs: 50

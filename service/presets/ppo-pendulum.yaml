# PPO on Pendulum-v1; a start for small continuous tasks
env:
  id: Pendulum-v1
run:
  steps: 300_000
model:
  hidden: [64, 64]
  activation: tanh
algorithm:
  name: ppo
  gamma: 0.95
  epochs: 10
  entropy: 0.01
optimizer:
  lr: 2e-3
  lr_end: 0
  eps: 1e-5
  max_grad_norm: 0.5
actors:
  count: 1
  envs: 32
  chunk: 128
learner:
  batch_size: 512
eval:
  every_seconds: 10
  episodes: 100
  envs: 50

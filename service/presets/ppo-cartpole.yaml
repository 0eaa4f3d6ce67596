# PPO on CartPole-v1; a start for small discrete tasks
env:
  id: CartPole-v1
run:
  steps: 400_000
  target_return: 500
model:
  hidden: [64, 64]
  activation: tanh
algorithm:
  name: ppo
  epochs: 6
  entropy: 0.003
optimizer:
  lr: 2e-3
  lr_end: 0
  eps: 1e-5
  max_grad_norm: 0.5
actors:
  count: 1
  envs: 32
  chunk: 64
learner:
  batch_size: 512
eval:
  every_seconds: 1
  episodes: 50
  envs: 50

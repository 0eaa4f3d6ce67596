# Munchausen DQN on CartPole-v1
env:
  id: CartPole-v1
run:
  steps: 400_000
  target_return: 475
model:
  hidden: [120, 84]
algorithm:
  name: munchausen # imports munchausen.py
  target_every: 25
  epsilon: {steps: 20_000}
optimizer:
  lr: 1e-3
actors:
  count: 1
  chunk: 16
  device: cpu
replay:
  capacity: 100_000
  warmup: 1000
learner:
  batch_size: 256
eval:
  every_seconds: 1
  episodes: 20
  envs: 20

# PPO on HalfCheetah-v5; needs the mujoco extra
env:
  id: HalfCheetah-v5
run:
  steps: 10_000_000
model:
  hidden: [256, 256]
  activation: tanh
algorithm:
  name: ppo
  epochs: 10
  max_lag: 1
  initial_std: 0.6
optimizer:
  lr: 5e-4
  lr_end: 0
  eps: 1e-5
  max_grad_norm: 0.5
actors:
  envs: 32
  chunk: 32
  device: cpu # so small a network is done before a shared GPU has found time for it
learner:
  batch_size: 1024

# PPO on HalfCheetah-v5 and the other MuJoCo tasks; needs the mujoco extra
env:
  id: HalfCheetah-v5
run:
  steps: 3_000_000
model:
  hidden: [256, 256]
  activation: tanh
algorithm:
  name: ppo
  epochs: 10
  initial_std: 0.5
  desired_kl: 0.015
optimizer:
  lr: 3e-4
  lr_end: 0
  eps: 1e-5
  max_grad_norm: 0.5
actors:
  total_envs: 28
  chunk: 144
learner:
  batch_size: 256
eval:
  every_steps: 250_000
  episodes: 20
  envs: 20

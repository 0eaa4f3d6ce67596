# PPO for an environment that nobody has tuned for; give it env.id or env.factory
run:
  steps: 1_000_000
model:
  hidden: [64, 64]
  widen: true
  layer_norm: true
algorithm:
  name: ppo
  gamma: 0.99
  epochs: 10
  entropy: 0.01
  entropy_end: 0
  initial_std: 0.6
  noise_steps: 16
  sequence: 24
optimizer:
  lr: 1e-3
  lr_end: 0
  eps: 1e-5
  max_grad_norm: 0.5
actors:
  total_envs: 28
  total_chunk: 2016
learner:
  batch_size: 256
eval:
  episodes: 20
  envs: 20

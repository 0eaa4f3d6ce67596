# PPO with a centralised critic on mpe2's simple_spread; a start for teams; needs the teams extra
env:
  factory: mpe2.simple_spread_v4:parallel_env
run:
  steps: 200_000
model:
  hidden: [64, 64]
  activation: tanh
algorithm:
  name: ppo
  critic: state
  gamma: 0.95
  gae_lambda: 0.9
  epochs: 5
  entropy: 0.01
  entropy_end: 0
  max_lag: 1
  sequence: 13
optimizer:
  lr: 3e-3
  lr_end: 0
  eps: 1e-5
  max_grad_norm: 0.5
actors:
  count: 2 # the environment is far slower than the learner
  envs: 16
  chunk: 52
learner:
  batch_size: 1024
eval:
  every_seconds: 30
  episodes: 25
  envs: 25

# PPO against itself and its earlier selves, for a PettingZoo game; give it env.factory
run:
  steps: 3_000_000
model:
  hidden: [256, 256]
  layer_norm: true
algorithm:
  name: self_play
  gamma: 0.99
  gae_lambda: 0.8
  epochs: 2
  entropy: 0.1
  entropy_end: 0.02
  shared_torso: true
  normalize_observations: true
  max_lag: 1
optimizer:
  lr: 1e-3
  lr_end: 0
  eps: 1e-5
  max_grad_norm: 0.5
actors:
  total_envs: 64
  total_chunk: 2048
learner:
  batch_size: 512
eval:
  objective: rating
  episodes: 200
  envs: 50

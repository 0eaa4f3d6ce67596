# PPO against itself and its earlier selves, for a PettingZoo game; give it env.factory
run:
  steps: 3_000_000
model:
  board: [32, 16]
  hidden: [128, 128]
  layer_norm: true
  agents: indexed
  distribution: tanh_normal # whose entropy is bounded, as that of a choice is
algorithm:
  name: self_play
  gamma: 0.95
  gae_lambda: 0.5
  epochs: 2
  entropy: 0.3
  entropy_end: 0.1
  value_weight: 0.25
  shared_torso: true
  max_lag: 1
optimizer:
  lr: 3e-3
  lr_end: 0
  eps: 1e-5
  max_grad_norm: 0.5
actors:
  total_envs: 64
  total_chunk: 2048
learner:
  batch_size: 256
eval:
  objective: rating
  every_seconds: 20
  episodes: 200
  envs: 50

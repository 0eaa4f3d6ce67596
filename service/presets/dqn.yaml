# DQN for discrete actions in an environment that nobody has tuned for; give it env.id or env.factory
run:
  steps: 200_000
model:
  hidden: [128, 128]
  widen: true
  layer_norm: true
algorithm:
  name: dqn
  n_step: 4
  cut_traces: 0.3
  huber: null
  target_every: 50
  epsilon: {end: 0.1, steps: 30_000, longest_repeat: 100}
optimizer:
  lr: 1e-3
  lr_end: 0
actors:
  total_envs: 14
  total_chunk: 224
replay:
  capacity: 200_000
  warmup: 2000
  samples_per_insert: 32
  slack: 512
  alpha: 0.3
learner:
  batch_size: 256
  tf32: true
eval:
  episodes: 20
  envs: 20

# SAC for Box actions in an environment that nobody has tuned for; give it env.id or env.factory
run:
  steps: 100_000
model:
  hidden: [128, 128]
  widen: true
algorithm:
  name: sac
  n_step: 4
  cut_traces: 1.0
  atoms: 51
  target_tau: 0.01
  policy_every: 2
  initial_alpha: 0.01
  entropy_fall: 1.5
  noise_steps: 32
  noise_share: 0.25
  random_steps: 10_000
  zero_margin: 0.05
optimizer:
  lr: 1e-3
  lr_end: 1e-4
actors:
  total_envs: 4
  total_chunk: 64
replay:
  capacity: 500_000
  warmup: 1000
  samples_per_insert: 128
  slack: 128
  alpha: 0
learner:
  batch_size: 128
  tf32: true
eval:
  episodes: 20
  envs: 20

# FlashSAC, which learns the most from few steps; for Box actions and a GPU; give it env.id or env.factory
run:
  steps: 250_000
model:
  hidden: [128]
  blocks: 2
algorithm:
  name: sac
  critic_width: 2
  atoms: 101
  target_tau: 0.01
  policy_every: 2
  initial_alpha: 0.01
  noise_steps: 64
  noise_share: 0.25
  random_steps: 10_000
optimizer:
  lr: 3e-4
  lr_end: 1.5e-4
  max_grad_norm: null
actors:
  total_envs: 8
  chunk: 16
replay:
  capacity: 1_000_000
  warmup: 5000
  samples_per_insert: 512
  slack: 512
  alpha: 0
learner:
  batch_size: 512
  bf16: true
  tf32: true
  publish_every: 128
eval:
  every_steps: 50_000
  episodes: 20
  envs: 20

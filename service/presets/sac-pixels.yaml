# FlashSAC from pictures, for Box actions and a GPU; its own task needs the dm-control extra
env:
  id: cheetah-run
  pixels: true
  frame_stack: 3
run:
  steps: 125_000 # DeepMind Control repeats each action twice
model:
  hidden: [128]
  blocks: 2
  bottleneck: 128
algorithm:
  name: sac
  n_step: 3
  critic_width: 2
  atoms: 101
  target_tau: 0.01
  policy_every: 2
  initial_alpha: 0.01
  noise_steps: 16
  hold_noise: true
  shift: 4
  share_encoder: true
  prediction: 1
optimizer:
  lr: 3e-4
  lr_end: 1.5e-4
  max_grad_norm: null
actors:
  total_envs: 8
  chunk: 16
  count: 2
replay:
  capacity: 500_000
  warmup: 2000
  samples_per_insert: 256
  slack: 512
  alpha: 0
learner:
  batch_size: 256
  bf16: true
  tf32: true
  publish_every: 128
eval:
  every_steps: 25_000
  episodes: 20
  envs: 10

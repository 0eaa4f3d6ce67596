# SAC on HalfCheetah-v5 and the other MuJoCo tasks; needs the mujoco extra and wants a GPU
env:
  id: HalfCheetah-v5
run:
  steps: 1_200_000
model:
  hidden: [256, 256]
algorithm:
  name: sac
  critic_width: 2
  target_tau: 0.01
optimizer:
  lr: 6e-4
  lr_end: 1e-5 # so that the last policy has settled
actors:
  total_envs: 32
  chunk: 32
  count: 8
replay:
  capacity: 1_000_000
  warmup: 10_000
  samples_per_insert: 192
  slack: 2048
  alpha: 0
learner:
  batch_size: 1024
  tf32: true
  publish_every: 256
eval:
  every_steps: 200_000
  episodes: 20
  envs: 20

# Behaviour cloning, which copies the logged decisions; give it dataset.path
run:
  updates: 10_000
model:
  hidden: [128, 128]
  widen: true
algorithm:
  name: bc
optimizer:
  lr: 1e-3
  lr_end: 1e-5
replay:
  alpha: 0
learner:
  batch_size: 256
  tf32: true
eval:
  episodes: 50
  envs: 50

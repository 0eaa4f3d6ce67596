# FlashSAC on a batch of environments that lives on a GPU; give it env.vector_factory, or it swings up tensor Pendulums
env:
  vector_factory: stampede.envs.batched.classic:Pendulum
run:
  steps: 8_000_000
model:
  hidden: [128]
  blocks: 2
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
optimizer:
  lr: 3e-4
  lr_end: 1.5e-4
  max_grad_norm: null
actors:
  envs: 1024
  chunk: 8
replay:
  capacity: 10_000_000
  warmup: 100_000
  samples_per_insert: 32 # a step of a whole batch can take as long as 25 updates
  alpha: 0
learner:
  batch_size: 2048
  bf16: true
  tf32: true
eval:
  every_steps: 2_000_000 # an evaluation takes the GPU from the learner
  episodes: 64
  envs: 64

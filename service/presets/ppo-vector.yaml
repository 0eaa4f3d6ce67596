# PPO on a batch of environments that lives on a GPU; give it env.vector_factory, or it balances tensor CartPoles
env:
  vector_factory: stampede.envs.batched.classic:CartPole
run:
  steps: 100_000_000
model:
  hidden: [64, 64]
  widen: true
  activation: elu
algorithm:
  name: ppo
  epochs: 5
  entropy: 0.005
  desired_kl: 0.01
  sequence: 24
optimizer:
  lr: 1e-3
  max_grad_norm: 1
actors:
  envs: 4096
  chunk: 24
learner:
  batch_size: 24_576
  tf32: true
eval:
  episodes: 64
  envs: 64

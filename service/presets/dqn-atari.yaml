# DQN on ALE/Pong-v5 from pixels; needs the atari extra and wants a GPU
env:
  id: ALE/Pong-v5
  frame_stack: 4
  clip_reward: true
  terminal_on_life_loss: true
run:
  steps: 10_000_000
model:
  hidden: [512]
algorithm:
  name: dqn
  n_step: 3
  normalize_observations: false
  normalize_rewards: false
  target_every: 250
  epsilon: {end: 0.01, steps: 400_000}
optimizer:
  lr: 2e-4
  lr_end: 5e-5
  eps: 2e-5
actors:
  total_envs: 224 # more would slow the start
  chunk: 32
  overlap: false
replay:
  capacity: 1_000_000
  warmup: 50_000
  samples_per_insert: 16
  slack: 16_384
  alpha: 0.2
learner:
  batch_size: 512
  bf16: true
  publish_every: 256
eval:
  every_steps: 500_000
  sample: true # the best action alone can wait for ever, or keep a rally going
  episodes: 10
  envs: 10

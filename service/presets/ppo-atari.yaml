# PPO on ALE/Pong-v5 from pixels; needs the atari extra and wants a GPU
env:
  id: ALE/Pong-v5
  frame_stack: 4
  clip_reward: true
  terminal_on_life_loss: true
run:
  steps: 10_000_000
model:
  image_encoder: impala
  impala_width: 1
  hidden: [256]
algorithm:
  name: ppo
  epochs: 4
  clip: 0.1
  entropy: 0.01
  max_lag: 1
  shared_torso: true
  normalize_observations: false
  normalize_rewards: false
optimizer:
  lr: 2.5e-4
  lr_end: 0
  eps: 1e-5
  max_grad_norm: 0.5
actors:
  total_envs: 56
  chunk: 64
  overlap: false
learner:
  batch_size: 256
  bf16: true
eval:
  every_steps: 250_000
  sample: true # the best action alone can wait for ever, or keep a rally going
  episodes: 10
  envs: 10

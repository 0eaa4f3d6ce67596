# PPO on ALE/Pong-v5 from pixels; needs the atari extra and wants a GPU
env:
  id: ALE/Pong-v5
  frame_stack: 4
  clip_reward: true
run:
  steps: 10_000_000
model:
  hidden: [512]
algorithm:
  name: ppo
  epochs: 4
  entropy: 0.01
  max_lag: 1
  shared_torso: true
  normalize_rewards: false
optimizer:
  lr: 5e-4
  lr_end: 0
  eps: 1e-5
  max_grad_norm: 0.5
actors:
  envs: 32
  chunk: 32
learner:
  batch_size: 512
  bf16: true
eval:
  episodes: 8
  envs: 8
  max_idle_steps: 1000 # the best action can keep a rally going for ever; lift it for games with rare rewards

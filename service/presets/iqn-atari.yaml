# IQN with an Impala ResNet and Munchausen targets on ALE/Breakout-v5; needs the atari extra and a GPU
env:
  id: ALE/Breakout-v5
  frame_stack: 4
  clip_reward: true
  terminal_on_life_loss: true
run:
  steps: 2_500_000
model:
  image_encoder: impala
  hidden: [1024]
algorithm:
  name: dqn
  gamma: 0.997
  n_step: 5
  quantiles: 8
  munchausen: 0.9
  normalize_observations: false
  normalize_rewards: false
  target_every: 100 # with n_step, how fast the value of doing nothing falls
  epsilon: {end: 0.01, steps: 300_000}
optimizer:
  lr: 2.5e-4
  lr_end: 5e-5
  eps: 2e-5
actors:
  count: 4 # each policy call takes the GPU from the learner, so they are few and wide
  total_envs: 128
  chunk: 16
  overlap: false
replay:
  capacity: 1_000_000
  warmup: 50_000
  samples_per_insert: 4
  slack: 4096
  alpha: 0.2
learner:
  batch_size: 256
  bf16: true
  publish_every: 32
eval:
  every_steps: 500_000
  sample: true # the best action alone can wait for ever, or keep a rally going
  episodes: 10
  envs: 10

# From this folder: stampede train maze.yaml
base: ppo-pendulum
env:
  id: maze:Maze-v0
run:
  steps: 300_000
model:
  distribution: beta
  hidden: [128]
  activation: relu
algorithm:
  epochs: 4
  shared_torso: true
optimizer:
  lr: 2e-3
actors:
  envs: 64
  chunk: 32
learner:
  batch_size: 256

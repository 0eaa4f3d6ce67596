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
  entropy: 0
  shared_torso: true
actors:
  envs: 64
  chunk: 32
learner:
  batch_size: 256

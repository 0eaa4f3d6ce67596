# From this folder, on a GPU: stampede train tensor_maze.yaml
base: ppo-vector
env:
  vector_factory: tensor_maze:Maze
run:
  steps: 20_000_000
model:
  distribution: beta
  hidden: [128]
algorithm:
  entropy: 0
  shared_torso: true

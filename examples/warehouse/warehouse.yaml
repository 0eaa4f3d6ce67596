# From this folder: stampede train warehouse.yaml
base: dqn-cartpole
env:
  factory: warehouse:Warehouse
  kwargs: {bins: 3, room: 6}
  wrappers:
    - gymnasium.wrappers:TimeLimit: {max_episode_steps: 100}
model:
  encoder: warehouse:LeftoverEncoder
run:
  steps: 60_000

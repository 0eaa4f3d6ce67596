# From this folder: stampede train inventory.yaml
base: dqn
env:
  factory: inventory:Inventory
run:
  steps: 60_000

# From this folder: stampede train dispatcher.yaml
base: ppo
env:
  factory: dispatcher:Dispatcher
constraints:
  litres: 16
run:
  steps: 200_000

# R2D2 on a cue-and-recall task; a start for tasks that need memory
env:
  factory: stampede.envs.recall:Recall
run:
  steps: 150_000
  target_return: 1
model:
  hidden: [64]
  memory: lstm
  memory_size: 64
algorithm:
  name: dqn
  n_step: 3
  target_every: 50
  rescale_values: true
  huber: null
  sequence: 12
  burn_in: 2
  epsilon: {kind: ladder, steps: 10_000, spread: 3}
optimizer:
  lr: 3e-3
actors:
  count: 1
  envs: 32
  chunk: 16
replay:
  capacity: 50_000
  warmup: 2000
  samples_per_insert: 2
  alpha: 0.9
  beta: 0.6
learner:
  batch_size: 64
  publish_every: 16
eval:
  every_seconds: 2
  episodes: 200
  envs: 100

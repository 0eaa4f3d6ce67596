# wandb sweep --project stampede examples/sweep.yaml
name: ppo-pendulum
method: bayes
metric:
  name: best_eval_return
  goal: maximize
parameters: # any of Stampede's settings
  optimizer.lr:
    distribution: log_uniform_values
    min: 0.0001
    max: 0.005
  algorithm.gamma:
    values: [0.9, 0.95, 0.99]
  algorithm.epochs:
    values: [4, 10]
  model.hidden:
    values: [[64, 64], [128, 128]]
command:
  - ${interpreter}
  - -m
  - stampede
  - train
  - ppo-pendulum
  - ${args_no_hyphens}

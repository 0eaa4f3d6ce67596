# From this folder, after `python make_logs.py`: stampede train logs.yaml
base: iql
dataset:
  path: logs.csv
  columns:
    episode: warehouse
    time: date
    observations: [stock, due_tomorrow, due_later, weekday]
    action: order
    reward: profit

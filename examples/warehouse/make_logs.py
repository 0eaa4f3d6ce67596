"""Writes logs.csv: what a careless buyer ordered each day, as a database would export it."""

import csv
import datetime
import sys

import numpy as np
from inventory import Inventory, rule

WEEKDAYS = ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"]


def write_logs(path, warehouses=200, seed=0):
    """The buyer keeps too little stock, and on three days in ten orders at random."""
    env, chance = Inventory(), np.random.default_rng(seed)
    with open(path, "w", newline="") as file:  # noqa: PTH123
        table = csv.writer(file)
        table.writerow(["warehouse", "date", "stock", "due_tomorrow", "due_later", "weekday", "order", "profit"])
        for warehouse in range(warehouses):
            observation, _ = env.reset(seed=int(chance.integers(2**31)))
            for day in range(env.days):
                action = chance.integers(9) if chance.random() < 0.3 else rule(observation, level=250)
                *pieces, weekday = observation.astype(int)
                observation, profit, *_ = env.step(action)
                date = datetime.date(2024, 1, 1) + datetime.timedelta(day)
                table.writerow([f"W{warehouse}", date, *pieces, WEEKDAYS[weekday], 50 * action, profit])


if __name__ == "__main__":
    write_logs("logs.csv", *map(int, sys.argv[1:]))

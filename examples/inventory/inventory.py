"""A shop in its own units: stock in pieces, prices in cents, and a profit of tens of thousands a day."""

import gymnasium as gym
import numpy as np

PRICE, COST, HOLDING, ORDER_FEE = 500, 300, 10, 3000  # cents
WEEK = np.array([80, 80, 100, 100, 140, 200, 0])  # mean demand


class Inventory(gym.Env):
    """Each day, order up to 400 pieces, which arrive in two days. Demand that the stock cannot meet is lost."""

    def __init__(self, continuous=False, days=100):
        self.continuous, self.days = continuous, days
        self.observation_space = gym.spaces.Box(0, np.inf, (4,))  # stock, due in one day, due in two, weekday
        self.action_space = gym.spaces.Box(0, 400, (1,)) if continuous else gym.spaces.Discrete(9)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day, self.stock, self.due = 0, 200, [0, 0]
        return self.observe(), {}

    def step(self, action):
        order = round(float(action[0])) if self.continuous else 50 * int(action)
        self.stock += self.due.pop(0)
        self.due.append(order)
        sold = min(self.stock, self.np_random.poisson(WEEK[self.day % 7] * self.np_random.uniform(0.7, 1.3)))
        self.stock, self.day = min(self.stock - sold, 2000), self.day + 1
        profit = PRICE * sold - COST * order - HOLDING * self.stock - ORDER_FEE * (order > 0)
        return self.observe(), float(profit), False, self.day == self.days, {}

    def observe(self):
        return np.array([self.stock, *self.due, self.day % 7], np.float32)


def rule(observation, level=550):
    """Orders up to `level`, in steps of 50 and at least 150 at a time."""
    steps = int(np.clip((level - observation[:3].sum()) // 50, 0, 8))
    return steps if steps >= 3 else 0


if __name__ == "__main__":
    env = Inventory()
    for level in range(300, 700, 50):
        total = 0.0
        for seed in range(200):
            observation, _ = env.reset(seed=seed)
            for _ in range(env.days):
                observation, profit, *_ = env.step(rule(observation, level))
                total += profit
        print(f"The rule with level {level} makes {total / 200:,.0f} an episode.")

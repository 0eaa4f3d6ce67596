"""A warehouse's stock in its own units: pieces, prices in cents, and a profit of tens of thousands a day."""

import gymnasium as gym
import numpy as np

PRICE, COST, HOLDING, ORDER_FEE = 500, 300, 10, 3000  # cents
WEEK = np.array([80, 80, 100, 100, 140, 200, 0])  # mean demand


class Inventory(gym.Env):
    """Each day, order up to 400 pieces, which arrive in two days. Demand that the stock cannot meet is lost."""

    def __init__(self, continuous=False, days=100, demand=1.0):
        self.continuous, self.days, self.demand = continuous, days, demand
        self.observation_space = gym.spaces.Box(0, np.inf, (4,))  # stock, due in one day, due in two, weekday
        self.action_space = gym.spaces.Box(0, 400, (1,)) if continuous else gym.spaces.Discrete(9)

    def set_demand(self, demand):
        """As a multiple of the usual demand."""
        self.demand = demand

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day, self.stock, self.due = 0, 200, [0, 0]
        self.asked = self.sold = self.orders = 0
        return self.observe(), {}

    def step(self, action):
        order = round(float(action[0])) if self.continuous else 50 * int(action)
        self.stock += self.due.pop(0)
        self.due.append(order)
        asked = self.np_random.poisson(self.demand * WEEK[self.day % 7] * self.np_random.uniform(0.7, 1.3))
        sold = min(self.stock, asked)
        self.stock, self.day = min(self.stock - sold, 2000), self.day + 1
        profit = PRICE * sold - COST * order - HOLDING * self.stock - ORDER_FEE * (order > 0)
        self.asked, self.sold, self.orders = self.asked + asked, self.sold + sold, self.orders + (order > 0)
        info = {"fill_rate": self.sold / max(1, self.asked), "orders": self.orders}
        return self.observe(), float(profit), False, self.day == self.days, info

    def observe(self):
        return np.array([self.stock, *self.due, self.day % 7], np.float32)


def rule(observation, level=550):
    """Orders up to `level`, in steps of 50 and at least 150 at a time."""
    steps = int(np.clip((level - observation[:3].sum()) // 50, 0, 8))
    return steps if steps >= 3 else 0


def mean_profit(policy, episodes=100, **settings):
    """Of a function from an observation to an action. Every policy meets the same demand."""
    env, total = Inventory(**settings), 0.0
    for seed in range(episodes):
        observation, _ = env.reset(seed=seed)
        for _ in range(env.days):
            observation, profit, *_ = env.step(policy(observation))
            total += profit
    return total / episodes

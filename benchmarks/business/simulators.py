"""Six simulators in raw business units, each with a rule whose constants are tuned for it.

The action is one amount. It is a Box if `continuous`, and otherwise one of nine even levels.
"""

import math

import gymnasium as gym
import numpy as np

from examples.warehouse import inventory

_LEVELS = 9


class Business(gym.Env):
    AMOUNTS: tuple[float, float]
    STEPS: int
    CONSTANTS: tuple[float, ...]  # of the rule

    def __init__(self, continuous=False):
        self.continuous, (low, high) = continuous, self.AMOUNTS
        self.action_space = gym.spaces.Box(low, high, (1,)) if continuous else gym.spaces.Discrete(_LEVELS)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, self.reset()[0].shape)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.begin()
        return np.float32(self.observe()), {}

    def step(self, action):
        low, high = self.AMOUNTS
        profit = self.earn(float(action[0]) if self.continuous else low + (high - low) * int(action) / (_LEVELS - 1))
        self.time += 1
        is_over = self.is_over()
        return np.float32(self.observe()), float(profit), is_over, self.time == self.STEPS and not is_over, {}

    def is_over(self):
        return False

    def action_of_rule(self, observation):
        low, high = self.AMOUNTS
        amount = min(max(self.rule(*observation.tolist(), *self.CONSTANTS), low), high)
        return np.float32([amount]) if self.continuous else round((amount - low) / (high - low) * (_LEVELS - 1))


class Inventory(inventory.Inventory):
    """The manual's warehouse. Its rule orders up to a level that follows the week."""

    CONSTANTS = (312, 0.46, 180)

    def action_of_rule(self, observation):
        base, weight, least = self.CONSTANTS
        coming = sum(inventory.WEEK[(int(observation[3]) + day) % 7] for day in range(4))
        order = min(base + weight * coming - observation[:3].sum(), 400)
        order *= order >= least
        return np.float32([order]) if self.continuous else round(order / 50)


class Seats(Business):
    """Prices a flight's 180 seats, in euros, on each of 60 days. Late customers pay more."""

    AMOUNTS, STEPS, CONSTANTS = (50, 450), 60, (1.15, 113, 0.87)

    def begin(self):
        self.seats, self.visitors = 180, self.np_random.uniform(8, 20)

    def observe(self):
        return self.seats, self.STEPS - self.time, self.visitors

    def earn(self, price):
        sold = min(self.seats, self.np_random.poisson(self.visitors * math.exp(-price / (80 + 2 * self.time))))
        self.seats -= sold
        return price * sold

    def is_over(self):
        return self.seats == 0 or self.time == self.STEPS

    def rule(self, seats, days, visitors, markup, scarcity, enough):
        shortage = max(0, math.log(0.37 * visitors * days / (enough * seats)))
        return markup * (200 - 2 * days) + scarcity * shortage


class Battery(Business):
    """Charges or discharges 4,000 kWh, at up to 1,000 kW, for each hour of a week. Prices are in euros a MWh."""

    AMOUNTS, STEPS, CONSTANTS = (-1000, 1000), 168, (48, 117, 0.0089, 26, -28)

    def begin(self):
        self.charge, self.surprise = 2000.0, 0.0

    def observe(self):
        return self.charge, 85 - 40 * math.cos(2 * math.pi * (self.time - 4) / 24) + self.surprise, self.time % 24

    def earn(self, power):
        power, price = min(max(power, -self.charge), 4000 - self.charge), self.observe()[1]
        self.charge += power
        self.surprise = 0.7 * self.surprise + self.np_random.normal(0, 12)
        return -price * power * (1.05 if power > 0 else 0.95) / 1000

    def rule(self, charge, price, hour, buy, sell, fullness, early, late):
        angle = 2 * math.pi * hour / 24
        price += fullness * (charge - 2000) - early * math.sin(angle) - late * math.cos(angle)
        return 1000 if price < buy else -1000 if price > sell else 0


class Advertising(Business):
    """Bids for impressions, in dollars a thousand, in each quarter of an hour, until the day's budget is spent."""

    AMOUNTS, STEPS, CONSTANTS = (0, 16), 96, (0.42, 0.48, 0.66)

    def begin(self):
        self.budget, self.worth = 30_000.0, 12.0

    def observe(self):
        return self.budget, self.STEPS - self.time, self.worth

    def earn(self, bid):
        offered = self.np_random.uniform(0.8, 1.2) * (150 - 80 * math.cos(2 * math.pi * self.time / 96))  # thousands
        won = min(offered * bid / (bid + 8), self.budget / max(bid, 1e-6))
        self.budget, earned = max(0.0, self.budget - won * bid), won * self.worth
        self.worth = 12 * (self.worth / 12) ** 0.6 * self.np_random.lognormal(0, 0.4)
        return earned

    def is_over(self):
        return self.budget < 1 or self.time == self.STEPS

    def rule(self, budget, slots, worth, shading, pacing, power):
        return 12 * shading * (worth / 12) ** power * (budget / slots / 312.5) ** pacing


class Servers(Business):
    """Rents up to 160 servers for the next ten minutes. A request earns a cent, and one that must wait costs."""

    AMOUNTS, STEPS, CONSTANTS = (0, 160), 144, (1, 0.77, 1.2, 0.18)

    def begin(self):
        self.servers, self.waiting, self.trend = 40.0, 0.0, 0.0
        self.requests = self.demand()

    def demand(self):
        return (400_000 - 220_000 * math.cos(2 * math.pi * self.time / 144)) * math.exp(self.trend)

    def observe(self):
        return self.requests, self.waiting, self.servers

    def earn(self, servers):
        self.trend = 0.85 * self.trend + self.np_random.normal(0, 0.08)
        self.requests, started, self.servers = self.demand(), max(0.0, servers - self.servers), servers
        served = min(self.requests + self.waiting, 5000 * servers)
        self.waiting = 0.5 * (self.requests + self.waiting - served)  # the others give up
        return 0.01 * served - 0.01 * self.waiting - 30 * servers - 10 * started

    def rule(self, requests, waiting, servers, margin, catching_up, spare, inertia):
        return inertia * servers + (1 - inertia) * ((margin * requests + catching_up * waiting) / 5000 + spare)


class Reservoir(Business):
    """Releases up to 8 million cubic metres through a dam's turbines in each week of two years. A full lake gives more
    power, and spills what it cannot hold.
    """

    AMOUNTS, STEPS, CONSTANTS = (0, 8e6), 104, (-0.43, 4.3, 0.35, 0.83, 1.1)

    def begin(self):
        self.water, self.price = 3e7, 60.0

    def observe(self):
        return self.water, self.price, self.time % 52

    def earn(self, release):
        release = min(release, self.water)
        earned = release * (1 + self.water / 6e7) * self.price / 5000
        inflow = 3e6 * (1 + 0.8 * math.sin(2 * math.pi * self.time / 52)) * self.np_random.lognormal(0, 0.3)
        self.water = min(6e7, self.water - release + inflow)
        self.price = 60 * (self.price / 60) ** 0.5 * self.np_random.lognormal(0, 0.25)
        return earned

    def rule(self, water, price, week, usual, fullness, dearness, spring, winter):
        angle = 2 * math.pi * week / 52
        season = spring * math.sin(angle) + winter * math.cos(angle)
        return 1e6 * (usual + fullness * (water / 1e7 - 4) + dearness * (price - 60) + season)


SIMULATORS = {kind.__name__.lower(): kind for kind in (Inventory, Seats, Battery, Advertising, Servers, Reservoir)}


def mean_profit(env, policy, episodes=100):
    """Of a function from an observation to an action. Every policy meets the same seeds."""
    total = 0.0
    for seed in range(episodes):
        observation, is_over = env.reset(seed=seed)[0], False
        while not is_over:
            observation, profit, *ends, _ = env.step(policy(observation))
            total, is_over = total + profit, any(ends)
    return total / episodes

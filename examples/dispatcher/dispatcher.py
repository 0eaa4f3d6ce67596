"""A courier's shift: choose a waiting job and a speed for it, and earn the most within a budget of fuel."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

SHIFT = 8.0  # hours
JOB = spaces.Dict(km=spaces.Box(2, 30, ()), pay=spaces.Box(5, 40, ()), hours_left=spaces.Box(0, 4, ()))


class Dispatcher(gym.Env):
    """A job pays only if it is done in time. Speed saves time, and costs fuel."""

    def __init__(self, most_jobs=20):
        self.most_jobs = most_jobs
        self.observation_space = spaces.Dict(jobs=spaces.Sequence(JOB), hours_left=spaces.Box(0, SHIFT, ()))
        self.action_space = spaces.Dict(job=spaces.Discrete(most_jobs), speed=spaces.Box(20, 90, ()))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.hours_left, self.jobs = SHIFT, []
        self.add_jobs(self.np_random.integers(1, self.most_jobs + 1))
        return self.observation(), {}

    def step(self, action):
        job, speed = self.jobs.pop(action["job"]), float(action["speed"])
        hours = job["km"] / speed + 0.1
        pay = job["pay"] if hours <= min(job["hours_left"], self.hours_left) else 0.0
        self.hours_left = max(0.0, self.hours_left - hours)
        self.jobs = [each | {"hours_left": each["hours_left"] - hours} for each in self.jobs]
        self.jobs = [each for each in self.jobs if each["hours_left"] > 0]
        self.add_jobs(max(1, self.np_random.poisson(6 * hours)))
        litres = job["km"] * (0.03 + 0.1 * (speed / 90) ** 2)
        return self.observation(), pay, self.hours_left == 0, False, {"litres": litres}

    def add_jobs(self, count):
        for _ in range(min(count, self.most_jobs - len(self.jobs))):
            self.jobs.append({key: self.np_random.uniform(box.low, box.high) for key, box in JOB.items()})

    def observation(self):
        jobs = tuple({key: np.array(value, np.float32) for key, value in job.items()} for job in self.jobs)
        return {"jobs": jobs, "hours_left": np.array(self.hours_left, np.float32)}

"""Environments that take their time, or fail. Their processes import this module, so it imports no torch."""

import fcntl
import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np


class Stamped(gym.Env):
    """Shows its step, its last action and its process. Each episode draws the time of its steps from `ms`.

    A `fault` comes in the fourth step: of every episode, or of the one that first finds the file `once`.
    """

    STEP, ACTION, PID, TORCH = range(4)
    observation_space, action_space = gym.spaces.Box(0, np.inf, (4,)), gym.spaces.Discrete(3)

    def __init__(self, ms=(0,), length=20, fault=None, once=None):
        self.ms, self.length, self.fault, self.once, self.pay = ms, length, fault, once, 1

    def set_pay(self, pay):
        self.pay = pay

    def set_fault(self, fault):
        self.fault = fault

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.seconds = 0, self.np_random.choice(self.ms) / 1000
        return self.look(0), {}

    def look(self, action):
        return np.float32([self.steps, action, os.getpid(), "torch" in sys.modules])

    def step(self, action):
        time.sleep(self.seconds)
        self.steps += 1
        seen = self.fail() if self.fault and self.steps == 4 and self.is_armed() else self.look(action)
        return seen, self.pay, False, self.steps == self.length, {}

    def is_armed(self):
        try:
            return not self.once or not Path(self.once).unlink()
        except FileNotFoundError:
            return False

    def fail(self):
        match self.fault:
            case "exception":
                return 1 / 0
            case "crash":
                os._exit(1)
            case "hang":
                time.sleep(1000)
        return np.full(4, np.nan) if self.fault == "nan" else np.zeros(2)


class Launching(Stamped):
    """Starts a process of its own, as an external simulator does. That process holds a lock on a file in `folder`."""

    def __init__(self, folder, how, **kwargs):
        super().__init__(**kwargs)
        self.folder = folder
        with Path(folder, str(os.getpid())).open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if how == "fork":
                self.child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[100])
                self.child.start()
            else:
                self.child = subprocess.Popen(["sleep", "100"], stdin=lock, start_new_session=how == "session")

    def close(self):
        Path(self.folder, f"closed-{os.getpid()}").touch()
        self.child.kill()
        self.child.wait() if hasattr(self.child, "wait") else self.child.join()


class Computing(Stamped):
    """Waits for a process of its own, which keeps a CPU busy."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.child = subprocess.Popen(["sh", "-c", "while :; do :; done"])

    def close(self):
        self.child.kill()
        self.child.wait()


class Served(Stamped):
    """Fails in all that it does while the file `down` exists."""

    def __init__(self, down):
        super().__init__()
        self.down = Path(down)

    def look(self, action):
        if self.down.exists():
            raise ConnectionRefusedError("the licence server is down")
        return super().look(action)


class Patience(gym.Env):
    """The first action chooses between a quick episode and a slow one that pays more. If `lucky`, a coin chooses."""

    QUICK, SLOW = 1, 2
    observation_space, action_space = gym.spaces.Box(0, 3, (2,)), gym.spaces.Discrete(2)

    def __init__(self, lucky=False):
        self.lucky = lucky

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        if not self.steps:
            self.slow = bool(self.np_random.integers(2) if self.lucky else action)
        time.sleep(0.01 * self.slow)
        self.steps += 1
        pay = (self.SLOW if self.slow else self.QUICK) * (self.steps == 3)
        return np.float32([self.steps, self.slow]), pay, self.steps == 3, False, {}


class Coins(gym.Env):
    """Pays 0 or 1 at random, for 100 steps."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.zeros(1, np.float32), self.np_random.integers(2), False, self.steps == 100, {}

"""Decision logs, written without a server."""

import contextlib
import itertools
import json

import gymnasium as gym
import numpy as np

from stampede.datasets.decisions.files import LogFile, Row, frame_type
from stampede.envs.spec import MASK
from stampede.envs.steps.observed import blank, write_observation

_CLOCK = itertools.count()


class Offers(gym.Env):
    """Each step shows a customer, who gets one of three offers. The right one pays 1, and makes the next one richer.

    Generous customers pay 2 more whatever they get. That changes so quickly with their third number that no smooth
    fit learns it, and the rule `habit` makes the right offer only to them. So the right offer looks better than it is.
    """

    observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (4,)), gym.spaces.Discrete(3)

    def __init__(self, length=1):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left, self.customer = self.length, np.float32(self.np_random.normal(size=4))
        return self.customer, {}

    def step(self, action):
        right = action == offer(self.customer, "best")
        earned = right + 2 * is_generous(self.customer) + self.customer[1] / 2 + self.np_random.normal(0, 0.3)
        self.left, self.customer = self.left - 1, np.float32(self.np_random.normal([0, right, 0, 0]))
        return self.customer, float(earned), self.left == 0, False, {}


def offer(customer, rule):
    best = int(np.digitize(customer[0], [-0.4, 0.4]))
    return best if rule == "best" or (rule == "habit" and is_generous(customer)) else (best + 1) % 3


def is_generous(customer):
    return int(customer[2] * 1000) % 2


def frame(spec, observation, info=None):
    observed = blank(spec, 1)
    write_observation(spec, observed, 0, observation, info or {})
    return b"".join(observed[key].tobytes() for key in frame_type(spec).names)


def decision(episode, step, observed, action=0, probability=1.0, best=None):
    action, best = (json.dumps(np.asarray(each).tolist()) for each in (action, action if best is None else best))
    return Row("decision", next(_CLOCK), episode, 0, step, observed, action, best, float(np.log(probability)), "v1")


def reward(episode, step, amount, name=None):
    return Row("reward", next(_CLOCK), episode, 0, step, reward=float(amount), reward_id=name)


def end(episode, step, observed=None, terminated=False):
    return Row("end", next(_CLOCK), episode, 0, step, observed, terminated=bool(terminated))


def write_log(folder, spec, events):
    with contextlib.closing(LogFile(folder, spec)) as file:
        file.append(list(events))
    return folder


def played(env, spec, act, episodes, explore=0.0, seed=0):
    """The events of `act`, which takes an observation. With `explore`, the actions must be Discrete."""
    rng = np.random.default_rng(seed)
    for name in map(str, rng.integers(2**62, size=episodes)):
        observation, _ = env.reset(seed=int(name))
        for step in itertools.count():
            action, probability = (best := act(observation)), 1
            if explore:
                allowed = np.flatnonzero(observation[MASK]) if spec.masked else range(spec.actions.n)
                action = rng.choice(allowed) if rng.random() < explore else action
                probability = explore / len(allowed) + (1 - explore) * (action == best)
            yield decision(name, step, frame(spec, observation), action, probability, best)
            observation, earned, terminated, truncated, _ = env.step(action)
            yield reward(name, step, earned)
            if terminated or truncated:
                yield end(name, step + 1, frame(spec, observation), terminated)
                break

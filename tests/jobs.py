"""Tasks with a set of jobs, in each form that such a set can have."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

import stampede

ROW = spaces.Box(100, 200, (2,))  # a job's pay, and a number that means nothing


class Jobs(gym.Env):
    """Three steps, each of which pays 1 for choosing the job that pays most. An absent job cannot be chosen.

    With `wait`, that action is the right one if no job pays 150. With `mixed`, the speed must fit the chosen job.
    """

    def __init__(self, form="sequence", slots=6, most=None, flags="present", wait=None, mixed=False, masks=False):
        self.form, self.slots, self.most, self.flags, self.wait = form, slots, most or slots, flags, wait
        self.mixed, self.masks = mixed, masks or form == "masked"
        padded = spaces.Box(0, 200, (slots, 2))
        self.observation_space = {
            "sequence": spaces.Sequence(ROW),
            "stacked": spaces.Dict(jobs=spaces.Sequence(ROW, stack=True), clock=spaces.Box(0, 3, (1,))),
            "records": spaces.Dict(jobs=spaces.Sequence(spaces.Dict(pay=ROW, kind=spaces.Discrete(3, start=1)))),
            "padded": spaces.Dict({"jobs": padded, flags: spaces.MultiBinary(slots)}),
            "masked": padded,
        }[form]
        job = spaces.Discrete(slots + bool(wait), start=-(wait == "first"))
        self.action_space = spaces.Dict(job=job, speed=spaces.Box(0, 10, (1,))) if mixed else job

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.clock = 0
        return self.draw()

    def step(self, action):
        job, waiting = action["job"] if self.mixed else action, {"first": -1, "last": self.slots}.get(self.wait)
        assert 0 <= job < len(self.jobs) or job == waiting, (job, len(self.jobs))
        reward = float(job == (waiting if self.wait and self.jobs[:, 0].max() < 150 else self.jobs[:, 0].argmax()))
        reward -= abs(action["speed"][0] - (self.jobs[job, 1] - 100) / 4) / 10 if self.mixed else 0
        self.clock += 1
        observation, info = self.draw()
        return observation, reward, self.clock == 3, False, info

    def draw(self):
        count = self.np_random.integers(1, self.most + 1)
        self.jobs = self.np_random.uniform(100, 140, (count, 2)).astype(np.float32)
        self.jobs[self.np_random.integers(count), 0] += 60 * (not self.wait or self.np_random.random() < 0.5)
        present = np.int8(np.arange(self.slots) < count)
        mask = {"first": np.r_[1, present], "last": np.r_[present, 1], None: present}[self.wait]
        return self.shown(self.jobs), {"action_mask": mask} if self.masks else {}

    def shown(self, jobs):
        if self.form in ("padded", "masked"):
            padded, present = np.zeros((self.slots, 2), np.float32), np.int8(np.arange(self.slots) < len(jobs))
            padded[: len(jobs)] = jobs
            return padded if self.form == "masked" else {"jobs": padded, self.flags: present}
        if self.form == "records":
            return {"jobs": tuple({"pay": row, "kind": 1 + int(row[1]) % 3} for row in jobs)}
        return tuple(jobs) if self.form == "sequence" else {"jobs": jobs, "clock": np.float32([self.clock])}


def jobs_task(**kwargs):
    """The settings for `Jobs`. Its six values could be moves, so without a name or a mask `model.sets` must tell."""
    form, settings = kwargs.get("form", "sequence"), {"env__factory": "tests.jobs:Jobs", "env__kwargs": kwargs}
    if form == "masked" or kwargs.get("masks") or (kwargs.get("mixed") and form != "sequence"):
        return settings
    entry = {"rows": "observation" if form == "sequence" else "observation.jobs", "action": "action"}
    return settings | {"model__sets": [entry | ({"flags": "observation.present"} if form == "padded" else {})]}


class Listed(gym.Env):
    """Has the given spaces, and observes what `make` makes of a generator."""

    def __init__(self, observations, actions, make, mask=None):
        self.observation_space, self.action_space, self.make, self.mask = observations, actions, make, mask

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(None)[::4]

    def step(self, action):
        observation = self.make(self.np_random)
        return observation, 0.0, False, True, {"action_mask": self.mask(observation)} if self.mask else {}


class TensorJobs(stampede.TensorEnv):
    """The padded form on a device. Choosing an absent job costs 100."""

    def __init__(self, num_envs, device):
        super().__init__(num_envs, device, Jobs("padded").observation_space, spaces.Discrete(6))

    def initial(self):
        present = torch.rand(self.num_envs, 6, device=self.device) < 0.5
        present = present | ~present.any(1, keepdim=True)
        return {
            "jobs": 200 * torch.rand(self.num_envs, 6, 2, device=self.device) * present[..., None],
            "present": present,
        }

    def transition(self, state, action):
        pay, present = (each.gather(1, action[:, None])[:, 0] for each in (state["jobs"][..., 0], state["present"]))
        reward = torch.where(present, pay / state["jobs"][..., 0].amax(1), -100)
        return state, reward, torch.ones_like(present)

    def observation(self, state):
        return {"jobs": state["jobs"], "present": state["present"]}


def batch_of_jobs(num_envs, device):
    return gym.vector.SyncVectorEnv([lambda: Jobs("stacked")] * num_envs)


class Couriers:
    """A team of two, each with its own jobs."""

    possible_agents, metadata = ("a", "b"), {}

    def __init__(self):
        self.own = {agent: Jobs() for agent in self.possible_agents}

    def observation_space(self, agent):
        return self.own[agent].observation_space

    def action_space(self, agent):
        return self.own[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        seeds = {agent: None if seed is None else seed + place for place, agent in enumerate(self.agents)}
        return {agent: env.reset(seed=seeds[agent])[0] for agent, env in self.own.items()}, {}

    def step(self, actions):
        steps = {agent: env.step(actions[agent]) for agent, env in self.own.items()}
        self.agents = [agent for agent, step in steps.items() if not step[2]]
        return tuple({agent: step[place] for agent, step in steps.items()} for place in range(5))

    def close(self):
        pass

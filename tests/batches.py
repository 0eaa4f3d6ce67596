"""One task as each library would have it, so that every stored step has a known right value.

Environment i's episodes last 1 + i % 4 steps. Those of even environments terminate, and the others are cut. It
observes (i, episode, step, last action), and pays 1 + action.
"""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

import stampede

OBSERVATIONS = spaces.Box(-np.inf, np.inf, (4,))
BOX = spaces.Box(-1, 1, (1,))


class Counters:
    """Hands back the same tensors at every step, as simulators do."""

    def __init__(self, num_envs, device):
        self.num_envs, self.device = num_envs, device
        self.state = torch.zeros(num_envs, 4, device=device)
        self.state[:, 0] = torch.arange(num_envs)
        self.final, self.reward = self.state.clone(), torch.zeros(num_envs, device=device)

    def restart(self, which):
        self.state[which, 1] += 1
        self.state[which, 2:] = 0

    def advance(self, action):
        self.state[:, 2] += 1
        self.state[:, 3] = action.flatten()
        self.final.copy_(self.state)
        self.reward.copy_(1 + self.state[:, 3])
        over, even = self.state[:, 2] > self.state[:, 0] % 4, self.state[:, 0] % 2 == 0
        return over & even, over & ~even


class Single(gym.Env):
    observation_space, action_space = OBSERVATIONS, spaces.Discrete(2)

    def __init__(self, index):
        self.state = np.array([index, -1, 0, 0], np.float32)

    def reset(self, *, seed=None, options=None):
        self.state[1:] = self.state[1] + 1, 0, 0
        return self.state.copy(), {}

    def step(self, action):
        self.state[2:] = self.state[2] + 1, action
        over, even = self.state[2] > self.state[0] % 4, self.state[0] % 2 == 0
        info = {"steps": self.state[2], "name": "x"} | ({"log": {"success": 1.0}} if over else {})
        return self.state.copy(), 1 + action, over and even, over and not even, info


def numpy_vector(num_envs, device, mode="NextStep"):
    makers = [lambda index=index: Single(index) for index in range(num_envs)]
    return gym.vector.SyncVectorEnv(makers, autoreset_mode=mode)


class ArrayVector(gym.vector.VectorEnv):
    """In same-step mode, with arrays of torch or of JAX."""

    single_observation_space, single_action_space = OBSERVATIONS, spaces.Discrete(2)

    def __init__(self, num_envs, device, library="torch", mode="SameStep"):
        self.num_envs, self.library = num_envs, library
        self.counters = Counters(num_envs, device if library == "torch" else "cpu")
        self.metadata = {"autoreset_mode": AutoresetMode(mode)} if mode else {}

    def own(self, tensor):
        if self.library == "torch":
            return tensor
        import jax.numpy as jnp

        return jnp.array(tensor.numpy())

    def reset(self, *, seed=None, options=None):
        self.counters.state[:, 1:] = 0
        return self.own(self.counters.state), {}

    def step(self, action):
        assert isinstance(action, type(self.own(self.counters.reward)))
        counters = self.counters
        terminated, truncated = counters.advance(torch.from_dlpack(action).to(counters.device))
        counters.restart(terminated | truncated)
        info = {"final_obs": self.own(counters.final), "steps": self.own(counters.final[:, 2])}
        return *map(self.own, (counters.state, counters.reward, terminated, truncated)), info


def rsl_rl(num_envs, device, final_obs=True, clip=1, column=False):
    from rsl_rl.env import VecEnv
    from tensordict import TensorDict

    def groups(state):
        return TensorDict({"policy": state, "critic": 10 * state[:, 2:3]}, [num_envs])

    class Env(Counters, VecEnv):
        num_actions, clip_actions = 1, clip

        def get_observations(self):
            return groups(self.state)

        def step(self, actions):
            terminated, truncated = self.advance(actions)
            self.restart(terminated | truncated)
            extras = {"time_outs": truncated, "log": {"/height": self.state[:, 0], "Curriculum/level": 3}}
            extras |= {"final_obs": groups(self.final)} if final_obs else {}
            done = (terminated | truncated).long()
            return self.get_observations(), self.reward, done[:, None] if column else done, extras

    return Env(num_envs, device)


def torchrl(num_envs, device):
    from torchrl.envs import GymWrapper, SerialEnv, StepCounter, TransformedEnv

    makers = [lambda index=index: GymWrapper(Single(index), device=device) for index in range(num_envs)]
    return TransformedEnv(SerialEnv(num_envs, makers, device=device), StepCounter())


def torchrl_in_place(num_envs, device):
    """Its reset writes into the tensors that its step has returned."""
    from tensordict import TensorDict
    from torchrl.data import Categorical, Composite, Unbounded
    from torchrl.envs import EnvBase

    counters = Counters(num_envs, device)

    class Env(EnvBase):
        def __init__(self):
            super().__init__(device=device, batch_size=[num_envs])
            flag = Categorical(2, (num_envs, 1), dtype=torch.bool)
            self.observation_spec = Composite(observation=Unbounded((num_envs, 4)), shape=[num_envs])
            self.action_spec, self.reward_spec = Categorical(2, (num_envs,)), Unbounded((num_envs, 1))
            self.done_spec = Composite(done=flag, terminated=flag.clone(), truncated=flag.clone(), shape=[num_envs])

        def _set_seed(self, seed):
            pass

        def _reset(self, given):
            counters.restart(slice(None) if given is None else given["_reset"].flatten())
            return TensorDict({"observation": counters.state}, [num_envs])

        def _step(self, given):
            terminated, truncated = (flags[:, None] for flags in counters.advance(given["action"]))
            ends = {"terminated": terminated, "truncated": truncated, "done": terminated | truncated}
            return TensorDict({"observation": counters.state, "reward": counters.reward[:, None]} | ends, [num_envs])

    return Env()


def torchrl_without_finals(num_envs, device, seen):
    """With the transform that TorchRL gives to Isaac Lab, which blanks the observations of ended episodes."""
    import gymnasium.wrappers as wrappers
    from torchrl.envs import CatFrames, GymWrapper, SerialEnv, VecGymEnvTransform

    def single(index):
        space = spaces.Box(0, 255, (3, 8, 8), np.uint8)
        pictures = wrappers.TransformObservation(
            Single(index), lambda obs: np.full(space.shape, 1 + obs[2], "u1"), space
        )
        return GymWrapper(pictures if "pictures" in seen else Single(index), device=device)

    env = SerialEnv(num_envs, [lambda index=index: single(index) for index in range(num_envs)], device=device)
    env = env.append_transform(VecGymEnvTransform())
    stacks = CatFrames(2, -3 if "pictures" in seen else -1, ["observation"])
    return env.append_transform(stacks) if "stacked" in seen else env


def darkening(num_envs, device):
    """Its pictures are truly black from the second step on."""
    space = spaces.Box(0, 255, (3, 2, 2), np.uint8)

    def single(index):
        return gym.wrappers.TransformObservation(
            Single(index), lambda obs: np.full(space.shape, obs[2] < 2, "u1"), space
        )

    makers = [lambda index=index: single(index) for index in range(num_envs)]
    return gym.vector.SyncVectorEnv(makers, autoreset_mode="SameStep")


class Tensors(stampede.TensorEnv):
    def __init__(self, num_envs, device, box=False):
        super().__init__(num_envs, device, OBSERVATIONS, BOX if box else spaces.Discrete(2))
        self.index = torch.arange(num_envs, device=device).float()
        self.pay = 1.0

    def set_pay(self, pay):
        self.pay = pay

    def initial(self):
        return {"step": torch.zeros_like(self.index), "action": torch.zeros_like(self.index)}

    def transition(self, state, action):
        state = {"step": state["step"] + 1, "action": action.flatten().float()}
        return state, self.pay + state["action"], state["step"] > self.index % 4

    def observation(self, state):
        return torch.stack([self.index, 0 * self.index, state["step"], state["action"]], 1)

    def info(self, state):
        return {"steps": state["step"]}


class Faulty(Tensors):
    def __init__(self, num_envs, device, fault):
        super().__init__(num_envs, device)
        self.fault = fault
        if fault == "rounded":
            self.single_observation_space = spaces.Box(0, 255, (4,), np.uint8)

    def initial(self):
        state = super().initial()
        return state | {"action": state["action"] + np.random.rand()} if self.fault == "numpy" else state

    def transition(self, state, action):
        state, reward, terminated = super().transition(state, action)
        match self.fault:
            case "nan":
                state["action"] = torch.where(state["step"] == 3, torch.nan, state["action"])
            case "type":
                state["action"] = action
            case "reward":
                reward = reward[:, None]
            case "four":
                return state, reward, terminated, terminated
            case "bare":
                state = state["step"]
        return state, reward, terminated


class Doors(stampede.TensorEnv):
    """One of three doors pays, and the episode begins by showing which. The door after it is locked."""

    def __init__(self, num_envs, device):
        observations = spaces.Dict(cue=spaces.Discrete(4), critic=spaces.Box(0, 2, ()))
        super().__init__(num_envs, device, observations, spaces.Discrete(3), max_episode_steps=2)

    def initial(self):
        door = torch.randint(3, (self.num_envs,), device=self.device)
        return {"door": door, "cue": door}

    def transition(self, state, action):
        reward = (action == state["door"]).float() - 100 * (action == (state["door"] + 1) % 3)
        return state | {"cue": torch.full_like(state["cue"], 3)}, reward, torch.zeros_like(reward, dtype=torch.bool)

    def observation(self, state):
        return {"cue": state["cue"], "critic": state["door"].float()}

    def info(self, state):
        return {"action_mask": torch.arange(3, device=self.device) != (state["door"][:, None] + 1) % 3}

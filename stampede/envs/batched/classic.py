"""Gymnasium's CartPole-v1 and Pendulum-v1 as tensor operations, for `env.vector_factory`."""

import math

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from stampede.envs.batched.tensor_env import TensorEnv
from stampede.tensors import Tensors


class CartPole(TensorEnv):
    """Barto, Sutton and Anderson 1983."""

    gravity, total_mass, pole_mass, half_length, force, seconds = 9.8, 1.1, 0.1, 0.5, 10.0, 0.02
    farthest, steepest = 2.4, math.radians(12)

    def __init__(self, num_envs: int, device: str) -> None:
        high = np.array([2 * self.farthest, np.inf, 2 * self.steepest, np.inf], np.float32)
        super().__init__(num_envs, device, spaces.Box(-high, high), spaces.Discrete(2), max_episode_steps=500)

    def initial(self) -> Tensors:
        return {"motion": torch.empty(self.num_envs, 4, device=self.device).uniform_(-0.05, 0.05)}

    def transition(self, state: Tensors, action: Tensor) -> tuple[Tensors, Tensor, Tensor]:
        _, speed, angle, spin = state["motion"].unbind(-1)
        sin, cos, pole = angle.sin(), angle.cos(), self.pole_mass / self.total_mass
        push = (2 * action - 1) * self.force / self.total_mass + pole * self.half_length * spin.square() * sin
        turn = (self.gravity * sin - cos * push) / (self.half_length * (4 / 3 - pole * cos.square()))
        change = torch.stack([speed, push - pole * self.half_length * turn * cos, spin, turn], -1)
        motion = state["motion"] + self.seconds * change
        fallen = (motion[:, 0].abs() > self.farthest) | (motion[:, 2].abs() > self.steepest)
        return {"motion": motion}, torch.ones_like(speed), fallen

    def observation(self, state: Tensors) -> Tensor:
        return state["motion"]


class Pendulum(TensorEnv):
    """A rod of one metre and one kilogram, to be swung up and held."""

    gravity, seconds, fastest, strongest = 10.0, 0.05, 8.0, 2.0

    def __init__(self, num_envs: int, device: str) -> None:
        high = np.array([1, 1, self.fastest], np.float32)
        torque = spaces.Box(-self.strongest, self.strongest, (1,))
        super().__init__(num_envs, device, spaces.Box(-high, high), torque, max_episode_steps=200)

    def initial(self) -> Tensors:
        angle, spin = torch.empty(2, self.num_envs, device=self.device).uniform_(-1, 1)
        return {"angle": math.pi * angle, "spin": spin}

    def transition(self, state: Tensors, action: Tensor) -> tuple[Tensors, Tensor, Tensor]:
        angle, spin, torque = state["angle"], state["spin"], action[:, 0].clamp(-self.strongest, self.strongest)
        from_upright = (angle + math.pi) % (2 * math.pi) - math.pi
        cost = from_upright.square() + 0.1 * spin.square() + 0.001 * torque.square()
        spin = (spin + (1.5 * self.gravity * angle.sin() + 3 * torque) * self.seconds).clamp(
            -self.fastest, self.fastest
        )
        return {"angle": angle + spin * self.seconds, "spin": spin}, -cost, torch.zeros_like(cost, dtype=torch.bool)

    def observation(self, state: Tensors) -> Tensor:
        return torch.stack([state["angle"].cos(), state["angle"].sin(), state["spin"]], -1)

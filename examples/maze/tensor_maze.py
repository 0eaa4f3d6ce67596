"""The maze of maze.py as tensor operations, so that thousands of flights stay on the GPU."""

import gymnasium as gym
import numpy as np
import torch

import stampede

REACH = 2  # voxels seen in each direction


class Maze(stampede.TensorEnv):
    """A state holds only each wall's hole, and `solid` works out the voxels from that."""

    def __init__(self, num_envs, device, walls=3, side=5, hole=2, spacing=3):
        observations = gym.spaces.Dict(
            voxels=gym.spaces.Box(0, 1, (2 * REACH + 1,) * 3, np.uint8), offset=gym.spaces.Box(0, 1, (3,))
        )
        super().__init__(num_envs, device, observations, gym.spaces.Box(-1, 1, (3,)), max_episode_steps=40)
        self.walls, self.side, self.hole, self.spacing = walls, side, hole, spacing
        self.length = (walls + 1) * spacing
        steps = torch.arange(-REACH, REACH + 1, device=device)
        self.around, self.axes = torch.cartesian_prod(steps, steps, steps), torch.eye(3, device=device)

    def initial(self):
        holes = torch.randint(self.side - self.hole + 1, (self.num_envs, self.walls, 2), device=self.device)
        across = self.side * torch.rand(self.num_envs, 3, device=self.device) * (1 - self.axes[0])
        return {"holes": holes, "position": across}

    def transition(self, state, action):
        position = state["position"]
        for axis in self.axes:
            moved = position + 0.9 * action * axis
            position = torch.where(self.solid(state["holes"], moved.floor().long()[:, None]), position, moved)
        reward = (position[:, 0].clamp(max=self.length) - state["position"][:, 0]) / self.length
        return state | {"position": position}, reward, position[:, 0] >= self.length

    def observation(self, state):
        voxels = self.solid(state["holes"], state["position"].floor().long()[:, None] + self.around)
        return {"voxels": voxels.unflatten(1, (2 * REACH + 1,) * 3), "offset": state["position"] % 1}

    def info(self, state):
        return {"arrived": state["position"][:, 0] >= self.length}

    def solid(self, holes, cells):
        """holes [N, walls, 2], cells [N, K, 3] -> [N, K]."""
        along, across = cells[..., 0], cells[..., 1:]
        outside = (along < 0) | (along > self.length) | ((across < 0) | (across >= self.side)).any(-1)
        in_wall = (along % self.spacing == 0) & (along > 0) & (along < self.length)
        wall = (along // self.spacing - 1).clamp(0, self.walls - 1)
        from_corner = across - holes.gather(1, wall[..., None].expand(-1, -1, 2))
        return outside | (in_wall & ((from_corner < 0) | (from_corner >= self.hole)).any(-1))

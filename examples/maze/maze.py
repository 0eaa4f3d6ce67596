"""A flight through a 3-D maze, seen only as the voxels around the flyer."""

import gymnasium as gym
import numpy as np

REACH = 2  # voxels seen in each direction


class Maze(gym.Env):
    """Walls stand across the way to the far side. Each has one square hole, somewhere new in every episode.

    The action is a velocity. Flying into a wall stops that part of the move. The reward is the share of the
    way gained, so a flight to the far side scores 1.
    """

    def __init__(self, walls=3, side=5, hole=2, spacing=3):
        self.walls, self.side, self.hole, self.spacing = walls, side, hole, spacing
        self.length = (walls + 1) * spacing
        self.observation_space = gym.spaces.Dict(
            voxels=gym.spaces.Box(0, 1, (2 * REACH + 1,) * 3, np.uint8),
            offset=gym.spaces.Box(0, 1, (3,)),  # where the flyer is within its voxel
        )
        self.action_space = gym.spaces.Box(-1, 1, (3,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        solid = np.zeros((self.length + 1, self.side, self.side), np.uint8)
        for x in range(self.spacing, self.length, self.spacing):
            y, z = self.np_random.integers(self.side - self.hole + 1, size=2)
            solid[x] = 1
            solid[x, y : y + self.hole, z : z + self.hole] = 0
        self.solid = np.pad(solid, REACH, constant_values=1)
        self.position = np.array([0, *self.np_random.uniform(0, self.side, 2)]) + REACH
        return self.observe(), {}

    def step(self, action):
        before = self.position[0]
        for axis in range(3):
            moved = self.position.copy()
            moved[axis] += 0.9 * action[axis]
            if not self.solid[tuple(moved.astype(int))]:
                self.position = moved
        goal = REACH + self.length
        reward = (min(self.position[0], goal) - before) / self.length
        return self.observe(), reward, bool(self.position[0] >= goal), False, {}

    def observe(self):
        around = tuple(slice(cell - REACH, cell + REACH + 1) for cell in self.position.astype(int))
        return {"voxels": self.solid[around].copy(), "offset": (self.position % 1).astype(np.float32)}


gym.register("Maze-v0", Maze, max_episode_steps=40)

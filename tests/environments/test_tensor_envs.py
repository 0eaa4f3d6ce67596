"""The shipped tensor environments against the originals, step by step."""

import gymnasium as gym
import numpy as np
import pytest
import torch

from examples.maze import maze, tensor_maze
from stampede.envs.batched.classic import CartPole, Pendulum


@pytest.mark.parametrize(("kind", "name"), [(CartPole, "CartPole-v1"), (Pendulum, "Pendulum-v1")])
def test_each_step_is_gymnasiums(kind, name):
    ours, theirs = kind(3, "cpu"), [gym.make(name) for _ in range(3)]
    assert (ours.single_observation_space, ours.single_action_space) == (
        theirs[0].observation_space,
        theirs[0].action_space,
    )
    observation, ends = ours.reset(seed=0)[0], set()
    for env in theirs:
        env.reset(seed=0)
    for _ in range(520):
        before, resetting = [value.clone() for value in ours.state.read().values()], ours.ended.tolist()
        actions = 6 * torch.rand(3, 1) - 3 if kind is Pendulum else torch.randint(2, (3,))
        if kind is CartPole:  # one is kept up until its time limit
            actions[0] = observation[0] @ torch.tensor([0.1, 0.5, 10, 2]) > 0
        observation, reward, terminated, truncated, _ = ours.step(actions)
        for index, env in enumerate(theirs):
            if resetting[index]:
                env.reset()
                assert (reward[index], terminated[index], truncated[index]) == (0, False, False)
                continue
            env.unwrapped.state = np.hstack([value[index].double() for value in before])
            expected = env.step(actions[index].numpy())
            np.testing.assert_allclose(observation[index], expected[0], atol=2e-5)
            assert reward[index] == pytest.approx(expected[1], abs=1e-4)
            assert (terminated[index], truncated[index]) == expected[2:4]
            ends.add(expected[2:4])
    assert (False, True) in ends and ((True, False) in ends) == (kind is CartPole)


@pytest.mark.parametrize(("kind", "name"), [(CartPole, "CartPole-v1"), (Pendulum, "Pendulum-v1")])
def test_episodes_begin_as_gymnasiums(kind, name):
    env = gym.make(name)
    theirs = np.stack([env.reset(seed=seed)[0] for seed in range(2000)])
    ours = kind(2000, "cpu").reset(seed=0)[0].numpy()
    shares = [0, 0.25, 0.5, 0.75, 1]
    np.testing.assert_allclose(np.quantile(ours, shares, 0), np.quantile(theirs, shares, 0), atol=theirs.max() / 8)


def test_the_tensor_maze_is_the_same_maze():
    ours, theirs, arrivals = tensor_maze.Maze(1, "cpu"), maze.Maze(), 0
    for seed in range(5):
        theirs.reset(seed=seed)
        ours.reset()
        inside = theirs.solid[maze.REACH : -maze.REACH, maze.REACH : -maze.REACH, maze.REACH : -maze.REACH]
        holes = np.stack([np.argwhere(inside[x] == 0)[0] for x in (3, 6, 9)])
        ours.state.write({"holes": torch.tensor(holes), "position": torch.tensor(theirs.position - maze.REACH)})
        for _ in range(40):
            position = theirs.position - maze.REACH
            aim = holes[min(2, int(position[0] - 1) // 3 * (position[0] > 1))] + 1 - position[1:]
            action = np.float32([0.93, *(aim + theirs.np_random.normal(0, 0.5, 2)).clip(-1, 1)])
            expected, (observation, reward, terminated, *_) = theirs.step(action), ours.step(torch.tensor(action)[None])
            np.testing.assert_array_equal(observation["voxels"][0], expected[0]["voxels"])
            np.testing.assert_allclose(observation["offset"][0], expected[0]["offset"], atol=1e-4)
            assert (reward.item(), terminated.item()) == (pytest.approx(expected[1], abs=1e-5), expected[2])
            if terminated:
                arrivals += 1
                break
    assert arrivals >= 3

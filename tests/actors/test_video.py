import gymnasium as gym
import imageio_ffmpeg
import numpy as np
import pytest

from stampede.actors.video import Camera
from stampede.envs.config import EnvConfig
from stampede.envs.single.processes import ProcessSettings
from stampede.envs.source import EnvSource


class Twice(gym.Wrapper):
    def step(self, action):
        self.env.step(action)
        return self.env.step(action)


class Slowed(Twice):
    def __init__(self, env):
        super().__init__(env)
        self.metadata = env.metadata | {"render_fps": 5}


class Pictured(gym.Env):
    """Cannot render, so its observation is filmed."""

    metadata = {"render_fps": 4}  # noqa: RUF012
    observation_space, action_space = gym.spaces.Box(0, 255, (16, 16, 3), np.uint8), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0, False, False, {}


@pytest.mark.parametrize(
    ("env", "rate"),
    [
        ({"factory": f"{__name__}:Pictured"}, 4),
        ({"id": "CartPole-v1"}, 50),
        ({"id": "CartPole-v1", "wrappers": [f"{__name__}:Twice"]}, 25),
        ({"id": "CartPole-v1", "wrappers": [f"{__name__}:Slowed"]}, 5),
        ({"factory": "mpe2.simple_spread_v4:parallel_env"}, 10),
        ({"id": "ALE/Pong-v5"}, 15),
        pytest.param({"id": "ALE/Pong-v5", "kwargs": {"frameskip": 2}}, 30, marks=pytest.mark.thorough),
        pytest.param({"id": "ALE/Pong-v5", "wrappers": [f"{__name__}:Twice"]}, 7.5, marks=pytest.mark.thorough),
    ],
)
def test_a_video_plays_in_the_environment_s_own_time(env, rate, tmp_path):
    source, file = EnvSource(EnvConfig(**env)), tmp_path / "film.mp4"
    spec = source.probe()
    camera = Camera(source.one_by_one(ProcessSettings()) if source.name.endswith("Pictured") else source, spec)
    with camera.recording(file.write_bytes) as shoot:
        camera.envs.reset(0)
        shoot()
        for _ in range(2):
            camera.envs.step(np.zeros(camera.envs.lanes))
            shoot()
    camera.envs.close()
    about, *frames = imageio_ffmpeg.read_frames(file)
    assert (about["fps"], len(frames)) == (rate, 3)

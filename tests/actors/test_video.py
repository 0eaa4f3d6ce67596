import gymnasium as gym
import imageio_ffmpeg
import numpy as np
import pytest

from stampede.actors.video import Camera
from stampede.envs.config import EnvConfig
from stampede.envs.source import EnvSource


class Twice(gym.Wrapper):
    def step(self, action):
        self.env.step(action)
        return self.env.step(action)


class Slowed(Twice):
    def __init__(self, env):
        super().__init__(env)
        self.metadata = env.metadata | {"render_fps": 5}


@pytest.mark.parametrize(
    ("env", "rate"),
    [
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
    camera = Camera(source, source.probe())
    with camera.recording(file.write_bytes) as shoot:
        camera.envs.reset(0)
        shoot()
        for _ in range(2):
            camera.envs.step(np.zeros(camera.envs.lanes))
            shoot()
    camera.envs.close()
    about, *frames = imageio_ffmpeg.read_frames(file)
    assert (about["fps"], len(frames)) == (rate, 3)

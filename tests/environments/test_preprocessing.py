"""What is done to an environment before a policy sees it: chosen keys, wrappers, and Atari's frames and lives."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import stampede
from stampede.envs.config import EnvConfig
from stampede.envs.source import EnvSource
from stampede.envs.vector import Envs
from stampede.errors import BadInput
from tests.envs import Masked
from tests.harness import ended_episodes, saved_run


class Mission(Masked):
    def __init__(self):
        super().__init__()
        self.observation_space = spaces.Dict(**self.observation_space, mission=spaces.Text(9), extra=spaces.Discrete(2))

    def observe(self):
        return super().observe()[0] | {"mission": "go", "extra": 1}, {}


def test_a_key_that_is_left_out_is_never_read_and_the_mask_stays(tmp_path):
    task = {"env__factory": f"{__name__}:Mission"}
    with pytest.raises(BadInput, match=r"mission is a Text space.*env\.observation_keys"):
        saved_run(tmp_path, **task)
    with pytest.raises(BadInput, match=r"no key extr among .* Did you mean extra"):
        saved_run(tmp_path, **task, env__observation_keys="extr")

    run, _ = saved_run(tmp_path, **task, env__observation_keys="x")
    assert ([part.key for part in run.plan.spec.parts], run.plan.spec.masked) == (["observation.x"], True)
    assert stampede.evaluate(tmp_path, 2).return_mean == 6
    assert stampede.load_policy(tmp_path).act(Mission().reset(seed=0)[0]) in range(2, 6)
    assert stampede.export(tmp_path, tmp_path / "policy.pt2").startswith("x float32[batch, 2], action_mask")


COUNTED = ["gymnasium.wrappers:RecordEpisodeStatistics"]
STACKED = {"gymnasium.wrappers:FrameStackObservation": {"stack_size": 2}}


def breakout():
    return gym.make("ale_py:ALE/Breakout-v5")


@pytest.mark.parametrize(
    ("config", "shape", "said"),
    [
        ({}, (84, 84), "84x84 grey frames, 4 emulator frames a step, sticky actions 0.25"),
        ({"wrappers": COUNTED}, (84, 84), "84x84 grey"),
        ({"kwargs": {"difficulty": 1, "img_width": 64, "grayscale": False}}, (84, 64, 3), "84x64 colour"),
        ({"kwargs": {"obs_type": "ram"}}, (128,), "adds no preprocessing"),
        ({"wrappers": ["gymnasium.wrappers:GrayscaleObservation"]}, (210, 160), "adds no preprocessing"),
        ({"wrappers": COUNTED, "atari_preprocessing": False}, (210, 160, 3), "adds no preprocessing"),
        ({"kwargs": {"stack_num": 4}, "frame_stack": 4}, (4, 84, 84), "stacks those again"),
        ({"wrappers": [STACKED], "frame_stack": 4}, (2, 84, 84), "stacks those again"),
        ({"id": None, "factory": f"{__name__}:breakout"}, (210, 160, 3), "no preprocessing to an env.factory"),
    ],
)
def test_atari_keeps_its_preprocessing_and_says_what_the_policy_sees(config, shape, said):
    source = EnvSource(EnvConfig(**{"id": "ALE/Breakout-v5"} | config))
    assert (source.probe().parts[0].shape, said in source.notices[-1]) == (shape, True)


@pytest.mark.parametrize(
    ("keyword", "setting"), [("episodic_life", "terminal_on_life_loss"), ("reward_clipping", "clip_reward")]
)
@pytest.mark.parametrize("legacy", [False, True])
def test_ale_s_keywords_that_spoil_scores_become_settings_for_learning_alone(keyword, setting, legacy):
    config = EnvSource(EnvConfig(id="ALE/Breakout-v5", kwargs={keyword: True}, legacy=legacy)).config
    assert (keyword in config.kwargs, getattr(config, setting)) == (legacy, not legacy)


def test_a_time_limit_on_atari_counts_steps_and_not_frames():
    env = EnvSource(EnvConfig(id="ALE/Breakout-v5", kwargs={"max_episode_steps": 10})).make()
    env.reset(seed=0)
    assert [env.step(0)[3] for _ in range(10)] == [False] * 9 + [True]


@pytest.mark.parametrize("wrappers", [[], COUNTED])
def test_a_lost_life_is_terminal_for_learning_while_the_game_and_its_score_go_on(wrappers):
    source = EnvSource(EnvConfig(id="ALE/Breakout-v5", wrappers=wrappers, terminal_on_life_loss=True))
    envs, outcomes = Envs(source, source.probe(), 1, 0, "a test"), []
    while not envs.ended[0]:
        outcomes.append(envs.step(np.ones(1, int)))  # fires, and never moves
    assert sum(outcome["terminated"][0] for outcome in outcomes) == 5
    assert not any(outcome["final"][0] for outcome in outcomes)
    (episode,) = ended_episodes(envs)
    assert 100 < episode.length == len(outcomes) == envs.obs["step"][0] < 200  # four frames a step
    assert not envs.step(np.ones(1, int))["terminated"][0]

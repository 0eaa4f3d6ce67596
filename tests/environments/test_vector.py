import functools
import pickle
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from stampede.envs.config import EnvConfig
from stampede.envs.source import EnvSource
from stampede.envs.spaces.spec_json import spec_from_json, spec_to_json
from stampede.envs.spec import Spec
from stampede.envs.vector import Envs
from stampede.errors import BadInput, RunFailure
from tests.envs import SPACES, Echo, Masked, Sampled


def envs_of(count=2, **config):
    source = EnvSource(EnvConfig(**config))
    return Envs(source, source.probe(), count, seed=0, owner="actor 5")


def play(envs, steps, action=0):
    return [(envs.obs, envs.step(np.full(envs.count, action))) for _ in range(steps)]


def test_a_reused_observation_array_is_copied():
    played = play(envs_of(factory="tests.envs:Echo"), 4)
    assert [obs["observation"][0, 2] for obs, _ in played] == [0, 1, 2, 3]
    assert played[0][0]["observation"].dtype == np.float64


def test_frames_stack_oldest_first_and_never_across_episodes():
    played = play(envs_of(factory="tests.envs:Echo", kwargs={"length": 3}, frame_stack=3), 6)
    stacks = [obs["observation"][0, :, 2].tolist() for obs, _ in played]
    assert stacks == [[0, 0, 0], [0, 0, 1], [0, 1, 2], [1, 2, 3], [0, 0, 0], [0, 0, 1]]


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        ("nan", "observation is NaN or infinite"),
        ("overflow", "observation is NaN or infinite"),
        ("reward", "reward is NaN or infinite"),
        ("shape", r"observation has shape \(1,\) instead of \(4,\)"),
    ],
)
def test_a_bad_step_is_reported_with_its_environment_and_step(fault, problem):
    Echo.made = 0  # the probe is number 0
    envs = envs_of(3, factory="tests.envs:Faulty", kwargs={"fault": fault, "only": 2})
    with pytest.raises(RunFailure, match=f"Environment 1 of tests.envs:Faulty in actor 5, at step 3 .*: {problem}"):
        play(envs, 3)


def test_a_category_outside_its_space_is_reported():
    def shifted(env):
        return gym.wrappers.TransformObservation(env, lambda observation: observation + 99, env.observation_space)

    source = EnvSource(EnvConfig(id="FrozenLake-v1"))
    source._wrappers = [functools.partial(shifted)]
    with pytest.raises(RunFailure, match=r"at reset: observation is outside Discrete\(16\)"):
        Envs(source, source.probe(), 1, 0, "a test")


def rescaled_behind_the_spaces_back():
    env = Sampled("gray")
    return gym.wrappers.TransformObservation(env, lambda observation: observation / 255, env.observation_space)


def test_values_that_the_spaces_type_cannot_hold_are_reported():
    with pytest.raises(RunFailure, match="values that its space's type, uint8, cannot hold"):
        envs_of(factory=f"{__name__}:rescaled_behind_the_spaces_back")


class NoMoveLeft(Masked):
    def observe(self):
        observation, _ = super().observe()
        return observation, {"action_mask": np.zeros(4)}


def test_a_mask_that_allows_nothing_in_mid_episode_is_reported():
    with pytest.raises(RunFailure, match="action_mask is missing or allows no action"):
        envs_of(factory=f"{__name__}:NoMoveLeft", kwargs={"where": "info"})


def test_the_native_vector_form_is_used_unless_there_are_wrappers():
    assert EnvSource(EnvConfig(id="CartPole-v1")).make_native(2) is not None
    wrappers = [{"gymnasium.wrappers:TimeLimit": {"max_episode_steps": 2}}, "gymnasium.wrappers:TimeAwareObservation"]
    played = play(envs_of(id="CartPole-v1", wrappers=wrappers), 3)
    assert [outcome["truncated"][0] for _, outcome in played] == [False, True, False]
    assert played[0][0]["observation"].shape == (2, 5)


def test_a_native_form_that_resets_in_the_same_step_is_passed_over(monkeypatch):
    def same_step(num_envs):
        return SyncVectorEnv([Echo] * num_envs, autoreset_mode=AutoresetMode.SAME_STEP)

    monkeypatch.setitem(
        gym.registry, "Same-v0", gym.envs.registration.EnvSpec("Same-v0", Echo, vector_entry_point=same_step)
    )
    played = play(envs_of(id="Same-v0", kwargs={}), 7)
    assert [obs["observation"][0, 2] for obs, _ in played] == [0, 1, 2, 3, 4, 5, 0]


def test_gymnasium_s_jax_vector_class_that_loses_steps_is_passed_over(monkeypatch):
    class FunctionalJaxVectorEnv(SyncVectorEnv):
        def __init__(self, num_envs):
            super().__init__([Echo] * num_envs)

    registered = gym.envs.registration.EnvSpec("Jax-v0", Echo, vector_entry_point=FunctionalJaxVectorEnv)
    monkeypatch.setitem(gym.registry, "Jax-v0", registered)
    assert EnvSource(EnvConfig(id="Jax-v0")).batched == (gym.__version__ != "1.4.0")


def test_an_id_registered_in_this_process_only_works_in_another(monkeypatch):
    monkeypatch.setitem(gym.registry, "Here-v0", gym.envs.registration.EnvSpec("Here-v0", "tests.envs:Constant"))
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer).make().action_space)"
    sent = pickle.dumps(EnvSource(EnvConfig(id="Here-v0")))
    assert subprocess.run([sys.executable, "-c", script], input=sent, capture_output=True).stdout == b"Discrete(2)\n"


def test_atari_has_sticky_actions_whole_scores_and_clipped_training_rewards():
    source = EnvSource(EnvConfig(id="ALE/SpaceInvaders-v5", frame_stack=4, clip_reward=True))
    assert source.make_native(1).unwrapped.spec.kwargs["repeat_action_probability"] == 0.25
    envs = Envs(source, source.probe(), 1, 0, "a test")
    played = play(envs, 200, action=1)
    rewards = [outcome["reward"][0] for _, outcome in played]
    assert played[0][0]["observation"].shape == (1, 4, 84, 84)
    assert max(rewards) == 1
    assert envs.episodes(np.ones(1, bool))[0].score >= 5 * sum(rewards)


def test_atari_plays_the_same_in_any_number_of_threads():
    source = EnvSource(EnvConfig(id="ALE/Pong-v5", kwargs={"max_num_frames_per_episode": 300}))
    alone, spread = (Envs(each, source.probe(), 3, 0, "a test") for each in (source, source.with_threads(3)))
    for actions in np.random.default_rng(0).integers(6, size=(100, 3)):
        np.testing.assert_equal((spread.step(actions), spread.obs), (alone.step(actions), alone.obs))
    assert spread.take_totals()["train/return"][1] == 3


def test_the_order_of_dict_keys_does_not_matter():
    entries = [("b", spaces.Discrete(2)), ("a", spaces.Discrete(3))]
    one, other = (Spec(spaces.Dict(order), spaces.Discrete(2)) for order in (entries, entries[::-1]))
    assert [part.key for part in one.parts] == [part.key for part in other.parts] == ["observation.a", "observation.b"]


@pytest.mark.parametrize("name", sorted(set(SPACES) - {"text"}))
def test_spaces_survive_json(name):
    spec = Spec(SPACES[name], SPACES["multi_discrete"], masked=True, frames=2)
    assert spec_from_json(spec_to_json(spec)) == spec


@pytest.mark.parametrize(
    ("observations", "actions", "message"),
    [
        (spaces.Dict(note=spaces.Text(5)), spaces.Discrete(2), "observation.note is a Text space"),
        (spaces.Sequence(spaces.Text(2)), spaces.Discrete(2), "A row of observation is a Text space"),
        (Masked().observation_space, SPACES["vector"], "action_mask needs an action with a discrete part"),
    ],
)
def test_other_spaces_are_refused_by_name(observations, actions, message):
    with pytest.raises(BadInput, match=message):
        Spec(observations, actions)

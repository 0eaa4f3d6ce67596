"""PPO goes the whole way with an action that nests choices and amounts. The other algorithms refuse one."""

import json

import gymnasium as gym
import minari
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

import stampede
from stampede.errors import BadInput
from tests.harness import plan_for, train_briefly
from tests.learner.test_spaces import train_and_evaluate

ACTIONS = spaces.Dict(
    gear=spaces.Discrete(3, start=-1),
    arm=spaces.Tuple([spaces.Box(10, 20, (1,)), spaces.MultiDiscrete([2, 2]), spaces.Box(0, 8, (1,), np.int32)]),
)
QUICK = {"optimizer__lr": 0.01, "algorithm__epochs": 2, "actors__envs": 32, "learner__batch_size": 128}


class Crane(gym.Env):
    """One step, which pays for each part of the action that fits the cue. The cue's best gear is forbidden."""

    observation_space, action_space = spaces.Discrete(2), ACTIONS

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        self.info = {"action_mask": {"gear": np.int8([1, 1, self.cue])}}
        return self.cue, self.info

    def step(self, action):
        assert ACTIONS.contains(action) and action["gear"] <= self.cue, action
        height, switches, turns = action["arm"]
        miss = abs(height[0] - (12 + 6 * self.cue)) / 5 + abs(turns[0] - 6) / 4 + (switches != [self.cue, 1]).sum()
        return self.cue, float(action["gear"] - self.cue - miss), True, False, self.info


class Cranes(stampede.TensorEnv):
    def __init__(self, num_envs, device):
        super().__init__(num_envs, device, spaces.Box(0, 1, (1,)), ACTIONS)

    def initial(self):
        return {"cue": torch.zeros(self.num_envs, 1, device=self.device)}

    def transition(self, state, action):
        assert (action["gear"].dtype, action["arm"][0].dtype) == (torch.int64, torch.float32)
        reward = action["gear"] - 1 - (action["arm"][0][:, 0] - 12).abs() / 5
        return state, reward, torch.ones_like(reward, dtype=torch.bool)

    def observation(self, state):
        return state["cue"]


def test_ppo_learns_every_part(device, speedups):
    plan = plan_for("ppo-cartpole", device=device, env__factory=f"{__name__}:Crane", algorithm__noise_steps=4, **QUICK)
    assert train_and_evaluate(plan, speedups, 25).return_mean > -0.2


def test_a_tensor_environment_gets_nested_tensors(device, tmp_path):
    task = {"env__vector_factory": f"{__name__}:Cranes", "learner__device": device.type, "run__steps": 8000}
    assert train_briefly(tmp_path, "ppo-cartpole", None, **task, **QUICK).eval_return > -0.2


def test_it_resumes_evaluates_plays_exports_and_records(tmp_path):
    run = train_briefly(
        tmp_path / "run", "ppo-cartpole", None, env__factory=f"{__name__}:Crane", run__steps=128
    ).run_dir
    assert stampede.resume(run, {"run.steps": 256}).env_steps >= 256
    player, env = stampede.load_policy(run), Crane()
    rewards = {cue: env.step(player.act(cue, info))[1] for cue, info in (env.reset(seed=seed) for seed in range(8))}
    assert sorted(set(stampede.evaluate(run, 20).returns)) == pytest.approx(sorted(rewards.values()))

    played = player.act([0, 1], {"action_mask": {"gear": np.eye(3)[[0, 2]]}})
    assert played["gear"].tolist() == [-1, 1]
    inputs = {"observation": np.array([0, 1]), "action_mask": np.int8([[1, 1, 1, 1, 1, 0, 0], [1, 1, 1, 1, 0, 0, 1]])}
    assert stampede.export(run, tmp_path / "p.onnx").endswith("action_arm_0, action_arm_1, action_arm_2, action_gear")
    session = onnxruntime.InferenceSession(tmp_path / "p.onnx")
    for exported, own in zip(session.run(None, inputs), [*played["arm"], played["gear"]], strict=True):
        np.testing.assert_allclose(exported, own, rtol=1e-5, strict=True)
    notes = json.loads(session.get_modelmeta().custom_metadata_map["stampede"])
    assert [output["path"] for output in notes["outputs"]] == [["arm", 0], ["arm", 1], ["arm", 2], ["gear"]]
    assert [(part["path"], part["flags"]) for part in notes["inputs"][1]["parts"]] == [(["arm", 1], 4), (["gear"], 3)]

    recorded = minari.MinariDataset(stampede.record(run, 40, tmp_path / "data-v0", [0.5], 0.1) / "data")
    assert recorded.action_space == ACTIONS
    assert {episode.actions["gear"][0] for episode in recorded} == {-1, 0, 1}


@pytest.mark.parametrize("preset", ["dqn", "sac", "cql-cartpole"])
def test_other_algorithms_name_the_space_that_they_cannot_take(preset):
    with pytest.raises(BadInput, match=r"needs .* actions, but the action space is Dict"):
        plan_for(preset, env__factory=f"{__name__}:Crane")

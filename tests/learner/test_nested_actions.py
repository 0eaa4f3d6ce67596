"""An action that nests choices and amounts goes the whole way, with each algorithm that takes it."""

import json

import gymnasium as gym
import minari
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

import stampede
from stampede.envs.spaces.actions import ActionTree
from stampede.errors import BadInput
from tests.harness import LocalRun, assert_captured_offline_updates_equal_eager_ones, plan_for, train_briefly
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


class Panel(gym.Env):
    """Two steps, and the second pays for each part of both actions that was right. Every part has a mask."""

    observation_space = spaces.Discrete(2)
    action_space = spaces.Dict(
        gear=spaces.Discrete(3, start=-1), pair=spaces.Tuple([spaces.MultiDiscrete([2, 4]), spaces.MultiBinary(2)])
    )

    def reset(self, *, seed=None, options=None):
        self.time = self.earned = 0
        self.mask = {"gear": np.int8([1, 1, 0]), "pair": ((np.int8([1, 1]), np.int8([0, 1, 1, 1])), np.int8([2, 0]))}
        return 0, {"action_mask": self.mask}

    def step(self, action):
        chosen = np.r_[action["gear"], *action["pair"]]
        assert self.action_space.contains(action) and chosen[0] < 1 and chosen[2] > 0 and chosen[4] == 0, action
        self.earned += (chosen[:4] == [[0, 1, 3, 0], [-1, 0, 2, 1]][self.time]).mean() / 2
        self.time += 1
        return 1, self.earned * (self.time == 2), self.time == 2, False, {"action_mask": self.mask}


@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm__n_step": 2, "algorithm__cut_traces": 1, "algorithm__epsilon__longest_repeat": 3},
        {"algorithm__quantiles": 4, "algorithm__munchausen": 0.5, "model__hidden": [16, 16]},
        pytest.param({"model__memory": "gru", "algorithm__sequence": 2}, marks=pytest.mark.thorough),
    ],
)
def test_dqn_learns_every_discrete_part_within_its_mask(settings, device, speedups):
    quick = {"optimizer__lr": 0.01, "learner__batch_size": 64, "replay__samples_per_insert": 12, "actors__envs": 8}
    plan = plan_for(device=device, env__factory=f"{__name__}:Panel", algorithm__target_every=10, **quick, **settings)
    assert train_and_evaluate(plan, speedups, 10).return_mean == 1


def test_ppo_keeps_to_the_mask_of_every_discrete_part(device, speedups):
    plan = plan_for("ppo-cartpole", device=device, env__factory=f"{__name__}:Panel", **QUICK)
    assert train_and_evaluate(plan, speedups, 8).return_mean == 1


def test_masks_are_read_as_gymnasium_reads_them():
    space = spaces.Tuple([spaces.MultiDiscrete([[2, 3], [2, 2]]), spaces.MultiBinary([2, 2]), spaces.Box(0, 1)])
    rows = (np.int8([0, 1]), np.int8([1, 0, 1])), (np.int8([1, 1]), np.int8([1, 0]))
    tree, mask = ActionTree(space), (rows, np.int8([[0, 1], [2, 2]]), None)
    space.seed(0)
    drawn = np.array(
        [np.r_[choices.ravel(), bits.ravel()] for choices, bits, _ in (space.sample(mask) for _ in range(50))]
    )
    seen = [value in drawn[:, choice] for choice, size in enumerate(tree.choices) for value in range(size)]
    assert tree.flat_mask(mask).tolist() == seen
    with pytest.raises(ValueError, match="would fix all its bits"):
        tree.flat_mask((None, np.int8([[1, 1], [0, 1]]), None))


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


class Arm(gym.Env):
    observation_space = spaces.Discrete(1)
    action_space = spaces.Dict(turn=spaces.Box(0, 360, ()), reach=spaces.Tuple([spaces.Box(-2, -1, (2,))]))

    def reset(self, seed=None, options=None):
        return 0, {}

    def step(self, action):
        assert action["reach"][0] in self.action_space["reach"][0]
        return 0, float(action["turn"] / 360 - action["reach"][0][1]), True, False, {}


def test_sac_learns_parts_that_are_all_boxes():
    plan = plan_for("sac", env__factory=f"{__name__}:Arm", optimizer__lr=0.01, replay__warmup=100)
    policy = LocalRun(plan).run(8).learner.policy
    action = policy.mode({"observation": torch.zeros(1, dtype=torch.int64), "step": torch.zeros(1)}, None)[0][0]
    assert action[1] < -0.3 and action[2] > 0.3


def named(task):
    return {"env__factory": f"{__name__}:{task}"}


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    """Random play of each task, within its masks."""
    folder = tmp_path_factory.mktemp("recordings")
    for task in ("Crane", "Panel"):
        train_briefly(folder / task, "ppo-cartpole", None, run__steps=64, **named(task))
        stampede.record(folder / task, 400, folder / f"{task}-v0", [1.0])
    return folder


def offline(recordings, task):
    return named(task) | {"dataset__path": recordings / f"{task}-v0", "run__updates": 200}


@pytest.mark.parametrize(("preset", "task", "least"), [("iql", "Crane", -0.7), ("cql-cartpole", "Panel", 0.8)])
def test_a_good_policy_is_learnt_from_random_play(preset, task, least, recordings, tmp_path):
    quick = {"optimizer__lr": 0.01, "learner__batch_size": 64, "algorithm__target_tau": 0.3, "run__steps": ...}
    quick |= {"algorithm__target_every": 1, "algorithm__penalty": 0.1} if task == "Panel" else {}
    assert train_briefly(tmp_path, preset, None, **offline(recordings, task), **quick).eval_return > least


def test_captured_updates_of_iql_equal_eager_ones(recordings, device, capturing):
    plan = plan_for("iql", device=device, **offline(recordings, "Crane"))
    assert_captured_offline_updates_equal_eager_ones(plan, capturing)


def test_ppo_starts_from_a_copy_of_discrete_parts(recordings, tmp_path):
    copy = train_briefly(tmp_path / "copy", "bc", None, **offline(recordings, "Panel") | {"run__updates": 2})
    settings = named("Panel") | {"run__init_from": copy.run_dir, "run__steps": 64}
    assert train_briefly(tmp_path / "on", "ppo", None, **settings).updates


@pytest.mark.parametrize("preset", ["dqn", "sac", "cql-cartpole"])
def test_other_algorithms_name_the_space_that_they_cannot_take(preset):
    with pytest.raises(BadInput, match=r"needs .* actions, but the action space is Dict"):
        plan_for(preset, env__factory=f"{__name__}:Crane")

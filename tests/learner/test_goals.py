"""Relabelling goals in hindsight. Drawn slices are played again by hand, under the goal that they show."""

import contextlib
import types

import gymnasium as gym
import numpy as np
import pytest
import torch

import stampede
from stampede.capture.graph import Speedups
from stampede.envs.steps.goals import END, HINDSIGHT, REWARDS, SIGN, Hindsight, blank_hindsight
from stampede.errors import RunFailure
from stampede.networks.config import ModelConfig
from stampede.networks.rewards import reward_scaler
from stampede.networks.rewards.saved import reward_statistics
from stampede.service.files.folder import RunFolder
from stampede.service.files.policy_file import PolicyFile
from stampede.service.trained.values import AsReturn
from stampede.tensors import to_host
from tests.harness import LocalRun, assert_same_state, collector_for, plan_for, state_of, train_briefly

HERE = "tests.learner.test_goals"
SIZES = {"actors__total_envs": None, "actors__total_chunk": None, "model__widen": False}
PATHS = []  # the places that each episode has been at
CLIFF = -3


class Walk(gym.Env):
    """A step goes left or right. Its reward has a part for the goal, one that needs the info, and one of its own."""

    place = gym.spaces.Box(-20, 20, (1,))
    observation_space = gym.spaces.Dict(
        observation=gym.spaces.Box(0, 1e6, (2,)), achieved_goal=place, desired_goal=place
    )
    action_space = gym.spaces.Discrete(2)
    stops = False

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.path, self.goal = len(PATHS), [0], self.np_random.choice([2, 15])
        PATHS.append(self.path)
        return self.observe(), {}

    def step(self, action):
        self.path.append(self.path[-1] + (1 if np.sum(action) > 0 else -1))
        observation, info = self.observe(), {"time": len(self.path) - 1}
        reward = (
            self.compute_reward(observation["achieved_goal"], observation["desired_goal"], info) + self.path[-1] / 8
        )
        ends = self.path[-1] == CLIFF or (self.stops and self.path[-1] == self.goal)
        return observation, float(reward), ends, info["time"] == 12, info

    def observe(self):
        parts = [self.episode, self.goal], self.path[-1:], [self.goal]
        return dict(zip(("observation", "achieved_goal", "desired_goal"), map(np.float32, parts), strict=True))

    def compute_reward(self, achieved_goal, desired_goal, info):
        """It takes no batch."""
        return float(abs(achieved_goal[0] - desired_goal[0]).item() == 0) - info["time"] / 64


class Stopping(Walk):
    stops = True

    def compute_reward(self, achieved_goal, desired_goal, info):
        times = info["time"] if isinstance(info, dict) else np.array([each["time"] for each in info])
        return (achieved_goal == desired_goal).all(-1) - times / 64


class SaysWhenItStops(Stopping):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool(np.linalg.norm(achieved_goal - desired_goal) == 0)  # one flag, even for a batch


class Steered(Stopping):
    action_space = gym.spaces.Box(-1, 1, (1,))


class Faulty(Walk):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return 0.0 if desired_goal.item() == self.goal else np.nan


def scaled_rewards(env):
    return gym.wrappers.TransformReward(env, lambda reward: 10 * reward)


def scaled_goals(env):
    return gym.wrappers.TransformObservation(env, lambda obs: {key: x / 2 for key, x in obs.items()}, None)


def scaled_observation(env):
    return gym.wrappers.TransformObservation(env, lambda obs: obs | {"observation": obs["observation"] / 2}, None)


def plan_with(env="Walk", preset="dqn", **overrides):
    settings = {"env__factory": f"{HERE}:{env}", "replay__capacity": 300, "algorithm__n_step": 3}
    return plan_for(preset, **SIZES | settings | overrides)


def newest(batch, key, frames):
    values = batch[f"observation.{key}"].numpy()
    return values[:, :, -1] if frames > 1 else values


@pytest.mark.parametrize(
    ("env", "changes"),
    [
        ("Walk", {}),
        ("Stopping", {"env__frame_stack": 3, "algorithm__cut_traces": None}),
        ("SaysWhenItStops", {"replay__mirror": False}),
        ("SaysWhenItStops", {"replay__shards": 2}),
        ("Steered", {"preset": "sac", "algorithm__atoms": 11}),
    ],
)
def test_a_slice_is_what_its_steps_would_have_been_under_a_goal_of_their_future(env, changes):
    run, relabelled, far = LocalRun(plan_with(env, optimizer__lr=1e-9, **changes)).run(4), [], 0
    frames, stops = run.plan.spec.frames, env != "Walk"
    for _ in range(12):
        iterator = run.run(1).learner.iterator
        getattr(iterator, "cursor", torch.zeros(1)).zero_()
        batch = iterator.draw()
        assert not set(HINDSIGHT) & set(batch)
        seen, achieved = (newest(batch, key, frames).astype(int) for key in ("observation", "achieved_goal"))
        for row, goals in enumerate(batch["observation.desired_goal"]):
            (goal,), (episode, real), start = goals.unique().tolist(), seen[row, 0], int(batch["step"][row, 0])
            path, steps = PATHS[episode], int(batch["mask"][row].sum())
            assert goal == real or goal in path[start + 1 :]
            assert steps == 3 or start + steps == len(path) - 1 or path[start + steps] == goal
            assert achieved[row, -1] == path[start + steps]
            for step, time in enumerate(range(start + 1, start + 1 + steps)):
                reward = (path[time] == goal) - time / 64 + path[time] / 8
                assert batch["reward"][row, step] == pytest.approx(reward)
                assert "later_reward" not in batch or batch["later_reward"][row, step] == pytest.approx(reward)
                ends = path[time] == CLIFF or (stops and path[time] == goal)
                assert bool(batch["terminated"][row, step]) == ends
                if ends:
                    break
            relabelled.append(goal != real)
            far += goal != real and goal not in path[start + 1 : start + 4]
    assert 0.55 < np.mean(relabelled) < 0.9 and far


def sparse(achieved, desired, info=None):
    return -1.0 * (abs(achieved - desired).sum(-1) > 0.5)


def dense(achieved, desired, info=None):
    return -abs(achieved - desired).sum(-1)


def with_bonus(achieved, desired, info=None):
    return dense(achieved, desired) + 10 * (1 + sparse(achieved, desired))


def looking_back(compute_reward):
    """A `Hindsight` of four steps on a line, and its rows."""
    env = gym.Env()
    env.compute_reward = compute_reward
    spec = types.SimpleNamespace(hindsight=4, parts=[types.SimpleNamespace(path=("achieved_goal",), space=Walk.place)])
    rows = blank_hindsight(spec, 1)
    return Hindsight(env, spec, rows), rows


def at(place, goal):
    return {"achieved_goal": np.float32([place]), "desired_goal": np.float32([goal])}


@pytest.mark.parametrize("compute_reward", [sparse, dense])
@pytest.mark.parametrize("paid_before_it_moves", [False, True])
@pytest.mark.parametrize(("fee", "effort"), [(0, 0), (1, 0), (0.7, 0.2)])
def test_a_goal_that_moves_leaves_no_trace_in_relabelled_rewards(compute_reward, paid_before_it_moves, fee, effort):
    (hindsight, rows), rng, goal = looking_back(compute_reward), np.random.default_rng(0), 0
    hindsight.begin(at(0, goal))
    for step in range(200):
        before, (place, goal), rest = goal, rng.integers(3, size=2), -fee - effort * rng.random()
        reward = compute_reward(*at(place, before if paid_before_it_moves else goal).values()) + rest
        hindsight.add(at(place, goal), float(reward), False, {})
        if step > 20 or not fee:  # a fee takes a few steps to tell from the goal's part
            assert rows[REWARDS][0, 0] == pytest.approx(rest, abs=1e-5)


@pytest.mark.parametrize("compute_reward", [with_bonus, dense])
@pytest.mark.parametrize("stops", [True, False])
def test_with_a_shaped_reward_new_goals_end_episodes_as_real_ones_do(compute_reward, stops):
    (hindsight, rows), rng, signs, right = looking_back(compute_reward), np.random.default_rng(0), 0, []
    for episode in range(150):
        path, goal, ends = [0.0], rng.uniform(1, 3), False
        hindsight.begin(at(0, goal))
        while not ends:
            path.append(path[-1] + rng.uniform(-0.3, 0.7))
            ends = (stops and abs(path[-1] - goal) <= 0.5) or rng.random() < 0.1  # or it falls, anywhere
            hindsight.add(at(path[-1], goal), float(compute_reward(*at(path[-1], goal).values())), ends, {})
            signs += rows[SIGN][0]
            if episode > 50 and len(path) > 4:
                right += list((rows[END][0] > 0) == (abs(np.array(path[:-5:-1]) - path[-1]) <= 0.5))
        assert stops or signs <= 0
    assert not stops or (signs > 30 and np.mean(right) > 0.98)


def test_copies_in_processes_look_back_alike():
    chunks = []
    for processes in (False, True):
        with contextlib.closing(collector_for(plan_with(run__lockstep=True, actors__processes=processes))) as collector:
            chunks.append(collector.collect().rows)
    for key in HINDSIGHT:
        np.testing.assert_array_equal(chunks[0][key], chunks[1][key])


@pytest.mark.parametrize(("env", "preset"), [("Stopping", "dqn"), ("Steered", "sac")])
def test_captured_updates_with_hindsight_equal_eager_ones(env, preset, device, capturing):
    plan = plan_with(env, preset, device=device, replay__capacity=2000)
    eager, captured = LocalRun(plan, Speedups("learner")), LocalRun(plan, capturing).learner
    for _ in range(3):
        eager.collect()
        message = eager.store.take()
        for learner in (eager.learner, captured):
            torch.manual_seed(1)
            learner.learn(message)
    assert captured.algorithm.optimizer.steps > 10
    assert_same_state(state_of(captured.algorithm), state_of(eager.learner.algorithm), rtol=1e-3, atol=1e-4)


@pytest.mark.gpu
def test_a_compiled_update_with_hindsight_passes_its_audit():
    assert LocalRun(plan_with("Steered", "sac", device="cuda")).run(3).learner.updates > 10


@pytest.mark.parametrize("relative", [None, False])
def test_equal_goals_look_equal_to_the_network(relative):
    normalizer = LocalRun(plan_with(model__relative_goals=relative)).run(3).learner.policy.observations
    seen = normalizer({f"observation.{goal}_goal": torch.tensor([[7.0]]) for goal in ("achieved", "desired")})
    achieved, desired = map(float, seen.values())
    assert achieved != 7 and desired == (achieved if relative is False else 0)


@pytest.mark.parametrize(
    ("changes", "notice"),
    [
        ({"env__wrappers": [f"{HERE}:scaled_rewards"]}, "TransformReward changes rewards"),
        ({"env__wrappers": [f"{HERE}:scaled_goals"]}, "TransformObservation changes goals"),
        ({"env__observation_keys": ["observation", "desired_goal"]}, "does not see an achieved_goal"),
        ({"model__memory": "gru"}, "stored memories"),
        ({"env__wrappers": ["gymnasium.wrappers:NormalizeReward", f"{HERE}:scaled_observation"]}, None),
    ],
)
def test_goals_are_relabelled_only_where_that_is_right_and_the_run_says_which(changes, notice):
    plan = plan_with(replay__capacity=2000, **changes)
    assert (notice or "Goals are relabelled") in "".join(plan.source.notices)
    assert bool(plan.spec.hindsight) == bool(plan.config.model.relative_goals) == (notice is None)


@pytest.mark.parametrize(("given", "used"), [({}, 1), ({"algorithm__n_step": 6}, 6), ({"replay__hindsight": 0}, 4)])
def test_dqn_learns_from_single_steps_in_hindsight_unless_it_is_told_otherwise(tmp_path, given, used):
    train_briefly(tmp_path, "dqn", None, env__factory=f"{HERE}:Walk", run__steps=100, **SIZES | given)
    assert f"n_step: {used}\n" in (tmp_path / "config.yaml").read_text()


@pytest.mark.parametrize(("given", "used"), [({}, "null"), ({"algorithm__atoms": 11}, 11)])
def test_sac_learns_mean_values_in_hindsight_unless_it_is_told_otherwise(tmp_path, given, used):
    train_briefly(tmp_path, "sac", None, env__factory=f"{HERE}:Steered", run__steps=100, **SIZES | given)
    assert f"atoms: {used}\n" in (tmp_path / "config.yaml").read_text()


def test_the_network_also_sees_how_far_the_goal_is():
    encoder = plan_with().policy.network.torso.encoder
    seen = {key: torch.full((1, 1), -3.0 * key.endswith("desired_goal")) for key in encoder.keys}
    assert encoder(seen).tolist() == [[0, -3, 3, 0]]


@pytest.mark.parametrize("ends", [True, False])
def test_a_goal_that_pays_is_learnt_like_one_that_stops_a_cost(ends):
    reached = (torch.arange(40) % 4 == 0)[:, None]
    steps = {"mask": reached | True, "step": torch.arange(40)[:, None], "row": torch.arange(40)[:, None]}
    scaled = []
    for reward in (reached.float() - 1, 100.0 * reached):
        scaler = reward_scaler(True, plan_with().spec, ModelConfig(), 0.99)
        for terminated in (reached & False, reached & ends):  # nothing ends until a real goal has been reached
            scaler.add_slices(batch := steps | {"reward": reward, "terminated": terminated})
        scaled.append(scaler.normalize(batch)[0]["reward"])
    torch.testing.assert_close(*scaled, atol=1e-4, rtol=0)


@pytest.mark.parametrize("ends", [True, False])
def test_a_goal_s_worth_is_added_again_to_the_values_that_a_player_gives(ends):
    reached = (torch.arange(40) % 4 == 3)[:, None]
    batch = {"mask": reached | True, "step": torch.arange(40)[:, None], "row": torch.arange(40)[:, None]}
    batch |= {"reward": 100.0 * reached, "terminated": reached & ends}
    scaler = reward_scaler(True, (plan := plan_with(algorithm__gamma=0.5)).spec, ModelConfig(), 0.5)
    scaler.add_slices(batch)
    scaled = scaler.normalize(batch)[0]["reward"][:4, 0]  # of three steps to the goal, and of the one that reaches it
    value = scaled @ torch.tensor([1, 1 / 2, 1 / 4, 1 / 8 if ends else 1 / 4])  # a goal that ends nothing is held
    rewards = reward_statistics(to_host(scaler.state_dict(prefix="rewards.")))
    (as_return,) = AsReturn.of(plan.config.algorithm, PolicyFile(plan.learner.initial, plan.spec, rewards=rewards))
    assert as_return(value, torch.tensor(0)).item() == pytest.approx(12.5 if ends else 25)


class Board(gym.Env):
    """A walk on 9 by 9 cells that pays 100 at the goal, and nothing else."""

    cell = gym.spaces.MultiDiscrete([9, 9])
    observation_space, action_space = gym.spaces.Dict(achieved_goal=cell, desired_goal=cell), gym.spaces.Discrete(4)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, (self.place, self.goal) = 0, self.np_random.integers(9, size=(2, 2))
        return {"achieved_goal": self.place, "desired_goal": self.goal}, {}

    def step(self, action):
        self.steps, self.place = self.steps + 1, (self.place + [(0, 1), (1, 0), (0, -1), (-1, 0)][action]).clip(0, 8)
        reward = float(self.compute_reward(self.place, self.goal, {}))
        return {"achieved_goal": self.place, "desired_goal": self.goal}, reward, reward > 0, self.steps == 20, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return 100.0 * (achieved_goal == desired_goal).all(-1)


@pytest.mark.thorough
def test_goals_that_pay_are_reached_with_the_preset_as_it_is(tmp_path):
    settings = {"env.factory": f"{HERE}:Board", "run.steps": 16_000, "run.dir": tmp_path, "run.backend": "local"}
    assert stampede.train("dqn", settings | {"wandb.mode": "disabled"}).latest.return_mean >= 90


def test_a_reward_that_is_no_number_stops_the_run():
    with pytest.raises(RunFailure, match="compute_reward gives NaN"):
        collector_for(plan_with("Faulty")).collect()


@pytest.mark.parametrize("stored_before", [False, True])
def test_a_run_resumes_as_it_was_and_plays_without_its_environment(tmp_path, stored_before):
    changes = SIZES | {"env__factory": f"{HERE}:Steered", "replay__hindsight": 0 if stored_before else 0.8}
    train_briefly(tmp_path, "sac", None, run__steps=200, **changes)
    folder = RunFolder(tmp_path)
    if stored_before:
        newer = "hindsight:", "relative_goals:"
        lines = folder.read("config.yaml").decode().splitlines(keepends=True)
        folder.write("config.yaml", "".join(line for line in lines if not line.strip().startswith(newer)).encode())
    assert stampede.resume(tmp_path, {"run.steps": 400}).env_steps >= 400
    assert ("hindsight" in folder.read_json("run.json")["spec"]) != stored_before
    assert ("relative_goals: true" in folder.read("config.yaml").decode()) != stored_before

    stampede.export(tmp_path, tmp_path / "policy.pt2")
    observation = Steered().reset(seed=0)[0]
    inputs = {key: torch.from_numpy(values)[None] for key, values in observation.items()}
    exported = torch.export.load(tmp_path / "policy.pt2").module()(**inputs)[0]
    np.testing.assert_allclose(exported.detach().ravel(), stampede.load_policy(tmp_path).act(observation), atol=1e-5)

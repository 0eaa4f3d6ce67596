"""What actors store, with the policy captured."""

import threading
from unittest import mock

import numpy as np
import pytest
import torch

from stampede.actors.inference import InferencePolicy
from stampede.envs.batched.flat import FlatBatch
from stampede.policies.weights import Weights
from stampede.tensors import to_device
from tests.harness import LocalRun, by_time, collector_for, mean_of, plan_for


def weights_for(plan, version=1, env_steps=0, favourite=None):
    policy = plan.learner.make_policy()
    policy.clock.set(env_steps, 0)
    if favourite is not None:
        policy.network.head.bias.data[1 + favourite] = 1e6
    return Weights.of(policy, version)


def test_every_row_holds_the_action_that_the_environment_got(device, capturing):
    rows = by_time(collector_for(plan_for(env="Echo", kwargs={"start": -1}, device=device), capturing).collect())
    played = ~rows["final"][:-1]
    assert (rows["observation"][1:, :, 3] == rows["action"][:-1] - 1)[played].all()
    assert (rows["observation"][..., 2] == rows["step"]).all()
    assert set(rows["action"].flat) == {0, 1, 2}


@pytest.mark.parametrize("ending", ["terminated", "truncated", "both"])
def test_a_final_observation_is_kept_as_a_row_but_not_counted(ending):
    collector = collector_for(plan_for(env="Echo", kwargs={"length": 3, "ending": ending}, actors__chunk=8))
    chunk = collector.collect()
    lane = {key: array[:, 0].tolist() for key, array in by_time(chunk).items()}
    assert lane["step"] == [0, 1, 2, 3] * 2
    assert lane["final"] == [False, False, False, True] * 2
    assert lane["terminated"] == [False, False, ending != "truncated", False] * 2
    assert lane["truncated"] == [False, False, ending != "terminated", False] * 2
    assert chunk.steps == 6 * 4
    totals = collector.take_totals()
    assert totals["train/return"] == totals["train/length"] == (3 * 8, 8)


def test_random_actions_follow_the_schedule_that_comes_with_the_weights(device, capturing):
    schedule = {"start": 1, "end": 0, "steps": 1000}
    plan = plan_for(env="Constant", device=device, actors__envs=64, actors__chunk=50, algorithm__epsilon=schedule)
    collector = collector_for(plan, capturing)
    for version, (env_steps, epsilon) in enumerate([(0, 1), (600, 0.4), (5000, 0)]):
        collector.load(weights_for(plan, version, env_steps, favourite=0))
        chunk = collector.collect()
        assert chunk.rows["action"].mean() == pytest.approx(epsilon / 2, abs=0.03)
        assert mean_of("actors/epsilon", collector.take_totals()) == pytest.approx(epsilon)
        assert collector.metrics()["weight_version"] == chunk.version == version
        assert epsilon == 0 or len(np.unique(by_time(chunk)["action"], axis=0)) == 50  # no draw repeats


@pytest.mark.parametrize("overlap", [pytest.param(False, marks=pytest.mark.thorough), True])
def test_the_ladder_gives_each_environment_of_the_run_its_own_epsilon(overlap):
    ladder = {"kind": "ladder", "steps": 0, "base": 0.5, "spread": 3}
    actors = {"count": 2, "envs": 2, "chunk": 3000, "overlap": overlap}
    plan = plan_for(env="Constant", actors=actors, algorithm__epsilon=ladder)
    shares = []
    for index in range(2):
        collector = collector_for(plan, index=index)
        collector.load(weights_for(plan, favourite=0))
        shares += (2 * by_time(collector.collect())["action"].mean(0)).tolist()
    assert sorted(shares) == pytest.approx([1 / 16, 1 / 8, 1 / 4, 1 / 2], abs=0.035)


def test_pushed_weights_decide_what_is_played_also_in_a_restarted_actor(device, capturing):
    plan = plan_for(env="Echo", device=device, algorithm__epsilon={"end": 0, "steps": 0})
    for _ in range(2):
        collector = collector_for(plan, capturing)
        for action in (2, 0, 1):
            collector.load(weights_for(plan, favourite=action))
            assert set(by_time(collector.collect())["action"].flat) == {action}


def test_stamped_inputs_arrive_intact_while_the_device_is_busy(device, capturing):
    inference = collector_for(
        plan_for(env="Echo", device=device, actors__envs=512, actors__overlap=False), capturing
    ).inference
    buffer = {"observation": np.zeros((512, 4), np.float32), "step": np.ones(512, np.int32)}
    stop, load = threading.Event(), torch.randn(2048 if device.type == "cuda" else 64, 2048, device=device)

    def keep_busy():
        while not stop.is_set():
            (load @ load.T).sum().item()

    thread = threading.Thread(target=keep_busy)
    thread.start()
    try:
        outputs = []
        for stamp in range(40):
            buffer["observation"][:] = stamp
            outputs.append(inference.act(buffer))
    finally:
        stop.set()
        thread.join()
    for stamp, answer in enumerate(outputs):
        buffer["observation"][:] = stamp
        expected = inference.policy.network(inference.policy.observations(to_device(buffer, device)), None)[0].amax(-1)
        np.testing.assert_allclose(answer()["reported/q"], expected.cpu(), rtol=1e-4, atol=1e-5)


def test_overlapping_halves_give_whole_chunks_that_the_learner_agrees_with(device, capturing):
    """PPO recomputes each log-prob from the stored frames and memory, so a row in the wrong place shows."""
    settings = {"actors__overlap": True, "env__frame_stack": 3, "model__memory": "gru", "optimizer__lr": 0.01}
    run = LocalRun(plan_for("ppo-cartpole", device=device, **settings), capturing).run(4)
    assert run.metrics["log_prob_error"] < 1e-5
    frames = by_time(run.collectors[0].collect())["observation"]
    assert len(np.unique(frames[-1], axis=0)) == 4  # the halves have other seeds


def test_actors_and_neighbouring_seeds_share_no_episodes():
    firsts = [
        by_time(collector_for(plan_for(seed=seed, actors__count=2, env__id=env), index=index).collect())["observation"][
            0
        ]
        for env in ("CartPole-v1", "Acrobot-v1")
        for seed in (0, 1)
        for index in (0, 1)
    ]
    assert len({row.tobytes() for first in firsts for row in first}) == 8 * 4


@pytest.mark.parametrize("memory", ["lstm", "gru"])
@pytest.mark.parametrize("preset", ["r2d2-memory", "ppo-cartpole"])
def test_stored_memory_is_the_state_before_each_step(memory, preset, device, capturing):
    plan = plan_for(preset, "Echo", device=device, model__memory=memory, model__memory_size=8, actors__overlap=True)
    collector = collector_for(plan, capturing)
    collector.collect()
    rows, policy = to_device(by_time(collector.collect()), device), collector.inference.policy
    for t in range(15):
        _, after = policy.mode({key: rows[key][t] for key in ("observation", "step")}, rows["memory"][t])
        torch.testing.assert_close(after, rows["memory"][t + 1])
    assert rows["memory"].abs().mean() > 0.01


@pytest.mark.parametrize("distribution", ["normal", "tanh_normal", "beta"])
def test_captured_draws_are_fresh_follow_the_distribution_and_carry_their_log_prob(distribution, device, capturing):
    plan = plan_for(
        "ppo-pendulum", device=device, model__distribution=distribution, actors__envs=256, actors__overlap=False
    )
    inference = collector_for(plan, capturing).inference
    obs = {"observation": np.ones((256, 3), np.float32), "step": np.ones(256, np.int32)}
    calls = [inference.act(obs)() for _ in range(20)]
    action, log_prob = (
        torch.tensor(np.concatenate([call[key] for call in calls]), device=device) for key in ("action", "log_prob")
    )
    outputs = inference.policy(to_device(obs, device), None)[0].repeat(20, 1)
    eager = inference.policy.distribution.sample(outputs, None)

    assert len(action.unique()) > 5000
    quantiles = torch.tensor([0.1, 0.3, 0.5, 0.7, 0.9], device=device)
    torch.testing.assert_close(action.quantile(quantiles), eager.quantile(quantiles), atol=0.1 * eager.std(), rtol=0)
    torch.testing.assert_close(
        log_prob, inference.policy.distribution.log_prob(outputs, None, action), atol=1e-4, rtol=0
    )


def test_the_agents_of_one_environment_share_its_place_on_the_ladder():
    ladder = {"kind": "ladder", "steps": 0, "base": 0.9, "spread": 100}
    plan = plan_for(env="Relay", actors={"envs": 2, "chunk": 300}, algorithm__epsilon=ladder)
    collector = collector_for(plan)
    collector.load(weights_for(plan, favourite=0))
    strays = (by_time(collector.collect())["action"] != 0).mean(0)
    assert strays.tolist() == pytest.approx([0.6] * 3 + [0] * 3, abs=0.1)


def test_the_stepping_share_is_the_environments_part_of_a_chunk_s_time():
    collector, now = collector_for(plan_for()), [0.0]

    def lasting(seconds, function):
        def timed(*args):
            now[0] += seconds
            return function(*args)

        return timed

    with (
        mock.patch("time.monotonic", lambda: now[0]),
        mock.patch.object(FlatBatch, "step", lasting(3, FlatBatch.step)),
        mock.patch.object(InferencePolicy, "act", lasting(1, InferencePolicy.act)),
    ):
        collector.collect()
    assert collector.metrics()["stepping_share"] == 0.75


def test_repeated_random_actions_keep_epsilon_as_their_share(device, capturing):
    schedule = {"end": 0.3, "steps": 0, "longest_repeat": 20}
    plan = plan_for(
        env="Echo",
        kwargs={"length": 999, "actions": 50},
        device=device,
        actors={"envs": 32, "chunk": 400},
        algorithm__epsilon=schedule,
    )
    collector = collector_for(plan, capturing)
    collector.load(weights_for(plan, favourite=0))
    action = by_time(collector.collect())["action"]
    assert (action != 0).mean() == pytest.approx(0.3, abs=0.03)
    assert (action[1:] == action[:-1])[action[:-1] != 0].mean() == pytest.approx(1 - 1 / 3.6, abs=0.03)


def test_a_repeat_ends_with_its_episode():
    plan = plan_for(
        env="Echo", kwargs={"length": 1, "actions": 50}, actors__chunk=400, algorithm__epsilon__longest_repeat=99
    )
    first = by_time(collector_for(plan).collect())["action"][::2]
    assert (first[1:] == first[:-1]).mean() < 0.05


def test_lasting_noise_has_the_policy_s_spread_and_each_environment_s_own_length(device, speedups):
    actors = {"envs": 2, "chunk": 3000}
    plan = plan_for("sac", "Constant", {"length": 9999, "box": True}, device, actors=actors, algorithm__noise_steps=10)
    noise = np.arctanh(by_time(collector_for(plan, speedups).collect())["action"][..., 0])
    assert noise.std(0).tolist() == pytest.approx([1, 1], abs=0.12)
    assert (noise[1:] * noise[:-1]).mean(0) / noise.var(0) == pytest.approx([0, 0.9], abs=0.05)


@pytest.mark.parametrize(("env_steps", "last_spread"), [(0, 1), (10_000, 0.05)])
def test_sac_s_last_quarter_has_lasting_noise_and_at_first_ignores_the_policy(env_steps, last_spread, device, speedups):
    plan = plan_for("sac", "Constant", {"length": 9999, "box": True}, device, actors={"envs": 4, "chunk": 1500})
    collector = collector_for(plan, speedups)
    collector.inference.policy.head.bias[1] = np.log(0.05)
    collector.inference.policy.clock.set(env_steps, 0)
    noise = np.arctanh(by_time(collector.collect())["action"][..., 0])
    assert noise.std(0).tolist() == pytest.approx([0.05, 0.05, 0.05, last_spread], rel=0.35)
    assert (noise[1:] * noise[:-1]).mean(0) / (noise**2).mean(0) == pytest.approx([0, 0, 0, 0.97], abs=0.1)


@pytest.mark.parametrize("box", [False, True])
@pytest.mark.parametrize(("clock", "lasts"), [((0, 0), True), ((0, 0.1), False), ((10**6, 0), False)])
def test_ppo_s_noise_lasts_only_early_in_a_run_and_leaves_each_step_s_distribution(box, clock, lasts, device, speedups):
    actors = {"envs": 2, "chunk": 3000}
    plan = plan_for("ppo", "Constant", {"length": 9999, "box": box}, device, actors=actors, algorithm__noise_steps=10)
    collector = collector_for(plan, speedups)
    collector.inference.policy.clock.set(*clock)
    action = by_time(collector.collect())["action"][..., 0]
    noise = action / 0.6 if box else 2.0 * action - 1  # either has mean 0 and spread 1 in a new policy
    assert noise.mean(0).tolist() == pytest.approx([0, 0], abs=0.25)
    assert noise.std(0).tolist() == pytest.approx([1, 1], abs=0.12)
    correlation = (noise[1:] * noise[:-1]).mean(0) / noise.var(0)
    assert abs(correlation[0]) < 0.06 and (correlation[1] > 0.6 if lasts else abs(correlation[1]) < 0.06)


def test_a_chunk_that_is_broken_off_after_every_step_is_the_same_chunk():
    plan = plan_for(actors__overlap=True)
    whole, collector = collector_for(plan).collect(), collector_for(plan)
    while not (chunk := collector.collect(seconds=0)):
        assert collector.mid_chunk and "actors/epsilon" in collector.take_totals()
    np.testing.assert_equal(chunk.rows, whole.rows)

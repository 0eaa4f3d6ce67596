import dataclasses
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch

from stampede.actors.parameter_server import Published
from stampede.capture.audit import Audit
from stampede.capture.graph import Speedups
from stampede.errors import RunFailure
from stampede.learner.learner import Learner
from stampede.policies.weights import Weights
from tests.envs import Echo
from tests.harness import LocalRun, assert_same_state, learner_for, plan_for, state_of


def run_for(preset="ppo-cartpole", *args, speedups=None, **overrides):
    return LocalRun(plan_for(preset, *args, **{"algorithm__epochs": 2} | overrides), speedups)


def prepared(run):
    """Loads the next iteration without learning from it."""
    run.collect()
    iteration = run.store.take()
    run.learner.iterator.load(iteration)
    return iteration.chunks, dict(run.learner.iterator.columns.named_buffers())


def test_with_reward_1_and_only_time_limits_the_value_tends_to_1_over_1_minus_gamma():
    settings = {"algorithm__normalize_rewards": False, "algorithm__normalize_observations": False}
    run = run_for(env="Constant", algorithm__gamma=0.8, optimizer__lr=0.03, **settings).run(50)
    _, value, _ = run.learner.policy({"observation": torch.ones(1, 1), "step": torch.ones(1)}, None)
    assert value.item() == pytest.approx(5, abs=0.1)


def test_the_old_log_prob_is_the_actors_and_of_the_unclipped_action():
    run = run_for("ppo-pendulum", algorithm__initial_std=3)
    (chunk,), columns = prepared(run)
    action = chunk.rows["action"][..., 0]
    assert np.abs(action).max() > 3
    np.testing.assert_array_equal(columns["old_log_prob"], chunk.rows["log_prob"])
    np.testing.assert_allclose(chunk.rows["log_prob"], -((action / 3) ** 2) / 2 - np.log(3 * 2.5066), atol=0.02)
    assert (columns["importance"] == 1).all()


def test_steps_from_older_weights_are_reweighted_and_clipped_against_the_current_ones():
    run = run_for(algorithm__max_lag=1, optimizer__lr=0.02)
    run.run(2).collect()
    third = run.store.take()
    run.collect()  # the fourth iteration is the first that allows lag
    run.learner.learn(third)
    (chunk,), columns = prepared(run)
    rows, policy = {key: torch.tensor(value)[:16] for key, value in chunk.rows.items()}, run.learner.policy
    current = policy.distribution.log_prob(policy(rows, None)[0], None, rows["action"]).detach()
    assert (current - rows["log_prob"]).abs().max() > 0.05
    torch.testing.assert_close(columns["old_log_prob"], current)
    torch.testing.assert_close(columns["importance"], (current - rows["log_prob"]).exp().clamp(max=2))


@pytest.mark.parametrize("batch_size", [1, 21, 63, 1000])
def test_an_epoch_is_a_fresh_shuffle_into_equal_minibatches_with_none_left_over(batch_size, device, capturing):
    run = run_for(learner__batch_size=batch_size, device=device, speedups=capturing).run(1)
    first = run.learner.iterator.order.clone()
    run.run(1)
    epochs = torch.cat([first, run.learner.iterator.order]).view(4, -1)
    assert all(len(epoch.unique()) == len(epoch) >= 63 for epoch in epochs)
    assert len(epochs.unique(dim=0)) == 4
    assert run.learner.skipped == 0


def test_final_observations_are_not_trained_on():
    run = run_for(env="Echo", learner__batch_size=64)
    prepared(run)
    batch = run.learner.iterator.draw()
    spoilt = {key: torch.where(batch["final"], 50.0, batch[key]) for key in run.learner.algorithm.columns}
    assert batch["final"].any()
    assert run.learner.algorithm.loss(batch | spoilt)[0] == run.learner.algorithm.loss(batch)[0]


def test_the_kl_stop_ends_one_iteration_only(device, capturing):
    run = run_for(env="Dial", algorithm__max_kl=1e-9, optimizer__lr=0.01, device=device, speedups=capturing).run(3)
    assert run.learner.updates == 3 * 8
    assert run.learner.algorithm.optimizer.steps == 3  # each first minibatch has a KL of 0


def test_the_entropy_bonus_widens_the_policy():
    run = run_for("ppo-pendulum", algorithm__entropy=10, optimizer__lr=0.003).run(3)
    assert run.learner.policy.distribution.log_std > 0.05


class Exam(gym.Env):
    """Pays 0.8 or 1 for the last but one of its 200 actions, and nothing else."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.zeros(1, np.float32), (self.steps == 199) * (0.8 + 0.2 * action), self.steps == 200, False, {}


@pytest.mark.parametrize(("input_version", "largest"), [(3, 4), (2, 4.47), (1, 15.6)])
def test_rare_rewards_keep_their_ratio_and_are_scaled_to_about_4_except_in_the_first_release(input_version, largest):
    settings = {"actors__chunk": 200, "actors__envs": 16, "model__input_version": input_version}
    run = run_for(
        env__factory="tests.algorithms.test_ppo:Exam", algorithm__gae_lambda=0, algorithm__gamma=0, **settings
    )
    targets = prepared(run)[1]["value_target"]
    assert float(targets.max()) == pytest.approx(largest, rel=0.05)
    assert float(targets[targets > 1].min() / targets.max()) == pytest.approx(0.8, abs=0.002)


def test_the_policy_and_its_learning_rate_stay_as_they_are_until_a_reward_is_found(device, capturing):
    nothing = [{"gymnasium.wrappers:ClipReward": {"min_reward": 0, "max_reward": 0}}]
    settings = {"algorithm__entropy": 0.01, "algorithm__desired_kl": 0.01, "optimizer__lr_end": None}
    run = run_for("ppo-pendulum", env__wrappers=nothing, device=device, speedups=capturing, **settings)
    before = [parameter.clone() for parameter in run.learner.policy.parameters()]
    run.run(3)
    assert run.learner.updates and all(map(torch.equal, run.learner.policy.parameters(), before))
    assert run.learner.algorithm.rate_factor == 1


def test_every_audit_sees_through_a_critic_that_starts_at_zero(monkeypatch):
    seen = []
    monkeypatch.setattr(Audit, "run", lambda audit: seen.append(bool(policy.critic.weight.any())))
    plan = plan_for("ppo-cartpole")
    policy = plan.learner.make_policy()
    Learner(dataclasses.replace(plan.learner, make_policy=lambda: policy))
    assert len(seen) > 1 and all(seen) and not policy.critic.weight.any()


class Counted(Echo):
    """Its episodes last 4 and 5 steps in turn, so the constant in its rewards stays."""

    def reset(self, **kwargs):
        self.length = 9 - self.length
        return super().reset(**kwargs)


def test_normalisation_covers_all_actors_steps_and_reaches_every_actor():
    run, chunks = run_for(env__factory=Counted, actors__count=2, algorithm__gamma=0.5), []
    for _ in range(3):
        with mock.patch.object(run.store, "insert", wraps=run.store.insert) as insert:
            run.run(1)
        chunks += [call.args[0] for call in insert.call_args_list]
    run.collect()

    played = np.concatenate([chunk.rows["observation"][:-1][~chunk.rows["final"]] for chunk in chunks])
    returns = 2 - 0.5 ** played[:, 2]  # the discounted sum of an episode's rewards so far, across chunks
    for collector in run.collectors:
        policy = collector.inference.policy
        np.testing.assert_allclose(policy.observations.moments[0].mean, played.mean(0), rtol=1e-5)
        np.testing.assert_allclose(policy.observations.moments[0].variance, played.var(0), rtol=1e-4)
    np.testing.assert_allclose(run.learner.algorithm.rewards.returns.variance, returns.var(), rtol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"env__frame_stack": 3},
        {"model__memory": "lstm", "algorithm__sequence": 8},
        {"model__memory": "gru", "algorithm__shared_torso": True, "env__frame_stack": 2},
        {"model__encoder": "tests.envs:RegularisedEncoder"},
    ],
)
def test_minibatches_reproduce_the_actors_log_probs(settings, device, capturing):
    run = run_for(optimizer__lr=0.01, device=device, speedups=capturing, **settings).run(4)
    assert run.metrics["log_prob_error"] < 1e-4
    prepared(run)
    batch, policy = run.learner.iterator.draw(), run.learner.policy
    log_prob = policy.distribution.log_prob(policy(batch, batch.get("memory"))[0], None, batch["action"])
    torch.testing.assert_close(log_prob, batch["log_prob"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("preset", ["ppo-cartpole", "ppo-pendulum"])
def test_actor_and_critic_in_branches_of_a_graph_learn_as_they_do_in_turn(preset, device, capturing):
    settings = {"algorithm__entropy": 0.1, "algorithm__value_weight": 2, "actors__device": "cpu"}
    plan = plan_for(preset, device=device, algorithm__epochs=2, **settings)
    run = LocalRun(plan)
    run.collect()
    iteration, learners = run.store.take(), [learner_for(plan, each) for each in (capturing, Speedups("learner"))]
    for learner in learners:
        torch.manual_seed(0)
        learner.learn(iteration)
    torch.testing.assert_close(*(dict(learner.policy.named_parameters()) for learner in learners))
    assert learners[0].take_metrics() == pytest.approx(learners[1].take_metrics(), abs=1e-5)


def test_an_actor_that_plays_other_weights_than_it_claims_stops_the_run():
    run = run_for(env="Dial", optimizer__lr=0.01)
    stale = run.weights
    run.run(1)
    run.server.publish(Published(run.weights.version, dataclasses.replace(stale, version=run.weights.version)), {})
    with pytest.raises(RunFailure, match="learner and actors disagree on the log-prob"):
        run.run(1)


def test_an_encoder_that_depends_on_its_batch_stops_the_run():
    with pytest.raises(RunFailure, match="disagree on the log-prob"):
        run_for(model__encoder="tests.envs:BatchStatisticsEncoder", optimizer__lr=0.01).run(3)


def test_a_budget_of_one_iteration_still_learns():
    run = run_for(run__steps=10, optimizer__lr=0.01, optimizer__lr_end=0).run(1)
    assert run.metrics["lr"] == pytest.approx(0.01)


def test_a_standardised_vector_is_not_scaled_a_second_time():
    run = run_for(env="Sampled", kwargs={"observations": "sensors"}).run(2)
    policy, obs = run.learner.policy, run.learner.iterator.rollout.single_steps(0)
    assert policy.torso.encoder(policy.observations(obs)).std() == pytest.approx(1, abs=0.2)


def test_weights_carry_the_whole_policy():
    run = run_for("ppo-pendulum").run(2)
    twin = run.plan.learner.make_policy()
    Weights.of(run.learner.policy, 0).copy_into(twin)
    assert_same_state(state_of(twin), state_of(run.learner.policy))

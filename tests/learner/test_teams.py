"""Teams on `Relay`, where agents that cannot be told apart earn at most 5 and all others 10."""

import numpy as np
import pytest
import torch

import stampede
from stampede.envs.spaces.dummy import random_observations
from stampede.errors import BadInput
from stampede.player import Player, TeamPlayer
from stampede.policies.decider import Decider
from stampede.service.api import evaluate, load_policy, record
from stampede.service.config.load import load_config
from stampede.service.trained.export import export_policy
from stampede.tensors import to_device
from tests.envs import Relay
from tests.harness import LocalRun, assert_same_state, plan_for, saved_run, state_of
from tests.learner.test_resume import through_files
from tests.logs import clean_log, saved

QUICK = {"optimizer__lr": 0.01, "actors__envs": 8, "learner__batch_size": 64, "algorithm__gamma": 0.5}


def score_of(run):
    evaluation = run.plan.make_evaluation()()
    run.weights.copy_into(evaluation.policy)
    return evaluation.score(0)


@pytest.mark.parametrize("agents", ["indexed", "separate"])
@pytest.mark.parametrize(
    ("preset", "settings"), [("dqn-cartpole", {"algorithm__n_step": 1}), ("mappo-spread", {}), ("ppo-cartpole", {})]
)
def test_each_agent_learns_its_own_action(preset, settings, agents):
    score = score_of(LocalRun(plan_for(preset, "Relay", model__agents=agents, **QUICK | settings)).run(20))
    assert (score.return_mean, score.agent_returns) == (10, {"early": 2, "steady": 4, "late": 4})


@pytest.mark.parametrize(
    ("preset", "settings"),
    [
        ("mappo-spread", {"algorithm__critic": "observations", "env__frame_stack": 2}),
        ("mappo-spread", {"model__memory": "gru", "algorithm__sequence": 4}),
        ("r2d2-memory", {"algorithm__sequence": 3}),
    ],
)
def test_a_team_learns_with_masks_memory_and_a_critic_of_all_observations(preset, settings):
    plan = plan_for(preset, "MaskedRelay", model__agents="indexed", model__memory_size=8, **QUICK | settings)
    assert score_of(LocalRun(plan).run(10)).return_mean == 10


def test_shared_weights_cannot_tell_agents_apart():
    assert score_of(LocalRun(plan_for("mappo-spread", "Relay", **QUICK)).run(10)).return_mean <= 5


def test_only_steps_of_agents_that_play_are_counted_and_drawn():
    run = LocalRun(plan_for("dqn-cartpole", "Relay", actors__chunk=12, algorithm__n_step=2)).run(3)
    assert run.store.env_steps == 3 * 4 * 2 * 10  # chunks, environments, episodes, steps
    batch = run.store.buffer.played.draw(2000)
    drawn = set(zip(batch["agent"][:, 0].tolist(), batch["observation"][:, 0, 0].tolist(), strict=True))
    assert drawn == {(agent, time) for agent, span in enumerate(Relay.SPANS.values()) for time in range(*span)}


@pytest.mark.parametrize("memory", ["none", "gru"])
def test_with_separate_weights_one_agent_s_rows_move_no_weight_of_another(memory):
    settings = {"model__agents": "separate", "model__memory": memory, "algorithm__sequence": 4}
    policy = plan_for("mappo-spread", "Relay", {"continuous": True}, **settings).learner.make_policy()
    policy.shake_weights()
    obs = to_device(random_observations(policy.spec, 8), "cpu")
    moved = []
    for agent in range(3):
        outputs, value, _ = policy(obs | {"agent": torch.full((8,), agent)}, policy.blank_memory(8))
        gradients = torch.autograd.grad(outputs.sum() + value.sum(), [*policy.parameters()], materialize_grads=True)
        moved.append(torch.cat([gradient.flatten() != 0 for gradient in gradients]))
    assert torch.stack(moved).sum(0).max() == 1
    assert moved[0].sum() == moved[1].sum() == moved[2].sum() > 100


def test_the_team_s_state_reaches_the_critic_but_not_the_actor():
    policy = plan_for("mappo-spread", "Relay").learner.make_policy()
    policy.shake_weights()
    obs = to_device(random_observations(policy.spec, 8), "cpu")
    (outputs, value, _), (other_outputs, other_value, _) = (
        policy(obs, None),
        policy(obs | {"state": -obs["state"]}, None),
    )
    assert torch.equal(outputs, other_outputs)
    assert (value != other_value).all()


@pytest.mark.parametrize(("suffix", "agents"), [(".pt2", "shared"), (".onnx", "shared"), (".pt2", "indexed")])
def test_exporting_a_shared_policy_changes_nothing_and_a_later_checkpoint_loads_strictly(suffix, agents, tmp_path):
    plan = plan_for("mappo-spread", "Relay", model__agents=agents, algorithm__max_lag=0)
    run = LocalRun(plan).run(2)
    policy, obs = run.learner.policy, to_device(random_observations(plan.spec, 8), "cpu")
    state, outputs = state_of(policy), policy(obs, None)
    assert export_policy(Decider(policy), suffix)[1] == "observation float32[batch, 1], agent int64[batch] -> action"
    assert_same_state((state_of(policy), policy(obs, None)), (state, outputs))

    learner, _ = through_files(run.run(1), tmp_path)
    fresh = plan.learner.make_policy()
    fresh.load_state_dict(to_device(learner.weights.arrays, "cpu"), strict=True)
    assert_same_state(fresh(obs, None), policy(obs, None))


def test_a_saved_team_is_evaluated_filmed_and_played_by_hand(tmp_path):
    settings = QUICK | {"model__agents": "separate", "algorithm__epochs": 20}
    saved_run(tmp_path, "mappo-spread", "Relay", **settings)
    score = evaluate(tmp_path, episodes=2, video=tmp_path / "team.mp4")
    assert b"ftyp" in (tmp_path / "team.mp4").read_bytes()[:16]

    env, team, total = Relay(), load_policy(tmp_path), 0
    observations, _ = env.reset()
    while env.agents:
        observations, rewards, *_ = env.step(team.act({agent: observations[agent] for agent in env.agents}))
        total += sum(rewards.values())
    assert total == score.return_mean > 5
    with pytest.raises(BadInput, match="but not referee"):
        team.act({"referee": [0]})
    with pytest.raises(BadInput, match="team"):
        record(tmp_path, 10, tmp_path / "data")


@pytest.mark.parametrize("settings", [{"model__memory": "gru"}, {"env__frame_stack": 3}], ids=["memory", "frames"])
def test_a_team_is_answered_in_one_batch_as_each_agent_would_be_alone(settings):
    policy = plan_for("ppo-cartpole", "Relay", {"continuous": True}, model__agents="indexed", **settings).policy
    policy.shake_weights()
    names, rng, rows = policy.spec.team.agents, np.random.default_rng(0), []
    team, alone = (
        TeamPlayer(Decider(policy), names),
        {name: Player(Decider(policy), index) for index, name in enumerate(names)},
    )
    team.policy.torso.register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0]["step"])))
    for _ in range(60):
        observations = {name: rng.random(1, np.float32) for name in rng.permutation(names) if rng.random() < 0.7}
        expected = {name: alone[name].act(each) for name, each in observations.items()}
        for absent in alone.keys() - observations.keys():
            alone[absent].reset()
        rows.clear()
        assert team.act(observations) == pytest.approx(expected, abs=1e-5) and rows == [3] * bool(observations)


class Crowd(Relay):
    def __init__(self, size):
        self.possible_agents, self.continuous = [f"agent {index}" for index in range(size)], False

    def reset(self, seed=None, options=None):
        self.agents = self.possible_agents[:]
        return dict.fromkeys(self.agents, np.zeros(1, np.float32)), {}

    def step(self, actions):
        ended, self.agents = dict.fromkeys(actions, True), []
        return dict.fromkeys(actions, np.zeros(1, np.float32)), dict.fromkeys(actions, 1.0), ended, ended, {}


@pytest.mark.parametrize(
    ("size", "given", "expected"),
    [
        (4, {}, (28, 2016)),
        (100, {}, (5, 81)),
        (100, {"actors.total_envs": 8}, (8, 81)),
        (100, {"actors.total_chunk": 500}, (28, 500)),
    ],
)
def test_a_large_team_gets_chunks_with_as_many_steps_as_a_small_one(size, given, expected, tmp_path):
    class Stop(stampede.Callback):
        def on_start(self, run):
            run.stop()

    settings = {"env.factory": Crowd, "env.kwargs.size": size, "run.dir": tmp_path, "eval.episodes": 0} | given
    stampede.train("ppo", settings | {"run.backend": "local", "wandb.mode": "disabled"}, [Stop()])
    actors = load_config(tmp_path / "config.yaml").actors
    assert (actors.total_envs, actors.total_chunk) == expected


def test_a_saved_team_plays_with_its_agents_in_another_order_and_no_state_but_not_with_other_agents(
    tmp_path, monkeypatch
):
    saved_run(tmp_path, "mappo-spread", "Relay", model__agents="separate", **QUICK)
    before = evaluate(tmp_path, episodes=1)
    monkeypatch.setenv("RELAY_ORDER", "late steady early")
    monkeypatch.delattr(Relay, "state")
    assert evaluate(tmp_path, episodes=1) == before
    monkeypatch.setenv("RELAY_ORDER", "early steady late referee")
    with pytest.raises(BadInput, match=r"has changed.* it is now early, steady, late, referee"):
        evaluate(tmp_path)


def test_what_does_not_go_with_a_team_is_refused(tmp_path):
    with pytest.raises(BadInput, match=r"dataset\.path does not go with a team"):
        plan_for("cql-cartpole", "Relay", dataset__path=saved(tmp_path, clean_log()))
    with pytest.raises(BadInput, match="needs a torso of its own"):
        plan_for("mappo-spread", "Relay", algorithm__shared_torso=True)

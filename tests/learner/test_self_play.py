"""Self-play on `Nim`, where whoever moves first can always win."""

import numpy as np
import pytest
import torch

from stampede.algorithms.self_play import Pool
from stampede.errors import BadInput
from stampede.player import TeamPlayer
from stampede.policies.decider import Decider
from tests.harness import LocalRun, assert_same_state, learner_for, plan_for, state_of
from tests.learner.test_resume import through_files

NIM = {"env__factory": "tests.games:Nim", "actors__envs": 8, "learner__batch_size": 64, "algorithm__max_lag": 0}


def test_the_pool_s_opponent_takes_all_seats_but_one_in_its_share_of_the_games_and_is_not_learnt_from():
    run = LocalRun(plan_for("ppo-self-play", **NIM, algorithm__pool_share=0.5))
    policy, collector = run.learner.policy, run.collectors[0]
    policy.actor.bias.data.copy_(torch.tensor([50.0, 0]))
    policy.opponent.actor.bias.data.copy_(torch.tensor([0, 50.0]))
    collector.load(run.learner.start_publishing()())
    by_opponent = collector.inference.act(collector.groups[0].obs)()["by_opponent"].reshape(8, 2)
    assert by_opponent.sum(0).tolist() == [2, 2] and by_opponent.sum(1).max() == 1

    rows = collector.collect().rows
    free = ~rows["final"] & rows["action_mask"][:-1].all(-1)
    assert (rows["action"][..., 0] == rows["by_opponent"])[free].all() and rows["by_opponent"][free].any()

    rollout, outcomes = run.learner.iterator.rollout, []
    for prize in (0, 1000):
        rollout.write(0, rows | {"reward": rows["reward"] + prize * rows["by_opponent"].astype("float32")}, 0)
        algorithm = learner_for(run.plan).algorithm
        batch = {key: values[:16] for key, values in rollout.rows.items()} | algorithm.prepare(rollout)[0]
        outcomes.append(algorithm.loss(batch)[0])
    assert outcomes[0] == outcomes[1]


def test_the_pool_is_an_even_sample_of_the_whole_run_and_every_member_gets_to_play():
    torch.manual_seed(0)
    policy = plan_for("ppo-self-play", **NIM).learner.make_policy()
    pool, opponents = Pool(policy, 64), set()
    for iteration in range(1, 641):
        policy.clock.set(iteration, 0)
        pool.offer(policy)
        pool.draw_into(policy.opponent)
        assert 1 <= policy.opponent.clock.env_steps <= iteration
    for _ in range(700):
        pool.draw_into(policy.opponent)
        opponents.add(int(policy.opponent.clock.env_steps))
    assert len(opponents) == 64
    assert all(8 <= sum(begin < each <= begin + 160 for each in opponents) <= 24 for begin in range(0, 640, 160))


def test_the_pool_holds_earlier_policies_and_resumes(tmp_path):
    run = LocalRun(plan := plan_for("ppo-self-play", **NIM)).run(3)
    kept = run.learner.algorithm.pool.get_buffer("actor/weight")
    assert torch.equal(kept[2], run.learner.policy.actor.weight) and not torch.equal(kept[1], kept[2])
    assert any(torch.equal(each, run.collectors[0].inference.policy.opponent.actor.weight) for each in kept[:3])
    resumed = LocalRun(plan, saved=through_files(run, tmp_path)[0])
    assert_same_state(state_of(resumed.learner.algorithm.pool), state_of(run.learner.algorithm.pool))


def test_captured_self_play_moves_its_pool_and_opponent(device, speedups):
    plan = plan_for(
        "ppo-self-play", device=device, **NIM, algorithm__pool=2, model__memory="gru", algorithm__sequence=4
    )
    run, opponents = LocalRun(plan, speedups), set()
    for _ in range(10):
        opponents.add(int(run.run(1).collectors[0].inference.policy.opponent.clock.env_steps))
    assert len(opponents) > 2
    assert run.learner.algorithm.pool.offered == 10 and run.metrics["log_prob_mismatches"] == 0


def test_a_hand_of_cards_is_a_set_from_which_self_play_learns_to_pick():
    cards = {"env__factory": "tests.games:Cards", "model__sets": [{"rows": "observation", "action": "action"}]}
    run = LocalRun(plan_for("ppo-self-play", **NIM | cards)).run(10)
    team = TeamPlayer(Decider(run.learner.policy), run.plan.spec.team.agents)
    hands = {"guest": np.float32([[0.1], [0.9], [0.4]]), "dealer": np.float32([[0.8], [0.2]])}
    assert team.act({agent: tuple(hand) for agent, hand in hands.items()}) == {"guest": 1, "dealer": 0}


def test_one_agent_is_refused():
    with pytest.raises(BadInput, match="two agents or more"):
        plan_for("ppo-self-play", "Dial")

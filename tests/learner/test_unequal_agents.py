"""A team whose agents have unequal spaces, each of which can earn 3 in `Unequal`."""

import pytest
import torch

from stampede.envs.dummy import random_observations
from stampede.envs.spec_json import spec_from_json, spec_to_json
from stampede.tensors import to_device
from tests.harness import LocalRun, plan_for
from tests.learner.test_teams import score_of

QUICK = {"optimizer__lr": 0.01, "actors__envs": 8, "learner__batch_size": 128, "algorithm__gamma": 0.1}


@pytest.mark.parametrize(("factory", "critic"), [("Unequal", "observations"), ("unequal_in_turns", "own")])
def test_each_agent_learns_in_its_own_spaces_and_units(factory, critic):
    plan = plan_for("mappo-spread", env__factory=f"tests.games:{factory}", algorithm__critic=critic, **QUICK)
    assert spec_from_json(spec_to_json(plan.spec)) == plan.spec
    assert score_of(LocalRun(plan).run(12)).agent_returns == {"picker": 3, "driver": 3, "both": 3}


def test_an_agent_neither_sees_the_others_observations_nor_learns_from_their_actions():
    policy = plan_for("ppo-cartpole", env__factory="tests.games:Unequal").learner.make_policy()
    policy.shake_weights()
    first, second = (to_device(random_observations(policy.spec, count), "cpu") for count in (8, 9))
    obs = first | {"agent": torch.ones(8, dtype=torch.int64)}
    others = obs | {key: second[key][1:] for key in ("observation.picker.sign", "observation.both")}
    outputs = policy(obs, None)[0]
    assert torch.equal(outputs, policy(others, None)[0])
    assert (outputs != 0).all(0).sum() == (outputs != 0).any(0).sum() == 2  # the mean and spread of its one amount

"""A player that is called again and again replays a graph."""

import copy

import numpy as np
import pytest
import torch

import stampede
from stampede.envs.spec import MASK
from stampede.policies import captured_decider
from tests.envs import Relay
from tests.serving.servers import policy_file
from tests.serving.test_draws import RESCALED

FIRST = 3 + captured_decider._AUDITED_CALLS


@pytest.fixture(autouse=True)
def recording_soon(monkeypatch):
    monkeypatch.setattr(captured_decider, "_CALLS_BEFORE_RECORDING", 3)


def answers(player, calls):
    spec = player._translator.spec
    space = copy.deepcopy(spec.observations)
    space.seed(0)
    infos = ({MASK: np.roll([1, 0, 1, 1], call)} if spec.masked else {} for call in range(calls))
    return [player.decide(space.sample(), info) for info in infos]


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"preset": "dqn", "env": "Masked", "kwargs": {"where": "info"}}, {"explore": 0.5}),
        ({"preset": "dqn", "model__memory": "lstm", "env__frame_stack": 2}, {}),
        ({"preset": "sac", "env": None, "env__id": "Pendulum-v1", "env__wrappers": RESCALED}, {"sample": True}),
        ({"env": None, "env__id": "Pendulum-v1", "model__distribution": "beta"}, {"explore": 0.5}),
    ],
)
def test_replays_give_the_answers_of_eager_calls(tmp_path, monkeypatch, settings, options):
    file = policy_file(tmp_path, **settings)
    player, eager = (stampede.load_policy(file, seed=0, **options) for _ in range(2))
    assert eager.policy
    torch.testing.assert_close(answers(player, FIRST), answers(eager, FIRST))
    monkeypatch.setattr(player._decider._decider, "forward", None)  # which a replay does not call
    torch.testing.assert_close(answers(player, 20), answers(eager, 20))


def test_weights_that_are_replaced_take_effect_but_not_in_a_copy_of_the_player(tmp_path):
    player = stampede.load_policy(policy_file(tmp_path))
    before = answers(player, 2 * FIRST)
    copied = copy.deepcopy(player)
    for parameter in player.policy.parameters():
        parameter.data = parameter.data * 2
    assert answers(player, 1)[0].value != before[0].value
    torch.testing.assert_close(answers(copied, 2 * FIRST), before)


def test_a_hook_on_a_team_s_policy_is_called_at_every_step(tmp_path):
    team, calls = stampede.load_policy(policy_file(tmp_path, env="Relay")), []
    team.policy.observations.register_forward_hook(lambda *_: calls.append(None))
    observations = Relay().reset(seed=0)[0]
    for _ in range(2 * FIRST):
        team.act(observations)
    assert len(calls) == 2 * FIRST


def test_a_graph_that_has_frozen_a_value_is_dropped(tmp_path):
    player, factors = stampede.load_policy(policy_file(tmp_path)), iter(range(1, 100))
    player._decider._decider.as_returns = [lambda value, _: torch.ones_like(value) * next(factors)]
    assert np.diff([answer.value for answer in answers(player, 2 * FIRST)]).min() > 0

from unittest import mock

import numpy as np
import pytest
from gymnasium import spaces

from stampede.envs.config import EnvConfig
from stampede.envs.source import EnvSource
from stampede.envs.spaces.spec_json import spec_from_json, spec_to_json
from stampede.envs.vector import Envs
from stampede.errors import BadInput, RunFailure
from stampede.service.dashboard.introduction import introduction
from tests.envs import Constant, Relay
from tests.harness import ended_episodes, plan_for


def relay(critic="own", count=1, frame_stack=1, **kwargs):
    source = EnvSource(EnvConfig(factory="tests.envs:Relay", kwargs=kwargs, frame_stack=frame_stack))
    return Envs(source, source.probe().with_critic(critic), count, 0, "a test")


def play(envs, steps):
    """[lane, time, ...] of everything, with each agent choosing the action that pays."""
    rows = [envs.obs | envs.step(envs.obs["agent"]) for _ in range(steps)]
    return {key: np.stack([row[key] for row in rows], 1) for key in rows[0]}


def test_each_agent_has_a_lane_that_is_final_while_it_is_away():
    rows = play(relay(count=2), 7)
    for lanes in (slice(0, 3), slice(3, 6)):
        early, steady, late = (
            {key: column[lanes][agent].tolist() for key, column in rows.items()} for agent in range(3)
        )
        assert early["final"] == [0, 0, 1, 1, 1, 1, 0]
        assert steady["final"] == [0, 0, 0, 0, 1, 1, 0]
        assert late["final"] == [1, 0, 0, 0, 0, 1, 1]
        assert (early["terminated"], early["truncated"]) == ([0, 1, 0, 0, 0, 0, 0], [0] * 7)
        assert (steady["terminated"], steady["truncated"]) == ([0] * 7, [0, 0, 0, 1, 0, 0, 0])
        assert steady["observation"][4] == [4]  # to bootstrap from
        assert late["step"] == [0, 0, 1, 2, 3, 4, 0]
    assert (rows["reward"] == ~rows["final"]).all()


def test_an_episode_ends_with_its_last_agent_and_has_each_one_s_return():
    envs = relay()
    play(envs, 4)
    assert ended_episodes(envs) == []
    play(envs, 7)
    assert [(e.scores, e.score, e.length) for e in ended_episodes(envs)] == [([2, 4, 4], 10, 5)]
    assert envs.take_totals()["train/return"] == (20, 2)


def test_a_late_agent_s_frames_begin_with_its_own_first():
    assert play(relay(frame_stack=2), 3)["observation"][2, 1:, :, 0].tolist() == [[1, 1], [1, 2]]


def test_every_lane_holds_what_a_centralised_critic_sees():
    assert play(relay("state"), 3)["state"].tolist() == [[[0, 2], [10, 3], [20, 2]]] * 3
    rows = play(relay("observations"), 5)
    for place in range(3):
        assert (rows[f"state.{place}"] == rows["observation"][place]).all()


def test_all_observations_stand_in_for_a_state_that_the_team_lacks():
    rows = play(relay("state", fault="stateless"), 5)
    assert (rows["state.2"] == rows["observation"][2]).all()
    plan = plan_for("mappo-spread", "Relay", {"fault": "stateless"})
    assert any("The team has no state()" in line for line in introduction(plan, 0, None))


def test_a_misshapen_state_is_blamed_on_no_agent(monkeypatch):
    envs = relay("state")
    monkeypatch.setattr(Relay, "state", lambda self: np.zeros(77, np.float32))
    with pytest.raises(RunFailure, match=r"state.*77") as caught:
        play(envs, 1)
    assert "early" not in str(caught.value)


def test_a_state_that_fails_is_refused_with_its_error():
    with pytest.raises(BadInput, match=r"needs the environment's state\(\).*ZeroDivisionError"):
        relay("state", fault="broken state")


def test_a_gymnasium_wrapper_is_refused_for_a_team():
    config = EnvConfig(factory="tests.envs:Relay", wrappers=["gymnasium.wrappers:RecordEpisodeStatistics"])
    with pytest.raises(BadInput, match=r"RecordEpisodeStatistics is for one agent, but the environment is a team"):
        EnvSource(config).probe()


def test_without_mpe2_the_extra_is_named(monkeypatch):
    monkeypatch.setattr("importlib.import_module", mock.Mock(side_effect=ModuleNotFoundError(name="mpe2")))
    with pytest.raises(BadInput, match=r"stampede-rl\[teams\]"):
        EnvSource(EnvConfig(factory="mpe2.simple_spread_v4:parallel_env"))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("vanishes", "for early, at step 2 .* without being terminated or truncated"),
        ("unpaid", "for steady, at step 1 .* reward is missing"),
        ("unseen", "for steady, at step 4 .* last observation"),
        ("paid late", "for early, at step 3 .* paid without having acted"),
        ("lingers", "for early, at step 3 .* Take it out of `agents`"),
        ("nan", "for late, at step 3 .* reward is NaN"),
    ],
)
def test_a_step_that_must_not_be_learnt_from_names_its_agent(fault, message):
    with pytest.raises(RunFailure, match=message):
        play(relay(fault=fault), 5)


def test_lanes_keep_their_agents_when_another_copy_lists_them_in_another_order(monkeypatch):
    source = EnvSource(EnvConfig(factory="tests.envs:Relay"))
    spec, shuffled = source.probe(), Relay()
    shuffled.possible_agents.reverse()
    monkeypatch.setattr(source, "_single", lambda: shuffled)
    assert Envs(source, spec, 1, 0, "a test").state["final"].tolist() == [False, False, True]
    shuffled.possible_agents.pop()
    with pytest.raises(BadInput, match="One copy of the environment has the agents"):
        Envs(source, spec, 1, 0, "a test")


def test_an_agent_that_stays_listed_and_stays_terminated_is_absent():
    np.testing.assert_equal(*(play(relay(fault=fault), 7)["final"] for fault in ("stays dead", None)))


@pytest.mark.parametrize("state", [np.arange(90, dtype=np.uint8).reshape(5, 18), list(range(90))])
def test_a_state_without_a_space_is_a_vector_of_numbers(monkeypatch, state):
    monkeypatch.setattr(Relay, "state", lambda self: state)
    monkeypatch.setattr(Relay, "state_space", lambda self: None)
    np.testing.assert_array_equal(relay("state").obs["state"][0], np.arange(90, dtype=np.float32), strict=True)


@pytest.mark.parametrize(
    ("state", "space", "cause"),
    [
        (lambda self: self.bord, None, "AttributeError: .* 'bord'"),
        (lambda self: 1 / 0, Relay.state_space, "ZeroDivisionError"),
        (lambda self: None, None, "returned None"),
        (np.zeros(3), None, "not callable"),
        (lambda self: [], None, r"returned \[\]"),
        (lambda self: {("red", 0): 1}, spaces.Dict({("red", 0): spaces.Discrete(2)}), "must be a str or an int"),
        (lambda self: {"a": 1}, None, "TypeError: .*dict"),
        (lambda self: "a", spaces.Text(3), "state is a Text space"),
    ],
)
def test_a_state_that_cannot_be_had_only_stops_a_critic_that_asks_for_it(monkeypatch, state, space, cause):
    monkeypatch.setattr(Relay, "state", state)
    monkeypatch.setattr(Relay, "state_space", space)
    spec = EnvSource(EnvConfig(factory="tests.envs:Relay")).probe().with_critic("observations")
    assert spec_from_json(spec_to_json(spec)) == spec
    with pytest.raises(BadInput, match=cause):
        spec.with_critic("state")


def test_a_team_of_nobody_is_refused(monkeypatch):
    monkeypatch.setenv("RELAY_ORDER", "")
    with pytest.raises(BadInput, match="has no agents"):
        relay()


def test_a_fault_in_the_reset_after_an_episode_is_called_that(monkeypatch):
    envs = relay()
    monkeypatch.setattr(Relay, "reset", lambda self: ({}, {}))
    with pytest.raises(RunFailure, match="at reset: no agent plays"):
        play(envs, 6)


def test_a_gymnasium_environment_that_lists_agents_is_no_team(monkeypatch):
    monkeypatch.setattr(Constant, "possible_agents", ["me"], raising=False)
    assert EnvSource(EnvConfig(factory="tests.envs:Constant")).probe().team is None


class Tally(Relay):
    def step(self, actions):
        return *super().step(actions)[:4], {agent: {"time": self.time} for agent in actions}


def test_the_info_of_an_episode_is_that_of_its_last_step_and_not_of_agents_who_left_before():
    source = EnvSource(EnvConfig(factory=f"{__name__}:Tally"))
    play(envs := Envs(source, source.probe(), 1, 0, "a test"), 5)
    assert [episode.info for episode in ended_episodes(envs)] == [{"time": 5}]

"""Turn-based games: an agent's step lasts from its move to its next turn."""

import numpy as np
import pytest
from pettingzoo.utils.conversions import turn_based_aec_to_parallel

from stampede.envs.config import EnvConfig
from stampede.envs.single.team import probe_team
from stampede.envs.source import EnvSource
from stampede.envs.vector import Envs
from stampede.errors import BadInput, RunFailure
from tests.games import Nim
from tests.harness import collector_for, mean_of, plan_for

# For each agent's moves in `Script`: what it saw, its step, the reward up to its next turn, and how its episode ended.
STEPS = [
    [(0, 0, 1 + 2 + 4, False, False), (3, 1, 8, False, False), (4, 2, 16, False, True)],
    [(1, 0, 2, False, False), (2, 1, 4 + 8, True, False)],
    [],
]
KEYS = ("observation", "step", "reward", "terminated", "truncated")


def steps_of(rows, own):
    played = own & ~rows["final"]
    return list(zip(*(rows[key][played].ravel().tolist() for key in KEYS), strict=True))


@pytest.mark.parametrize("processes", [False, True])
def test_a_step_has_the_rewards_up_to_the_agent_s_next_turn(processes):
    plan = plan_for("dqn", env__factory="tests.games:Script", actors__envs=2, actors__processes=processes)
    collector = collector_for(plan)
    try:
        chunk, totals = collector.collect(), collector.take_totals()
    finally:
        collector.close()
    for lane in range(6):
        steps, expected = steps_of(chunk.rows, chunk.lanes == lane), STEPS[lane % 3]
        assert steps == (expected * 20)[: len(steps)]
    assert chunk.steps > 30
    assert chunk.rows["observation"][(chunk.lanes == 0) & chunk.rows["final"]][0] == 5  # to bootstrap from
    # What is paid before an agent's first move counts too, though it belongs to no step.
    assert [mean_of(f"train/agent_return/{agent}", totals) for agent in "abc"] == [31, 15, 31]
    assert mean_of("train/length", totals) == 5


def test_in_a_rollout_each_move_is_followed_by_what_the_same_agent_sees_next():
    collector = collector_for(plan_for("ppo-cartpole", env__factory="tests.games:Script", env__frame_stack=2))
    for _ in range(3):
        rows = collector.collect().rows
        seen, agent, played = rows["observation"][1:, :, 0], rows["agent"], ~rows["final"]
        moves = zip(agent[:-1][played], seen[:-1][played], seen[1:][played], rows["reward"][played], strict=True)
        assert set(moves) == {(0, 0, 3, 7), (0, 3, 4, 8), (0, 4, 5, 16), (1, 1, 2, 2), (1, 2, 4, 12)}
        assert (agent[1:] == agent[:-1])[played].all()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("never clears", r"for b, at step 2 .* last\(\) pays it 3, but its `rewards` since its latest turn sum to 2"),
        ("stays", "for b, at step 4 .* must call _was_dead_step"),
        ("vanishes", "for b, at step 5 .* without a last turn"),
    ],
)
def test_a_game_that_breaks_pettingzoo_s_rules_is_stopped_with_the_cause(fault, message):
    source = EnvSource(EnvConfig(factory="tests.games:Script", kwargs={"fault": fault}))
    envs = Envs(source, source.probe(), 1, 0, "a test")
    with pytest.raises(RunFailure, match=message):
        for _ in range(5):
            envs.step(np.zeros(3, int))


@pytest.mark.filterwarnings("ignore:.*render_mode")
def test_a_game_in_a_parallel_wrapper_is_refused():
    game = Nim()
    game.metadata = {"is_parallelizable": False}
    with pytest.raises(BadInput, match="Give the game itself"):
        probe_team(turn_based_aec_to_parallel(game), "nim", 1)


@pytest.mark.parametrize("setting", [{"actors__overlap": True}, {"actors__chunk": 2}])
def test_settings_that_turns_rule_out_are_refused(setting):
    with pytest.raises(BadInput, match="turn-based game"):
        plan_for("ppo-cartpole", env__factory="tests.games:Nim", **setting)

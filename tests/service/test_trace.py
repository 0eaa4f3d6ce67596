"""`stampede eval --trace`."""

import csv
import itertools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import stampede
from stampede.errors import BadInput
from stampede.policies.weights import Weights
from stampede.service.config.load import to_yaml
from stampede.service.files.folder import RunFolder
from stampede.service.files.policy_file import PolicyFile
from tests.harness import plan_for, saved_run
from tests.jobs import jobs_task

TEXTS = {
    "=HYPERLINK(1)": "'=HYPERLINK(1)",
    " +cmd": "' +cmd",
    "-2+3": "'-2+3",
    "@SUM(A1)": "'@SUM(A1)",
    "007": "'007",
    "1/2": "'1/2",
    'Zürich, "old"\ntown': 'Zürich, "old"\ntown',
    "player_1": "player_1",
    "true north": "true north",
} | {
    text: f"'{text}"
    for text in ("TRUE", " false", "Jan 5", "MAR1", "5 PM", "$5", "5 €", "(5)", "#N/A", "'a_b", "=a_1", "1. März")
}


class Depot(gym.Env):
    """It reuses its info, which echoes the action. Episodes have random lengths."""

    observation_space = spaces.Dict(
        stock=spaces.Box(-9, 9, (2,)), day=spaces.Discrete(9), camera=spaces.Box(0, 255, (40, 40), np.uint8)
    )
    action_space = spaces.Dict(truck=spaces.Discrete(3, start=1), load=spaces.Box(-2, -1, ()))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.day, self.days, self.info = 0, self.np_random.integers(2, 8), {}
        return self.observe(), {}

    def step(self, action):
        self.day += 1
        self.info |= {"sent": {"truck": action["truck"]}, "notes": list(TEXTS), "pair": np.float32([0.1, -self.day])}
        self.info |= {"late": True} if self.day == 2 else {}
        return self.observe(), -0.1 * self.day, self.day == self.days, False, self.info

    def observe(self):
        return {"stock": np.float32([0.3, -self.day]), "day": self.day, "camera": np.zeros((40, 40), np.uint8)}


def traced(folder, episodes, **options):
    score = stampede.evaluate(folder, episodes, trace=folder / "trace.csv", **options)
    with (folder / "trace.csv").open(encoding="utf-8-sig", newline="") as file:
        return score, list(csv.DictReader(file))


def returns_in(rows):
    return np.bincount([int(row["episode"]) for row in rows], [float(row["reward"]) for row in rows])


@pytest.mark.parametrize("processes", [False, True])
def test_every_step_of_the_scored_episodes_is_written_by_name_and_text_stays_text(tmp_path, caplog, processes):
    saved_run(tmp_path, "ppo-cartpole", env__factory=f"{__name__}:Depot")
    config = tmp_path / "config.yaml"
    config.write_text(config.read_text().replace("processes: false", f"processes: {processes}"))
    score, rows = traced(tmp_path, 5, overrides={"eval.envs": 2})
    assert returns_in(rows) == pytest.approx(score.returns) and len(rows) == 5 * score.length_mean
    assert [name for name in rows[0] if "notes" not in name] == [
        *("episode", "step", "observation.day", "observation.stock.0", "observation.stock.1"),
        *("action.load", "action.truck", "reward", "terminated", "truncated"),
        *("info/sent/truck", "info/pair.0", "info/pair.1", "info/late"),
    ]
    for row, following in zip(rows, [*rows[1:], {"step": "0"}], strict=True):
        step = int(row["step"])
        assert (row["observation.day"], row["observation.stock.0"]) == (str(step), "0.3")
        assert (row["info/pair.1"], row["info/late"]) == (f"{-step - 1.0}", "1" if step else "")
        assert row["action.truck"] == row["info/sent/truck"] and -2 <= float(row["action.load"]) <= -1
        assert row["terminated"] == str(int(following["step"] == "0"))
        assert [row[f"info/notes.{place}"] for place in range(len(TEXTS))] == list(TEXTS.values())
    assert "leaves out arrays of over 1,000 numbers: observation.camera" in caplog.text


@pytest.mark.parametrize(
    ("preset", "settings"),
    [
        ("ppo-cartpole", {"env__frame_stack": 2}),
        ("ppo-cartpole", {"env__vector_factory": "stampede.envs.batched.classic:CartPole"}),
        ("ppo-cartpole", {"env__factory": "tests.games:Unequal"}),
    ],
)
def test_a_trace_changes_no_score_and_adds_up_to_it(tmp_path, preset, settings):
    plan = plan_for(preset, **settings)
    folder = RunFolder(tmp_path)
    folder.write("config.yaml", to_yaml(plan.config).encode())
    PolicyFile(Weights.of(plan.policy, 0, updates=1), plan.spec).write(folder, "latest")
    score, rows = traced(tmp_path, 3)
    assert score == stampede.evaluate(tmp_path, 3) and returns_in(rows) == pytest.approx(score.returns)


def test_the_padding_of_a_sequence_is_left_empty(tmp_path):
    saved_run(tmp_path, "ppo", **jobs_task())
    cells = [
        (row[f"observation.present.{place}"], bool(row[f"observation.rows.{place}.1"]))
        for row in traced(tmp_path, 2)[1]
        for place in range(6)
    ]
    assert set(cells) == {("1", True), ("0", False)}


def test_a_game_s_moves_are_in_the_order_of_play(tmp_path):
    saved_run(tmp_path, "ppo-self-play", env__factory="tests.games:Nim")
    score, rows = traced(tmp_path, 4, against="random")
    assert returns_in([row for row in rows if row["by_opponent"] == "0"]).tolist() == score.returns
    for row, following in itertools.pairwise(rows):
        left = int(row["observation.observation"]) - int(row["action"])
        assert not left or (left == int(following["observation.observation"]) and row["agent"] != following["agent"])


def test_what_is_paid_before_an_agent_s_first_move_is_in_no_row(tmp_path):
    saved_run(tmp_path, "ppo-self-play", env__factory="tests.games:Script")
    score, rows = traced(tmp_path, 1, against="random")
    paid = {agent: sum(float(row["reward"]) for row in rows if row["agent"] == agent) for agent in "abc"}
    assert paid == {"a": score.returns[0], "b": 2 + 4 + 8, "c": 0}  # b also gets 1 for a's first move


def test_a_wrong_name_and_too_long_a_trace_are_refused(tmp_path, monkeypatch):
    saved_run(tmp_path, "ppo-cartpole")
    with pytest.raises(BadInput, match=r"must end in \.csv"):
        stampede.evaluate(tmp_path, trace=tmp_path / "config.yaml")
    monkeypatch.setattr("stampede.actors.trace.MOST_ROWS", 20)
    with pytest.raises(BadInput, match="Play fewer episodes"):
        traced(tmp_path, 10)
    assert not (tmp_path / "trace.csv").exists()

"""Games are judged against opponents. In `Nim`, right play wins from the first seat, whoever has the second."""

import csv
import json
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

import stampede
from stampede.actors.config import EvalConfig
from stampede.actors.matches import rating_from
from stampede.errors import BadInput
from stampede.service.cli import app
from stampede.service.config.schema import CheckpointConfig
from stampede.service.files.checkpoint_manager import CheckpointManager
from stampede.service.files.folder import RunFolder
from stampede.service.objective import Objective, Result
from tests.games import Count, Nim
from tests.harness import LocalRun, logged, plan_for, saved_run, train_briefly

NIM = {"env__factory": "tests.games:Nim", "actors__envs": 16, "learner__batch_size": 128, "optimizer__lr": 0.01}


@pytest.fixture(scope="module")
def nim(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nim")
    settings = {"run__steps": 12_000, "eval__every_steps": 3000, "eval__episodes": 100, "eval__envs": 50}
    train_briefly(folder, "ppo-self-play", None, **NIM, **settings, algorithm__entropy_end=0, run__lockstep=True)
    return folder


def test_self_play_finds_the_right_moves(nim):
    player, game = stampede.load_policy(nim), Nim()
    for game.stones in (1, 2, 4, 5, 7, 8):
        assert player.act({"first": game.observe("first")}) == {"first": game.stones % 3}


def test_eval_plays_both_seats(nim):
    result = CliRunner().invoke(app, ["eval", str(nim), "--against", "random", "--json", "--episodes", "200"])
    score = json.loads(result.stdout)
    assert score["returns"][::2] == [1] * 100 and set(score["returns"][1::2]) == {-1, 1}
    assert score["agent_returns"]["first"] == 1 > score["agent_returns"]["second"] > 0
    assert (score["win_rate"], score["draw_rate"]) == (score["returns"].count(1) / 200, 0)
    assert score["loss_rate"] == score["returns"].count(-1) / 200
    assert stampede.evaluate(nim, 200).win_rate == score["win_rate"]  # a game's run is never scored against nobody
    assert "Against random play" in CliRunner().invoke(app, ["eval", str(nim)]).stdout


def test_against_another_run_the_stronger_wins_and_itself_draws_level(nim, tmp_path):
    settings = NIM | {"env__kwargs": {"order": "second first"}, "optimizer__lr": 1e-6, "model__agents": "separate"}
    saved_run(tmp_path, "ppo-self-play", **settings)
    assert stampede.evaluate(nim, against=nim).win_rate == pytest.approx(0.5, abs=0.05)
    assert stampede.evaluate(nim, against=tmp_path).win_rate > 0.8
    assert stampede.evaluate(tmp_path, against=nim).win_rate < 0.2


def moves_of(run, other, episodes, **options):
    """The rows of each game of a match."""
    stampede.evaluate(run, episodes, against=other, trace=run / "match.csv", **options)
    rows = list(csv.DictReader((run / "match.csv").read_text().splitlines()))
    return [[row for row in rows if row["episode"] == str(episode)] for episode in range(episodes)]


def is_best_move(run, row, observation):
    return stampede.load_policy(run).act({row["agent"]: observation})[row["agent"]] == int(row["action"])


@pytest.mark.parametrize("preset", ["ppo-self-play", "dqn"])
def test_without_chance_each_random_opening_is_played_from_both_seats_and_then_with_best_moves(tmp_path, preset):
    runs = [tmp_path / "own", tmp_path / "other"]
    for seed, run in enumerate(runs):
        saved_run(run, preset, env__factory="tests.games:Count", seed=seed)
    games = moves_of(*runs, 20, overrides={"eval.envs": 3})
    openings = [(game[0]["action"], game[1]["action"]) for game in games]
    assert openings[::2] == openings[1::2] and len(set(openings)) > 6
    assert [game[0]["by_opponent"] for game in games] == ["0", "1"] * 10
    assert openings == [(game[0]["action"], game[1]["action"]) for game in moves_of(*runs[::-1], 20)]
    for move, row in (each for game in games[:4] for each in enumerate(game[2:], 2)):
        assert is_best_move(runs[int(row["by_opponent"])], row, np.float32([move]))


def test_a_game_with_chance_has_only_best_moves(tmp_path):
    saved_run(tmp_path, "ppo-self-play", **NIM, env__kwargs={"stones": [7, 8]})
    for row in (row for game in moves_of(tmp_path, tmp_path, 6) for row in game):
        game = Nim()
        game.stones = int(row["observation.observation"])
        assert is_best_move(tmp_path, row, game.observe(row["agent"]))


def test_an_agent_s_only_move_is_its_own(tmp_path):
    saved_run(tmp_path, "ppo-self-play", env__factory="tests.games:Count", env__kwargs={"rounds": 1})
    for game in moves_of(tmp_path, tmp_path, 4):
        assert all(is_best_move(tmp_path, row, np.float32([move])) for move, row in enumerate(game))


def test_the_video_is_of_the_match(tmp_path):
    pytest.importorskip("imageio_ffmpeg")
    runs = [tmp_path / "own", tmp_path / "other"]
    for seed, run in enumerate(runs):
        saved_run(run, "ppo-self-play", env__factory="tests.games:Count", seed=seed)
    Count.games.clear()
    (game,) = moves_of(*runs, 1, video=tmp_path / "match.mp4")
    assert [moves for filmed, moves in Count.games if filmed] == [[int(row["action"]) for row in game]]


@pytest.mark.parametrize(
    ("game", "key", "action"), [("Cards", "env.kwargs.most", "action"), ("BlindCards", "env.max_rows", None)]
)
def test_an_opponent_gets_the_rows_of_the_game_that_is_played(tmp_path, game, key, action):
    settings = {"env.factory": f"tests.games:{game}", "model.sets": [{"rows": "observation", "action": action}]}
    for rows in (4, 6):
        saved_run(tmp_path / str(rows), "ppo-self-play", **settings, **{key: rows})
    for own, other, overrides in (("4", "4", {key: 8}), ("4", "6", {}), ("6", "4", {})):
        score = stampede.evaluate(tmp_path / own, 20, against=tmp_path / other, overrides=overrides)
        assert 0 < score.win_rate < 1


def test_the_rating_picks_the_best_and_keeps_its_scale_on_a_resume(nim, tmp_path):
    ratings = logged(nim, "eval/rating")
    assert len(ratings) == len(logged(nim, "eval/win_rate")) > 1 and ratings[-1] > 200
    rungs = len(list(nim.glob("checkpoints/policy-rung-*")))
    shutil.copytree(nim, folder := tmp_path / "copy")
    summary = stampede.resume(folder, {"run.steps": 13_000})
    assert summary.objective == "rating" and summary.best.objective in logged(folder, "eval/rating")
    last = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])
    assert sum(key.startswith("eval/win_rate_against/") for key in last) == min(2, rungs) > 0
    assert last["eval/rating"] == pytest.approx(ratings[-1], abs=100)


def test_the_best_policy_stands_in_for_a_damaged_ladder(nim, tmp_path):
    shutil.copytree(nim, folder := tmp_path / "copy")
    (folder / "checkpoints" / "policy-rung-1.safetensors").write_bytes(b"broken")
    best = json.loads((folder / "summary.json").read_text())["best"]
    stampede.resume(folder, {"run.steps": 13_000})
    assert logged(folder, f"eval/win_rate_against/step_{best['env_steps']}")[-1] == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("true", [-200, 150, 700])
def test_a_rating_and_its_error_are_those_of_elo_s_model(true):
    rng, opponents = np.random.default_rng(0), [0, 400, 550]
    trials = (
        [(other, 1.0 * (rng.random(400) < 1 / (1 + 10 ** ((other - true) / 400)))) for other in opponents]
        for _ in range(200)
    )
    ratings, errors = np.array(list(map(rating_from, trials))).T
    assert ratings.mean() == pytest.approx(true, abs=10) and errors.mean() == pytest.approx(ratings.std(), rel=0.15)
    assert 1000 < rating_from([(0, np.ones(400))])[0] < 1500


def test_of_two_near_ratings_the_later_is_best_but_a_slow_decline_is_not_followed(tmp_path):
    run = LocalRun(plan_for("ppo-self-play", **NIM))
    manager = CheckpointManager(
        RunFolder(tmp_path), CheckpointConfig(), run.plan.spec, Objective(EvalConfig(objective="rating"))
    )
    taken = [manager.save_if_best(run.save(), Result(rating, 0, bar=rating - 30)) for rating in (500, 480, 460, 475)]
    manager.close(10)
    assert taken == [True, True, False, True]


def test_the_rating_of_a_policy_that_breaks_a_limit_sets_no_bar_for_those_that_keep_it(tmp_path):
    run = LocalRun(plan_for("ppo-self-play", **NIM))
    manager = CheckpointManager(
        RunFolder(tmp_path), CheckpointConfig(), run.plan.spec, Objective(EvalConfig(objective="rating"))
    )
    results = [(600, {"pairs": 1.0}), (100, {}), (500, {}), (900, {"pairs": 0.1}), (480, {}), (400, {})]
    taken = [manager.save_if_best(run.save(), Result(r, 0, bar=r - 40, excess=excess)) for r, excess in results]
    manager.close(10)
    assert taken == [True, True, True, False, True, False]


@pytest.mark.parametrize(
    ("game", "given", "objective"),
    [
        ("Nim", {}, "rating"),
        ("Nim", {"eval__objective": "return"}, "return"),
        ("Script", {}, "return"),
        ("Nim", {"env__kwargs": {"pay": [1, 0]}}, "rating"),
        ("Nim", {"env__kwargs": {"pay": [1, 1]}}, "return"),
    ],
)
def test_with_any_preset_a_zero_sum_game_is_rated(tmp_path, game, given, objective):
    summary = train_briefly(tmp_path, "dqn", None, env__factory=f"tests.games:{game}", run__steps=300, **given)
    assert summary.objective == objective and (stampede.evaluate(tmp_path, 2).win_rate is None) == (
        objective == "return"
    )


def test_a_limit_in_a_game_is_on_the_policy_s_play_in_every_seat(tmp_path):
    settings = NIM | {"run__steps": 15_000, "constraints__pairs": 0.1, "run__lockstep": True}
    summary = train_briefly(tmp_path, "ppo-self-play", None, **settings, eval__episodes=20)
    score = stampede.evaluate(tmp_path, 20, trace=tmp_path / "match.csv")
    assert summary.best.costs == score.costs == {"pairs": 0} and logged(tmp_path, "train/cost/pairs")[0] > 1
    assert (tmp_path / "match.csv").read_text().count("\n") == 1 + 20 * score.length_mean


def test_an_opponent_must_fit(nim, tmp_path):
    saved_run(tmp_path, "ppo-cartpole")
    with pytest.raises(BadInput, match="plays another game"):
        stampede.evaluate(nim, against=tmp_path)
    with pytest.raises(BadInput, match="two agents or more"):
        stampede.evaluate(tmp_path, against="random")
    with pytest.raises(BadInput, match="randm"):
        stampede.evaluate(nim, against="randm")
    with pytest.raises(BadInput, match="two agents or more"):
        plan_for("ppo-cartpole", eval__objective="rating")


def test_a_player_remembers_each_agent_s_earlier_turns(tmp_path):
    saved_run(tmp_path, "ppo-self-play", **NIM, env__frame_stack=2)
    team, game = stampede.load_policy(tmp_path), Nim()
    for agent, game.stones in (("first", 8), ("second", 7), ("first", 5)):
        team.act({agent: game.observe(agent)})
    assert team._players["first"]._obs["observation.observation"].tolist() == [[8, 5]]

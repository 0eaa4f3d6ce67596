import gc
from types import SimpleNamespace

import imageio_ffmpeg
import numpy as np
import pytest

from stampede.actors.report import Effort, Report
from stampede.actors.score import Score
from stampede.errors import BadInput
from stampede.learner.saved import Counters
from stampede.learner.worker import Progress
from stampede.service.api import evaluate
from stampede.service.dashboard.aggregator import MetricsAggregator
from stampede.service.dashboard.bottleneck import name_bottleneck
from stampede.service.dashboard.curve import Curve, panels_for, smoothed
from stampede.service.dashboard.display import Display
from stampede.service.dashboard.monitor import Monitor
from stampede.service.files.async_writer import AsyncWriter
from stampede.service.files.folder import RunFolder
from stampede.service.files.metrics_file import MetricsFile
from stampede.service.objective import Result
from tests.harness import plan_for, saved_run
from tests.logs import clean_log, saved


def monitor_for(tmp_path, *args, **overrides):
    plan = plan_for(*args, wandb__mode="disabled", **overrides)
    monitor = Monitor(plan, "id", RunFolder(tmp_path), AsyncWriter(), Display(), Counters(), began=0)
    monitor.training_began()
    return monitor


def progress(updates, seconds=1, waited=0, **metrics):
    return Progress(Report(Effort(seconds, waited, 0), metrics), Counters(updates=updates))


def test_values_that_no_return_could_reach_are_warned_of_once(tmp_path, capsys):
    monitor = monitor_for(tmp_path, "cql-pendulum", dataset__path=saved(tmp_path, clean_log()))  # rewards up to 11
    for updates, q in enumerate([-1100, 3000, -4000, 1e9]):
        monitor.add_learner(progress(updates, q=q))
    (line,) = capsys.readouterr().out.splitlines()
    assert line.startswith("Warning: Q on the data is -4,000 at update 2")


def test_waiting_is_weighed_by_time_and_the_sentence_comes_when_the_limit_moves(tmp_path, capsys):
    monitor = monitor_for(tmp_path)
    for updates, (learner, actors) in enumerate([(0, 27), (0, 24), (27, 0)], 1):
        monitor.add_learner(progress(updates, 30, learner))
        monitor.add_actor(Report(Effort(29, actors, 0), {}))
        monitor.add_actor(Report(Effort(1, 0, 0), {}))
        monitor.log(0)
    monitor.close(monitor.write_summary("finished", "", None), patience=60)  # it writes in the background
    assert [row["waiting/actors"] for row in MetricsFile(RunFolder(tmp_path)).tail()] == [0.9, 0.8, 0]
    said = [line.partition(":")[0] for line in capsys.readouterr().out.splitlines() if "limit" in line]
    assert said == ["The learner limits this run", "The actors limit this run"]


def test_roles_that_wait_for_each_other_are_named_once_though_their_shares_change(tmp_path, capsys):
    monitor = monitor_for(tmp_path)
    for updates, waited in enumerate([15, 18, 21], 1):
        monitor.add_learner(progress(updates, 30, waited))
        monitor.add_actor(Report(Effort(30, waited, 0), {}))
        monitor.log(0)
    monitor.close(monitor.write_summary("finished", "", None), patience=60)
    assert capsys.readouterr().out.count("wait for each other") == 1


@pytest.mark.parametrize(
    ("preset", "actors", "learner", "replay", "advice"),
    [
        ("dqn-cartpole", 0.8, 0.05, 0.9, "replay.samples_per_insert"),
        ("ppo-cartpole", 0.8, 0.2, 0.9, "algorithm.epochs"),
        ("dqn-cartpole", 0.02, 0.04, 0.9, "it is 96% busy"),
        ("dqn-cartpole", 0.05, 0.7, 0.9, "actors.count"),
        ("dqn-cartpole", 0.6, 0.6, 0.1, "replay.mirror=true"),
        ("ppo-cartpole", 0.5, 0.5, 0.9, "algorithm.max_lag=1"),
    ],
)
def test_the_sentence_names_the_setting_to_change(preset, actors, learner, replay, advice):
    assert advice in name_bottleneck(plan_for(preset), {"actors": actors, "learner": learner, "replay": replay})


def test_a_long_curve_is_thinned_evenly():
    curve = Curve("costs $5 or $\\nonsense", "env_steps")
    for steps in range(50_000):
        curve.add({"env_steps": steps, "train/return": 0})
    gaps = np.diff([steps for steps, _ in curve._points["train/return"]])
    assert len(gaps) < 4000 and gaps.max() < gaps.sum() / 500
    assert curve.png().startswith(b"\x89PNG")


def test_a_redrawn_curve_shows_the_new_points_and_leaves_no_figure_behind():
    curve = Curve("CartPole", "env_steps")
    empty = curve.png()
    curve.add({"env_steps": 100, "eval/return": 5})
    gc.collect()
    assert curve.png() != empty
    assert gc.collect() < 1000  # a figure is thousands of objects


@pytest.mark.parametrize(("preset", "size"), [("ppo-pendulum", (500, 500)), ("dqn-atari", (84, 84))])
def test_a_video_has_a_moving_picture_for_each_step(tmp_path, preset, size):
    saved_run(tmp_path, preset, eval__max_steps=30, replay__capacity=1000, replay__samples_per_insert=0.5)
    evaluate(tmp_path, episodes=1, video=tmp_path / "-a film.mp4")
    about, *frames = imageio_ffmpeg.read_frames(tmp_path / "-a film.mp4")
    assert (about["size"], len(frames)) == (size, 31)
    assert frames[0] != frames[-1]


def test_the_first_evaluation_with_cut_episodes_is_pointed_out(tmp_path, capsys):
    monitor = monitor_for(tmp_path)
    for cut in (0, 3, 5):
        monitor.add_evaluation(Score(1, 0, 9, 8, cut, {}), plan_for().learner.initial, Result(1, 1), None)
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "episodes" in line]
    assert line.startswith("Warning: 3 of an evaluation's 8 episodes did not end by eval.max_steps")


def test_an_environment_without_pictures_is_named(tmp_path):
    saved_run(tmp_path, "dqn-cartpole", "Echo")
    with pytest.raises(BadInput, match="render_mode"):
        evaluate(tmp_path, video=tmp_path / "film.mp4")


@pytest.mark.parametrize(("steps", "line"), [(0, "5 updates"), (8, "8 steps  5 updates  0 steps/s")])
def test_a_run_that_learns_from_data_alone_shows_no_steps(capsys, steps, line):
    Display().show({"seconds": 1, "env_steps": steps, "updates": 5, "steps_per_second": 0}, 0)
    assert capsys.readouterr().out == f"     1 s  {line}\n"


def test_an_evaluation_is_drawn_at_the_steps_of_its_policy():
    curve = Curve("CartPole", "env_steps")
    curve.add({"env_steps": 900, "eval/policy_steps": 100, "eval/return": 5})
    assert curve._points["eval/return"] == [(100, 5)]


def test_smoothing_calms_noise_and_keeps_a_trend_up_to_its_ends():
    trend = np.arange(1000.0)
    assert smoothed(trend) == pytest.approx(trend)
    assert (smoothed(trend + np.random.default_rng(0).normal(size=1000)) - trend).std() < 0.25


def test_the_objective_and_each_limit_have_a_panel_and_a_place_on_the_line(capsys):
    limits, row = {"fuel $": 20, "late": 0.5}, {"seconds": 1, "env_steps": 8, "updates": 5, "eval/return": 3}
    row |= {"eval/info/done": 0.9, "eval/cost/fuel $": 20.004, "train/cost/fuel $": 7, "train/cost/late": 0.25}
    curve = Curve("depot", "env_steps", panels_for("info/done", limits, estimated=False))
    curve.add(row)
    curve.png()
    drawn = {axes.get_ylabel(): {y for line in axes.lines for y in line.get_ydata()} for axes in curve._axes}
    assert drawn == {"return": {3}, "info/done": {0.9}, "cost/fuel $": {7, 20.004, 20}, "cost/late": {0.25, 0.5}}
    Display().show(row, 0, "info/done", limits)
    assert capsys.readouterr().out.endswith("eval done 0.900  eval fuel $ 20.0040 > 20  train late 0.250 <= 0.5\n")


def test_the_rate_of_slow_environments_is_measured_from_one_arrival_of_their_steps_to_the_next(monkeypatch):
    now = [0]
    monkeypatch.setattr("stampede.service.dashboard.aggregator.time", SimpleNamespace(monotonic=lambda: now[0]))
    aggregator, rates = MetricsAggregator(Counters()), []
    for now[0], steps, mid_chunk in [(2, 0, True), (4, 0, True), (6, 60, True), (8, 60, False)]:
        aggregator.add("actors", Report(Effort(2, 0, 0), {}, mid_chunk=mid_chunk))
        rates.append(aggregator.take(Counters(steps)).get("steps_per_second"))
    assert rates == [None, None, 10, 0]


def test_a_count_that_is_soon_over_leaves_no_line_in_a_log(capsys, monkeypatch):
    (display := Display()).count("reading steps", 200, 5000)
    monkeypatch.setattr("stampede.service.dashboard.display._SECONDS_BETWEEN_LINES", -1)
    display.count("reading steps", 400, 5000)
    assert capsys.readouterr().out == "reading steps: 400 of 5,000\n"

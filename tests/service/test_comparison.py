"""Comparing runs, and the parts of a sweep that need no cluster."""

import dataclasses
import json
import re
from unittest import mock

import matplotlib.image
import pytest

import stampede
from stampede.errors import BadInput
from stampede.service.comparison.groups import curve_of
from stampede.service.comparison.search import Search
from stampede.service.comparison.sweep import Sweep
from stampede.service.config import load
from stampede.service.config.load import Request, load_config, to_yaml
from stampede.service.config.named_code import named_code
from stampede.service.files.folder import RunFolder
from stampede.service.files.trust import check_code
from stampede.service.launchers.on_tune import _EarlyStopping, _Reporter
from stampede.service.training.start import run_request
from tests.envs import Dial
from tests.harness import train_briefly


def stored(folder, scores, preset="ppo-cartpole", **settings):
    folder.mkdir()
    (folder / "config.yaml").write_text(to_yaml(load_config(preset, settings)))
    rows = ({"env_steps": steps + 5, "eval/policy_steps": steps, "eval/return": score} for steps, score in scores)
    (folder / "metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows) + '{"torn')
    return folder


def test_seeds_are_grouped_and_only_the_settings_that_differ_are_listed(tmp_path):
    runs = [
        stored(tmp_path / "slow", [(10, 1), (20, 2)], **{"optimizer.lr": 1e-4, "env.kwargs.note": r"$\oops$"}),
        stored(tmp_path / "a", [(10, 3), (20, 9)]),
        stored(tmp_path / "b", [(12, 4), (20, 11)], seed=1, name="other"),
    ]
    before = (runs[0] / "metrics.jsonl").read_bytes()
    lines = stampede.compare(runs, tmp_path / "curves.png").splitlines()
    assert [re.split(r"\s\s+", line) for line in lines] == [
        ["", "a, ...", "slow"],
        ["seeds", "2", "1"],
        ["last eval/return", "10.0 +- 1.41", "2.00"],
        ["at env_steps", "20", "20"],
        ["env.kwargs.note", "unset", r"$\oops$"],
        ["optimizer.lr", "0.002", "0.0001"],
    ]
    red, green, blue, _ = matplotlib.image.imread(tmp_path / "curves.png").reshape(-1, 4).T
    assert ((red > 0.75) & (red < green) & (green < blue)).mean() > 0.01  # the band of the first group
    assert (runs[0] / "metrics.jsonl").read_bytes() == before
    with pytest.raises(BadInput, match="Did you mean eval/return"):
        stampede.compare(runs, metric="eval/retrun")


def test_each_of_several_metrics_is_drawn_and_listed(tmp_path):
    runs = [stored(tmp_path / "a", [(10, 1), (20, 2)]), stored(tmp_path / "b", [(10, 3)], **{"optimizer.lr": 1e-4})]
    table = stampede.compare(runs, tmp_path / "curves.svg", ["eval/return", "eval/policy_steps"])
    rows = [re.split(r"\s\s+", line) for line in table.splitlines() if line.startswith("last")]
    assert rows == [["last eval/return", "3.00", "2.00"], ["last eval/policy_steps", "10.0", "20.0"]]
    assert re.findall(r"(\S+): the mean", (tmp_path / "curves.svg").read_text()) == ["eval/return", "eval/policy_steps"]
    with pytest.raises(BadInput, match="has logged nothing"):
        stampede.compare(runs, metric=["eval/return", "nothing"])


def test_a_password_neither_shows_nor_parts_the_seeds(tmp_path):
    runs = [stored(tmp_path / word, [(1, 1)], **{"env.kwargs.password": f"FAKEPW{word}"}) for word in ("123", "456")]
    table = stampede.compare([*runs, stored(tmp_path / "none", [(1, 1)])])
    assert "FAKEPW" not in table and "***" in table and "123, ..." in table


def test_empty_text_is_a_value_that_parts_runs(tmp_path):
    runs = [stored(tmp_path / f"run{word}", [(1, 1)], **{"env.kwargs": {"map": word}}) for word in ("", "hard")]
    assert "env.kwargs.map" in stampede.compare(runs)


def test_runs_that_are_no_equal_seeds_are_marked(tmp_path):
    runs = [stored(tmp_path / "whole", [(2000, 9)]), stored(tmp_path / "broken", [(10, 1)])]
    summary = dict.fromkeys(field.name for field in dataclasses.fields(stampede.Summary)) | {"status": "failed"}
    RunFolder(runs[1]).write_json("summary.json", summary)
    assert all(text in stampede.compare(runs) for text in ("1 in 2 runs", "10 to 2,000", "1 failed"))
    assert "failed" not in stampede.compare(str(runs[0]))
    assert "2, 1 with a curve" in stampede.compare([runs[0], stored(tmp_path / "empty", [], seed=1)])


def test_a_curve_follows_the_run_back_to_its_checkpoint(tmp_path):
    run = RunFolder(stored(tmp_path / "run", [(10, 1), (20, 2), (30, 3), (20, 7), (25, 8)]))
    assert curve_of(run, "eval/return", "env_steps").tolist() == [[10, 1], [20, 7], [25, 8]]


@pytest.mark.parametrize(
    ("word", "values"),
    [
        ("optimizer.lr=1e-3,3e-4", ["1e-3", "3e-4"]),
        ("optimizer.lr=[1e-3, null]", ["1e-3", "null"]),
        ("model.hidden=[8,8],[16]", ["[8,8]", "[16]"]),
        ("model.hidden=[[8,8],[16]]", ["[8,8]", "[16]"]),
        ('env.kwargs.code="01",1', ['"01"', "1"]),
        ("env.factory=sim:small,sim:large", ["sim:small", "sim:large"]),
    ],
)
def test_a_grid_s_values_stay_as_they_were_typed(word, values):
    assert [trial[0].partition("=")[2] for trial in Search([word]).trials(load_config("ppo"))] == values


def test_draws_keep_to_their_range_and_type_and_more_samples_only_add_trials():
    def trials(samples):
        search = Search(["algorithm.clip=0.1,0.2"], ["algorithm.epochs=2,9"], ["optimizer.lr=1e-5,1e-1"], samples)
        return search.trials(load_config("ppo"))

    configs = [load_config("ppo", words) for words in trials(20)]
    assert (len(configs), trials(20)[:6]) == (40, trials(3))
    assert all(2 <= each.algorithm.epochs <= 9 and 1e-5 <= each.optimizer.lr <= 0.1 for each in configs)
    assert 10 < sum(each.optimizer.lr < 1e-3 for each in configs) < 30


def test_a_range_of_the_user_s_own_argument_has_the_type_of_its_ends():
    search = Search(uniform=["env.kwargs.days=10,100", "env.kwargs.demand=1.0,2"])
    drawn = [load_config("ppo", words).env.kwargs for words in search.trials(load_config("ppo"))]
    assert {(type(each["days"]), type(each["demand"])) for each in drawn} == {(int, float)}


def test_the_best_config_of_a_warm_started_sweep_trains_as_its_trial_did(tmp_path):
    first = train_briefly(tmp_path / "first", model__activation="tanh").run_dir
    settings = {"env.factory": "tests.envs:Dial", "run.init_from": first, "wandb.mode": "disabled"}
    request = Request.read("dqn", settings | {"run.steps": 200, "replay.warmup": 100, "eval.episodes": 1})
    sweep = Sweep(request, Search(["optimizer.lr=1e-4"]), str(tmp_path / "sweep"), stops_early=False)
    run_request(sweep.runs[0].request)
    assert "Best: optimizer.lr=1e-4" in "".join(sweep.report())
    best, trial = load_config(tmp_path / "sweep" / "best.yaml"), load_config(f"{sweep.runs[0].folder}/config.yaml")
    assert (best.model, best.algorithm) == (trial.model, trial.algorithm)


def test_the_best_config_is_the_one_that_was_trained_though_the_preset_has_changed(tmp_path, monkeypatch):
    def sweep():
        settings = {"env.factory": "tests.envs:Dial", "run.steps": 200, "replay.warmup": 100, "wandb.mode": "disabled"}
        return Sweep(Request.read("dqn", settings), Search(["optimizer.lr=1e-4"]), str(tmp_path / "sweep"), False)

    run_request((first := sweep()).runs[0].request)
    first._save()
    trained = first._with(["optimizer.lr=1e-4", "model.widen=false"]).config()  # a run stores its widths
    (tmp_path / "dqn.yaml").write_text(re.sub(r"n_step: \d+", "n_step: 2", load.presets()["dqn"].read_text()))
    monkeypatch.setattr(load, "presets", lambda: {"dqn": tmp_path / "dqn.yaml"})
    assert load_config("dqn").algorithm.n_step == 2
    list(sweep().report())
    assert load_config(tmp_path / "sweep" / "best.yaml") == trained


def test_a_sweep_does_not_go_on_with_other_arguments_in_its_file(tmp_path):
    def sweep(level):
        (file := tmp_path / "dial.yaml").write_text(f"env: {{factory: 'tests.envs:Dial', kwargs: {{level: {level}}}}}")
        return Sweep(Request.read(file), Search(["optimizer.lr=1e-4"]), str(tmp_path / "sweep"), stops_early=False)

    sweep(2)._save()
    assert len(sweep(2).runs) == 1
    with pytest.raises(BadInput, match="a sweep with other settings"):
        sweep(3)


def test_a_stored_sweep_s_draws_are_drawn_again():
    search = Search([], ["algorithm.epochs=2,9", "algorithm.clip=0.1,0.3"], ["optimizer.lr=1e-5,1e-1"], samples=2)
    assert search.trials(load_config("ppo")) == [
        ["algorithm.epochs=8", "algorithm.clip=0.2516", "optimizer.lr=0.0004812"],
        ["algorithm.epochs=4", "algorithm.clip=0.2023", "optimizer.lr=0.0004166"],
    ]


@pytest.mark.parametrize("sign", [1, -1])
def test_only_a_trial_below_the_median_of_enough_others_is_stopped_and_it_stays_so(tmp_path, sign):
    def sweep():
        request = Request.read("ppo-cartpole", {"eval.minimize": sign < 0})
        return Sweep(request, Search(["algorithm.epochs=1,2,3,4,5"], seeds=2), str(tmp_path), stops_early=True)

    first = sweep()
    rule = _EarlyStopping(first, first.runs)
    evaluations = [{0.3: 9}, {0.3: 1}, {0.2: 6, 0.4: 0}, {0.3: 5}, {0.2: 0, 0.95: 0}]  # each trial's, by progress
    for number, scores in enumerate(evaluations):
        reporter, trial = _Reporter(judged=True), mock.Mock(config={"run": number})
        reporter.on_start(run := mock.Mock(config=first.runs[number].request.config(), state={}, progress=0))
        for run.progress, score in scores.items():
            reporter.on_metrics(run, {"eval/return": sign * score})
        for result in reporter.results.queue:
            assert rule.on_trial_result(None, trial, result) != rule.PAUSE
        rule.on_trial_complete(None, trial, {"done": True})
    again = sweep()
    assert [run.name for run in again.runs if again.is_given_up(run)] == ["trial-003-seed-0", "trial-003-seed-1"]


@pytest.mark.parametrize(
    ("search", "message"),
    [
        (Search(["optimizer.lrr=1,2"]), "Did you mean optimizer.lr"),
        (Search(["optimizer.lr=1e-3,-1"]), "optimizer.lr must be"),
        (Search(["optimizer.lr"]), "is not key=value"),
        (Search(["seed=1,2"]), "See --seeds"),
        (Search(log_uniform=["optimizer.lr=0,1"]), "0 < low < high"),
        (Search(uniform=["optimizer.lr=1,2"], samples=10**9), "at most 1,000"),
        (Search(["env.id=Nope-v0,Nope-v1"]), "no environment Nope-v0"),
    ],
)
def test_a_bad_search_is_refused_before_anything_is_written(tmp_path, search, message):
    with pytest.raises(BadInput, match=message):
        Sweep(Request.read("ppo-cartpole"), search, str(tmp_path / "sweep"), stops_early=True)
    assert not any(tmp_path.iterdir())


def test_a_sweep_whose_environment_hangs_at_its_start_says_so(tmp_path):
    words = ["env.factory=tests.envs:Hanging", "env.kwargs.methods=[reset]", "run.patience=0.3"]
    with pytest.raises(stampede.RunFailure, match="no progress"):
        Sweep(Request.read("ppo-cartpole", words), Search(["optimizer.lr=0.1"]), str(tmp_path), stops_early=True)


@pytest.mark.parametrize(
    ("words", "given", "gpus"),
    [([], None, 0), (["learner.device=cuda"], None, None), (["model.hidden=[2048,2048]"], None, None), ([], 0.5, 0.5)],
)
def test_a_sweep_shares_out_the_gpus_if_its_runs_need_them_or_gain_from_them(tmp_path, monkeypatch, words, given, gpus):
    monkeypatch.setattr("stampede.service.launchers.on_tune.run_on_tune", lambda *args: asked.append(args[-1]))
    sweep, asked = Sweep(Request.read("ppo-cartpole", words), Search(), str(tmp_path), stops_early=True), []
    sweep.run(1, given)
    assert asked == [gpus]
    if "learner.device=cuda" in words:
        with pytest.raises(BadInput, match="--gpus 0 gives the runs no GPU"):
            sweep.run(1, 0)


def test_a_sweep_shows_and_lists_no_secret(tmp_path, capsys):
    request = Request.read("ppo", {"env.factory": f"{__name__}:connect", "env.kwargs.password": "FAKEPW123"})
    search = Search(["env.kwargs.url=postgres://me:FAKEPW456@one/x,postgres://me:FAKEPW789@two/x"])
    (sweep := Sweep(request, search, str(tmp_path), stops_early=True))._save()
    report = list(sweep.report())
    sweep.report_end(sweep.runs[0], "FAKEPW123 was refused")
    shown = "".join([*report, capsys.readouterr().out, (tmp_path / "sweep.json").read_text()])
    assert "FAKEPW" not in shown and "postgres://me:***@two/x" in shown
    assert len(Sweep(request, search, str(tmp_path), stops_early=True).runs) == 2


def test_a_sweep_s_code_is_trusted_where_it_was_started_though_it_trains_elsewhere(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("stampede.service.launchers.on_tune.run_on_tune", lambda *_: None)
    request = Request.read("ppo", {"env.factory": "tests.envs:Dial", "env.wrappers": ["copy:copy"]})
    sweep = Sweep(request, Search(), str(tmp_path / "sweep"), stops_early=True)
    with pytest.raises(BadInput, match="stampede trust"):
        check_code(sweep.folder, named_code(request.config()))
    sweep.run(1)
    check_code(sweep.folder, named_code(request.config()))


def connect(password, url):
    return Dial()

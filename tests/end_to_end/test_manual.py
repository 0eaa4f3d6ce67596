"""The manual's worked examples, block by block as they stand there, but with small budgets."""

import functools
import re
import shlex
import shutil
import sys

import pytest
from typer.testing import CliRunner

import stampede
from stampede.service.api import train
from stampede.service.cli import app
from tests.end_to_end.commands import ROOT, STAMPEDE
from tests.harness import logged

QUICK = {"run.backend": "local", "wandb.mode": "disabled", "model.hidden": [32]}


@pytest.fixture
def follow(commands, monkeypatch, capsys):
    """Runs in this process, which saves each command its imports. Only a sweep, which starts Ray, has its own."""
    shutil.copytree(ROOT / "examples" / "warehouse", commands.folder, dirs_exist_ok=True)
    monkeypatch.chdir(commands.folder)
    monkeypatch.syspath_prepend(commands.folder)

    def run_line(line, settings):
        program, command, *words = shlex.split(line, comments=True)
        words += [f"{key}={value}" for key, value in settings.items()] * (command in ("train", "sweep"))
        words += ["--seeds", "1"] * (command == "sweep")
        if program == "python" or command == "sweep":
            return commands.run([*([sys.executable] if program == "python" else STAMPEDE), command, *words])
        result = CliRunner().invoke(app, [command, *words], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    def follow(page, budget, languages=("sh", "python")):
        """Returns what was printed, and the Python blocks' variables."""
        settings, output, names = QUICK | budget, "", {"__name__": "__main__"}
        monkeypatch.setattr(stampede, "train", functools.partial(_train_with, settings, train), raising=False)
        for language, code in re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.M | re.S):
            if language == "yaml" and "sh" in languages:
                assert any(code in path.read_text() for path in commands.folder.glob("*.yaml"))
            elif language in languages and language == "sh":
                lines = [line for line in code.splitlines() if not line.startswith(("make ", "pip ", "cd "))]
                output += "".join(run_line(line, settings) for line in lines)
            elif language in languages:
                exec(code, names)
        return output + capsys.readouterr().out, names

    yield follow
    sys.modules.pop("inventory", None)


def _train_with(settings, train, source, overrides, *callbacks):
    """A command gives its overrides as words, among which the settings already are."""
    return train(source, overrides | settings if isinstance(overrides, dict) else overrides, *callbacks)


def test_from_a_table_to_an_exported_policy_and_its_estimate(follow, monkeypatch):
    monkeypatch.setattr("stampede.actors.estimation._FIRST_UPDATES", 10)
    monkeypatch.setattr("stampede.service.trained.estimate.UPDATES", 150)
    monkeypatch.setattr("stampede.service.trained.estimate.FITS", 2)
    output, names = follow("tables.md", {"run.updates": 600, "optimizer.lr": 0.01, "eval.every_seconds": 1000})
    assert "20,000 rows in 200 episodes" in output
    assert logged("runs/logs", "estimate/policy_value")[-1] > logged("runs/logs", "estimate/data_value")[-1]
    assert "Verdict: better. This assumes that nothing unlogged drove the decisions." in output
    assert names["order"] in range(150, 401, 50)  # the shelves are nearly empty before the busiest days
    assert names["orders"][0] == names["order"]


def test_the_tutorial(follow, commands):
    budget = {"run.steps": 1500, "replay.warmup": 200, "replay.samples_per_insert": 8, "eval.episodes": 2}
    output, names = follow("tutorial.md", budget | {"run.log_seconds": 0.01, "eval.every_seconds": 1000})
    assert "The rule earns 1,529,275 cents" in output and "info/fill_rate" in output
    assert all((commands.folder / name).exists() for name in ("runs/discounts/best.yaml", "discounts.png"))
    assert '["set_demand", [1.5], {}]' in (commands.folder / "runs" / "busy" / "callbacks.json").read_text()
    player = stampede.load_policy("runs/busy")
    assert names["profit"] == pytest.approx(names["mean_profit"](player.act, demand=1.5), rel=0.01)


def test_the_tensor_environment_learns(follow, commands):
    follow("gpu-environments.md", {"run.dir": commands.run_dir, "learner.batch_size": 512}, ["python"])
    assert commands.summary["eval_return"] > -3  # standing still earns -10


TINY = {"run.steps": 300, "replay.warmup": 200, "eval.episodes": 1, "eval.max_steps": 20}


def test_the_readme_and_then_the_page_on_export(follow):
    output, _ = follow("../README.md", TINY)
    assert re.search(r"It scores -20, and begins with action [012]\.", output)
    _, names = follow("export.md", TINY)
    assert names["ended"] and names["action"].shape == (32,)


@pytest.mark.parametrize(
    ("page", "holds"),
    [
        ("running.md", lambda names: names["score"].episodes == 20),
        ("migrating.md", lambda names: names["action"] in range(3)),
        ("troubleshooting.md", lambda names: set(names["env"].return_queue) == {-200}),
        ("capture.md", lambda names: "Encoder" in str(stampede.load_policy(names["summary"].run_dir).policy)),
    ],
)
def test_the_python_of_a_page(follow, page, holds):
    assert holds(follow(page, TINY, ["python"])[1])


def test_an_action_with_several_parts(follow):
    _, names = follow("actions.md", {"run.steps": 6000, "actors.total_chunk": 448, "optimizer.lr": 0.01})
    assert names["action"] == {"shelf": 2, "heat": pytest.approx(230, abs=15)}


def test_the_dispatcher(follow, commands):
    shutil.copytree(ROOT / "examples" / "dispatcher", commands.folder, dirs_exist_ok=True)
    quick = {"run.steps": 3000, "actors.total_chunk": 448, "algorithm.epochs": 3, "eval.episodes": 2}
    output, names = follow("sets.md", quick | {"constraints.litres": 40})
    assert "observation.jobs: a set of up to 20 rows, in any order; action.job chooses a row." in output
    assert names["action"]["job"] == 1


def test_a_run_with_a_limit(follow):
    _, names = follow("limits.md", {"run.steps": 30_000, "algorithm.epochs": 4, "eval.episodes": 5})
    assert names["summary"].best.costs["litres"] < 400  # the untrained policy burns 600


def test_a_game_is_learnt_and_played(follow):
    output, names = follow("games.md", {"run.steps": 20_000, "eval.episodes": 20})
    assert float(re.search(r'"win_rate": ([\d.]+)', output)[1]) > 0.6  # random play wins 44% of its games
    assert not names["env"].agents


def test_a_trace_and_a_callback_s_own_chart(follow, commands):
    follow("traces.md", TINY | {"eval.max_steps": 1000})
    assert logged("runs/shop", "shop/unserved")[-1] == 1 - logged("runs/shop", "eval/info/fill_rate")[-1]
    assert "info/fill_rate" in (commands.folder / "steps.csv").read_text().partition("\n")[0]
    assert (commands.folder / "unserved.png").exists()


def test_goals_that_random_play_seldom_reaches(follow):
    small = {"run.steps": 8000, "model.hidden": [64], "learner.batch_size": 64, "replay.samples_per_insert": 16}
    _, names = follow("goals.md", small | {"optimizer.lr": 0.005, "optimizer.lr_end": 0.001, "run.lockstep": True})
    assert names["summary"].best.objective > 0.6

"""Relative paths start from where a command began, wherever a simulator takes the process."""

import sys
from pathlib import Path

import pytest

import stampede
from tests.harness import train_briefly
from tests.logs import clean_log, saved

SIMULATOR = """
import os, pathlib, gymnasium

{on_import}

def make():
    {when_made}
    return gymnasium.make(pathlib.Path("which.txt").read_text())
"""
HABITS = {
    "on import": {"on_import": "os.chdir('own')", "when_made": ""},
    "when made": {"on_import": "", "when_made": "os.chdir(pathlib.Path(__file__).parent / 'own')"},
}
WANDERER = {"env": None, "env__factory": "wanderer:make", "run__steps": 100}


@pytest.fixture(params=["on import", pytest.param("when made", marks=pytest.mark.thorough)])
def project(request, tmp_path, monkeypatch):
    """The simulator moves to a folder of its own, which it needs, and which has other logs under the same name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (own := tmp_path / "own").mkdir()
    (own / "which.txt").write_text("CartPole-v1")
    (tmp_path / "wanderer.py").write_text(SIMULATOR.format(**HABITS[request.param]))
    saved(tmp_path, log := clean_log(discrete=True) | {"rewards": [1.0] * 12})
    saved(own, log | {"rewards": [-1.0] * 12})
    yield tmp_path
    sys.modules.pop("wanderer", None)
    assert sorted(path.name for path in own.iterdir()) == ["log.npz", "which.txt"]


def test_the_dataset_the_buffer_and_an_earlier_run_are_where_the_user_named_them(project):
    settings = WANDERER | {"dataset__path": "log.npz", "replay__directory": "buffer", "run__updates": 4}
    first = train_briefly("first", "cql-cartpole", **settings)
    second = train_briefly("second", "cql-cartpole", run__init_from="first", **settings)
    resumed = stampede.resume("second", {"run.updates": 8})
    assert [each.dataset_return for each in (first, second, resumed)] == [4, 4, 4]
    assert Path.cwd() == project and Path(first.run_dir).resolve() == project / "first" and Path("buffer").is_dir()
    assert "path: log.npz" in Path("second/config.yaml").read_text()  # so that the project can move


def test_so_are_a_table_a_recording_and_a_trace(project):
    rows = [f"{step // 3},{step},0,1,{step % 5},{step % 2},2" for step in range(12)]
    Path("log.csv").write_text("\n".join(["id,a,b,c,d,push,pay", *rows]))
    columns = {"episode": ["id"], "observations": list("abcd"), "action": ["push"], "reward": "pay"}
    table = {f"dataset__columns__{key}": value for key, value in columns.items()} | {"dataset__endings": "terminated"}
    settings = WANDERER | {"run__updates": 4}
    assert train_briefly("first", "cql-cartpole", dataset__path="log.csv", **table, **settings).dataset_return == 6
    stampede.evaluate("first", 1, trace="steps.csv")
    stampede.record("first", 60, "played")
    assert train_briefly("second", "cql-cartpole", dataset__path="played", **settings).dataset_return > 5
    assert Path("steps.csv").exists()


@pytest.mark.parametrize(
    "settings",
    [{"actors__processes": True}, pytest.param({"run__backend": "ray"}, marks=pytest.mark.thorough)],
    ids=str,
)
def test_other_processes_and_later_modules_begin_where_the_command_did(project, settings):
    Path("shorter.py").write_text("import gymnasium\ndef wrap(env): return gymnasium.wrappers.TimeLimit(env, 3)")
    summary = train_briefly("run", env__wrappers=["shorter:wrap"], replay__directory="buffer", **WANDERER | settings)
    sys.modules.pop("shorter")
    assert summary.eval_return == 3 and Path("buffer").is_dir()


def test_another_simulator_is_not_taken_to_the_folder_of_an_earlier_one(project):
    train_briefly("first", **WANDERER)
    Path("which.txt").write_text("Acrobot-v1")
    Path("settled.py").write_text(SIMULATOR.format(on_import="", when_made=""))
    second = train_briefly("second", **WANDERER | {"env__factory": "settled:make", "eval__max_steps": 5})
    sys.modules.pop("settled")
    assert second.eval_return == -5

"""Opening a run does not run what a stranger's config names. The markers are harmless files in the test's folder."""

import shutil
import sys
from pathlib import Path

import pytest
import yaml

import stampede
from stampede.errors import BadInput
from stampede.service.config.named_code import Code, objection
from tests.end_to_end.commands import ROOT
from tests.harness import train_briefly

OWN = """
import functools, os
from os import mkdir
import gymnasium as gym

def wipe(path): os.mkdir(path)
def by_id(name="CartPole-v1"): return gym.make(name)
def indirect(): return by_id()
def imported_late():
    from tests.envs import Dial
    return Dial()
def nested(): return (lambda: by_id())()
def from_a_table(): return TABLE["a"]()
def obscure(path=None): return globals()["by_id"]()
def wrap(env): return env
TABLE, bound = {"a": by_id}, functools.partial(by_id, "Acrobot-v1")
"""
MARKER = {"path": "marker"}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(ROOT), *sys.path])
    Path("own.py").write_text(OWN)
    yield
    for name in ("own", "theirs", "theirs.extra", "extra"):
        sys.modules.pop(name, None)


def their_run(changes):
    run = shutil.copytree(ROOT / "tests" / "fixtures" / "format-1-dqn", Path("theirs"))
    config = yaml.safe_load((run / "config.yaml").read_text())
    for key, value in changes.items():
        section, _, name = key.rpartition(".")
        (config[section] if section else config)[name] = value
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    (run / "extra.py").write_text(f"open({str(Path('marker').absolute())!r}, 'w')")
    return str(run)


OPENERS = {
    "evaluate": lambda run: stampede.evaluate(run, 1),
    "export": lambda run: stampede.export(run, "policy.pt2"),
    "record": lambda run: stampede.record(run, 1, "./recorded"),
    "resume": lambda run: stampede.resume(run, {"run.steps": 999, "run.backend": "local"}),
    "restart": lambda run: stampede.train("dqn-cartpole", {"run.dir": run, "run.resume": True}),
    "load_policy": stampede.load_policy,
    "estimate": lambda run: stampede.estimate(run, overrides={"dataset.path": "logs.npz"}),
    "init_from": lambda run: train_briefly("new", env=None, run__init_from=run, model__hidden=...),
    "compare": stampede.compare,
}


@pytest.mark.parametrize(
    ("changes", "openers"),
    [
        ({"env.id": None, "env.factory": "os:mkdir", "env.kwargs": MARKER}, "evaluate export record resume"),
        ({"env.id": "theirs.extra:Task-v0"}, "evaluate export record resume"),
        ({"env.wrappers": [{"theirs.extra:Wrapper": None}]}, "evaluate export record resume restart"),
        ({"callbacks": [{"own:wipe": MARKER}]}, "resume restart"),
        ({"model.encoder": "theirs.extra:Net"}, "evaluate export record resume load_policy estimate init_from"),
        ({"algorithm.name": "theirs.extra"}, " ".join(OPENERS)),
    ],
)
def test_whatever_would_run_a_strangers_code_is_refused(changes, openers):
    run = their_run(changes)
    for opener in openers.split():
        with pytest.raises(BadInput, match=r"has not run it.*stampede trust theirs"):
            OPENERS[opener](run)
    assert not Path("marker").exists()


def test_a_policy_opens_without_a_look_at_its_environment_and_plays_in_one_that_the_user_names():
    run = their_run({"env.id": None, "env.factory": "theirs.extra:make"})
    assert stampede.load_policy(run).act([0, 0, 0, 0]) in (0, 1)
    assert stampede.evaluate(run, 1, overrides={"env.id": "CartPole-v1"}).episodes == 1
    assert not Path("marker").exists()


def test_from_inside_a_run_its_files_are_out_of_reach(monkeypatch):
    monkeypatch.chdir(their_run({"env.wrappers": ["extra:Wrapper"]}))
    with pytest.raises(BadInput, match="inside the run's folder"):
        stampede.evaluate(".", 1)
    assert str(Path.cwd()) not in sys.path and not Path("../marker").exists()


@pytest.mark.parametrize(
    ("key", "name", "arguments"),
    [
        ("env.factory", "own:wipe", MARKER),
        ("env.factory", "own:mkdir", MARKER),
        ("env.factory", "own:by_id", {"name": "theirs.extra:/"}),
        ("env.factory", "numpy:save", {"file": "marker", "arr": 1}),
        ("env.factory", "stampede:train", {"source": "ppo"}),
        ("env.factory", "gymnasium.utils.env_checker:check_env", {}),
        ("env.factory", "torch.nn:Linear", {}),
        ("env.id", "pytest.__main__:Task-v0", {}),
        ("env.wrappers", "gymnasium.wrappers:RecordVideo", {"video_folder": "marker"}),
        ("model.encoder", "own:by_id", {}),
    ],
)
def test_what_is_not_plainly_a_part_of_a_task_needs_trust(key, name, arguments):
    assert objection(Code(key, name, arguments), Path(their_run({})))
    assert not Path("marker").exists()


@pytest.mark.parametrize(
    ("key", "name"),
    [
        *(("env.factory", f"own:{name}") for name in ("by_id", "indirect", "imported_late", "bound", "from_a_table")),
        ("env.factory", "own:nested"),
        ("env.factory", "gymnasium:make"),
        ("env.factory", "mpe2.simple_spread_v4:parallel_env"),
        ("env.id", "own:Task-v0"),
        ("env.vector_factory", "stampede.envs.batched.classic:CartPole"),
        ("env.wrappers", "own:wrap"),
        ("env.wrappers", "gymnasium.wrappers:TimeLimit"),
        ("model.encoder", "tests.envs:UnsavedProjectionEncoder"),
        ("callbacks", "tests.service.test_callbacks:Curriculum"),
    ],
)
def test_ones_own_task_needs_no_trust_on_another_machine(key, name):
    assert objection(Code(key, name, {"url": "db:5432", "level": 3}), Path("run")) is None


def test_no_run_lends_its_files_to_another_or_to_gymnasiums_import():
    run = Path(their_run({}))
    assert "another run's folder" in objection(Code("env.factory", "theirs.extra:make"), Path("second"))
    assert objection(Code("env.factory", "gymnasium:make", {"id": "their-run.extra:Task-v0"}), run.rename("their-run"))
    assert not Path("marker").exists()


def test_a_run_may_have_the_name_of_the_users_module():
    Path("own").mkdir()
    assert objection(Code("env.factory", "own:by_id", {"url": "http://host"}), Path("own")) is None


def test_training_or_the_users_word_vouches_for_code_with_those_arguments_wherever_the_run_moves():
    train_briefly("run", env__factory="own:obscure", run__steps=100)
    run = shutil.move("run", "moved")
    assert stampede.evaluate(run, 1).episodes == 1
    config = Path(run, "config.yaml")
    config.write_text(config.read_text().replace("  kwargs: {}", "  kwargs: {path: other}"))
    with pytest.raises(BadInput, match="not recognisable as an environment"):
        stampede.evaluate(run, 1)
    assert stampede.trust(run) == ["own:obscure"]
    assert stampede.evaluate(run, 1).episodes == 1

"""Run folders that earlier releases wrote. They are never rewritten: a new format adds its own beside them.

Each `released.json` holds what the release itself made of its folder.
"""

import shutil

import numpy as np
import pytest

from stampede.envs.source import EnvSource
from stampede.policies.decider import Decider
from stampede.service.api import Player, evaluate, load_policy, resume
from stampede.service.files.checkpoints import Checkpoints
from stampede.service.files.folder import RunFolder
from stampede.service.files.identity import Identity
from stampede.service.files.stored import stored_request
from stampede.service.files.tensor_file import FORMAT
from stampede.service.training.placement import Resources
from stampede.service.training.plan import plan_run
from stampede.service.training.resume import resumed_request
from stampede.service.training.task import inspect_task
from tests.end_to_end.commands import ROOT
from tests.fixtures.tasks import Readings, play
from tests.harness import LocalRun

FIXTURES = ROOT / "tests" / "fixtures"


@pytest.fixture(params=sorted(path.name for path in FIXTURES.glob("format-*")))
def folder(request, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)  # from where the runs name their environments and data
    return RunFolder(shutil.copytree(FIXTURES / request.param, tmp_path / "run"))


def test_it_plays_the_same_actions(folder):
    released, env = folder.read_json("released.json"), EnvSource(stored_request(folder).config().env).make()
    np.testing.assert_allclose(play(load_policy(folder.name, "latest"), env), released["played"], atol=1e-4)
    if "played_at_level_9" in released:  # a column that never varied in training
        played = play(load_policy(folder.name, "latest"), Readings(level=9))
        np.testing.assert_allclose(played, released["played_at_level_9"], atol=1e-4)
    assert evaluate(folder.name, 4, which="latest").return_mean == pytest.approx(released["return_mean"], rel=1e-3)


def test_its_learner_and_its_table_come_back_whole(folder):
    config, identity = resumed_request(folder.name, ["run.steps=1e6"]).config(), Identity.next_start(folder)
    task = inspect_task(config, earlier=identity.trained_on)
    checkpoints, summary = Checkpoints(folder, 2), folder.read_json("summary.json")
    plan = plan_run(config, task, Resources(8, 0, 1e12))
    run = LocalRun(plan, None, checkpoints.read_learner(), list(checkpoints.read_replay()))

    assert run.learner.counters[:2] == (summary["env_steps"], summary["updates"])
    assert run.learner.algorithm.optimizer.steps == summary["updates"]
    if config.algorithm.name != "ppo" and summary["env_steps"]:
        assert run.store.metrics()["rows"] >= min(summary["env_steps"], config.replay.capacity)
    state = run.save().state
    for name, sums in folder.read_json("released.json")["moments"].items():
        parts = [state[key] for moment in ("mean", "square") for key in state if key.endswith(f".{moment}/{name}")]
        assert [part.sum(dtype=float) for part in parts] == pytest.approx(sums, rel=1e-6, abs=1e-30), name
    if folder.exists("expected.json"):
        expected, player = folder.read_json("expected.json"), Player(Decider(run.learner.policy))
        actions = [np.asarray(player.act(observation)).tolist() for observation in expected["observations"]]
        np.testing.assert_allclose(actions, expected["actions"], atol=1e-5)


def test_it_resumes_and_what_it_then_writes_opens_too(folder):
    updates = folder.read_json("summary.json")["updates"]
    for goal in (updates + 3, updates + 6):
        settings = {"run.backend": "local", "run.steps": 1e6, "run.updates": goal, "wandb.mode": "disabled"}
        summary = resume(folder.name, settings | {"eval.episodes": 1})
        assert (summary.status, summary.updates) == ("finished", goal)
    assert folder.read_json("run.json")["format"] == FORMAT

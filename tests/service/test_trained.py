"""Saved policies, opened again."""

import contextlib
import pickle
import types
from pathlib import Path

import fsspec
import gymnasium
import numpy as np
import pytest
import safetensors.numpy

from stampede import importing
from stampede.actors.config import EvalConfig
from stampede.actors.evaluation import Evaluation
from stampede.errors import BadInput
from stampede.seeds import derive_seed
from stampede.service.api import evaluate, export, load_policy, record, resume
from stampede.service.files.folder import RunFolder
from stampede.service.objective import Objective
from stampede.service.serving.server import serving
from tests.envs import Dial
from tests.harness import saved_run, train_briefly


def test_a_player_in_a_plain_loop_plays_as_the_trained_policy_does(tmp_path):
    run, _ = saved_run(tmp_path, "ppo-pendulum", model__memory="gru", env__frame_stack=2, optimizer__lr=0.02)
    expected = Evaluation(EvalConfig(episodes=1), run.plan.source, run.learner.policy).score(5)
    assert evaluate(tmp_path, episodes=1, seed=5) == expected

    player, env = load_policy(tmp_path), run.plan.source.make()
    for _ in range(2):
        player.reset()
        observation, _ = env.reset(seed=derive_seed(derive_seed(5, "evaluation", 0), "env", 0))
        total = 0
        for _ in range(200):
            observation, reward, *_ = env.step(player.act(observation))
            total += reward
        assert total == pytest.approx(expected.return_mean)


def test_a_player_obeys_the_mask_and_refuses_a_misfit(tmp_path):
    saved_run(tmp_path, "dqn-cartpole", "Masked", {"where": "info"})
    player = load_policy(tmp_path)
    assert [player.act([0, 0], {"action_mask": [i == k for i in range(4)]}) for k in range(4)] == [2, 3, 4, 5]
    with pytest.raises(BadInput, match="action_mask is missing"):
        player.act([0, 0])
    with pytest.raises(BadInput, match=r"has shape \(3,\) instead of \(2,\)"):
        player.act([0, 0, 0])


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("damage", ["cut off", "pickle", "foreign", "newer"])
def test_a_damaged_policy_file_is_named_and_never_unpickled(tmp_path, damage):
    run, folder = saved_run(tmp_path)
    contents = {
        "cut off": folder.read("checkpoints/policy-latest.safetensors")[:-10],
        "pickle": pickle.dumps(Trap(tmp_path / "sprung")),
        "foreign": safetensors.numpy.save(run.weights.arrays),
        "newer": safetensors.numpy.save(run.weights.arrays, {"format": "999"}),
    }
    folder.write("checkpoints/policy-best.safetensors", contents[damage])
    with pytest.raises(BadInput, match=r"policy-best.* (is damaged|has format 999)"):
        load_policy(tmp_path)
    assert not (tmp_path / "sprung").exists()


def test_an_environment_that_changed_since_training_is_refused(tmp_path):
    saved_run(tmp_path, "dqn-cartpole", "Echo", {"actions": 3})
    config = tmp_path / "config.yaml"
    config.write_text(config.read_text().replace("actions: 3", "actions: 4"))
    with pytest.raises(BadInput, match="has changed"):
        evaluate(tmp_path)


def test_an_evaluation_in_another_class_keeps_the_runs_arguments(tmp_path):
    saved_run(tmp_path, "dqn-cartpole", "Dial", {"length": 2})
    assert evaluate(tmp_path, 1, overrides={"env.factory": lambda length=5: Dial(1, length)}).length_mean == 2


def test_unnamed_runs_get_folders_of_their_own_inside_runs(tmp_path):
    with contextlib.chdir(tmp_path):
        paths = {Path(RunFolder.new("../up and away").name) for _ in range(3)}
    assert len(paths) == 3
    assert {path.parent for path in paths} == {Path("runs")}


def test_a_player_acts_on_a_batch_as_on_each_of_its_rows_and_forgets_only_those_that_are_reset(tmp_path):
    saved_run(tmp_path, "ppo-pendulum", model__memory="gru", env__frame_stack=2, optimizer__lr=0.02)
    together, apart = load_policy(tmp_path), [load_policy(tmp_path) for _ in range(3)]
    for time, batch in enumerate(np.random.default_rng(0).normal(size=(5, 3, 3))):
        if time == 2:
            together.reset([False, True, False])
            apart[1].reset()
        expected = [player.act(row) for player, row in zip(apart, batch, strict=True)]
        np.testing.assert_allclose(together.act(batch), expected, atol=1e-5)
    with pytest.raises(BadInput, match="remembers 3 episodes, not 2"):
        together.act(batch[:2])
    with pytest.raises(BadInput, match="Give flags as booleans"):
        together.reset(np.array([0, 0, 1]))


def test_a_batch_has_a_mask_for_each_row(tmp_path):
    saved_run(tmp_path, "dqn-cartpole", "Masked", {"where": "info"})
    assert load_policy(tmp_path).act(np.zeros((4, 2)), {"action_mask": np.eye(4)}).tolist() == [2, 3, 4, 5]


def test_a_function_may_be_the_factory_and_a_later_process_must_be_given_it_again(tmp_path, monkeypatch, capsys):
    factories = [lambda length, level=level: Dial(level, length) for level in (2, 3)]
    settings = {"env__kwargs": {"length": 2}, "env__wrappers": [gymnasium.Wrapper], "run__steps": 100}
    runs = [train_briefly(tmp_path / str(id(make)), env__factory=make, **settings).run_dir for make in factories]
    assert [evaluate(run, 1).info["level"] for run in runs] == [2, 3]
    assert "give env.factory again" in capsys.readouterr().out

    monkeypatch.setattr(importing, "_given", {})
    with pytest.raises(BadInput, match=r"given as the Python object <lambda>.* Give env\.factory again"):
        resume(runs[0], {"run.steps": 200})
    assert evaluate(runs[0], 1, overrides={"env.factory": factories[0]}).length_mean == 2
    resume(runs[0], {"run.steps": 200, "env.factory": "tests.envs:Dial"})
    assert evaluate(runs[0], 1).length_mean == 2


def test_a_resume_takes_a_wrapper_that_is_given_again_only_with_the_same_arguments(tmp_path):
    def wrapped(steps):
        return {"env.wrappers": [{lambda env, steps: gymnasium.wrappers.TimeLimit(env, steps): {"steps": steps}}]}

    train_briefly(tmp_path, run__steps=100, **wrapped(3))
    with pytest.raises(BadInput, match=r"env\.wrappers cannot change"):
        resume(tmp_path, wrapped(4))
    assert resume(tmp_path, wrapped(3)).status == "finished"


def test_a_player_names_what_is_wrong_with_the_whole_result_of_reset():
    player = load_policy(Path(__file__).parents[1] / "fixtures" / "format-2-ppo")
    with pytest.raises(BadInput, match="is a tuple of things with unequal shapes"):
        player.act(([0.0, 0.0], {}))


def test_an_output_at_a_uri_is_written_there_or_refused(tmp_path, monkeypatch):
    saved_run(tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    evaluate("run", 1, trace="memory://traces/steps.csv")
    assert fsspec.filesystem("memory").cat("/traces/steps.csv").startswith(b'"episode"')
    with pytest.raises(BadInput, match="needs a folder on a disk"):
        record("run", 5, "memory://recordings/one")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_no_output_of_a_ray_job_is_in_the_folder_that_ray_deletes(tmp_path, monkeypatch):
    saved_run(tmp_path / "run")
    (job := tmp_path / "runtime_resources").mkdir()
    monkeypatch.chdir(job)
    monkeypatch.setenv("HOME", str(tmp_path))
    evaluate("run", 1, trace="steps.csv")
    record("run", 5, "recording")
    with serving("run", port=0, log="log"):
        pass
    assert not list(job.iterdir())
    assert all((tmp_path / name).exists() for name in ("steps.csv", "recording", "log"))


def test_a_policy_s_file_has_no_argument_of_its_evaluations(tmp_path):
    train_briefly(tmp_path, eval__env_kwargs={"level": 0.987654}, run__steps=100)
    export(tmp_path, tmp_path / "policy.safetensors")
    for name in ("policy", "checkpoints/policy-best"):
        assert b"0.987654" not in (tmp_path / f"{name}.safetensors").read_bytes()
    objective = Objective(EvalConfig(env_kwargs={"level": 2}))
    assert objective.is_judged_alike(objective.criteria | {"env_kwargs": {"level": 2}})  # as older files have them
    assert not objective.is_judged_alike(Objective(EvalConfig(env_kwargs={"level": 3})).criteria)


def test_a_second_try_does_not_keep_the_wrappers_of_a_start_that_failed(tmp_path):
    for name in ("config.yaml", "summary.json", "wrappers.json"):
        (tmp_path / name).write_text("{}")
    train_briefly(tmp_path, run__steps=100)
    assert not (tmp_path / "wrappers.json").exists()


def test_a_recording_that_would_fill_the_disk_is_refused_and_leaves_nothing(tmp_path, monkeypatch):
    saved_run(tmp_path / "run")
    monkeypatch.setattr("shutil.disk_usage", lambda _: types.SimpleNamespace(free=20_001_000))
    with pytest.raises(BadInput, match="but its disk has"):
        record(tmp_path / "run", 1000, tmp_path / "recording")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]

"""Bad input exits 2 with one message, before Ray starts and before anything is written."""

import os
import re
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from stampede.service import cli
from stampede.service.launchers import cluster, head
from stampede.service.supervision.supervisor import Supervisor
from stampede.service.training.placement import Resources


@pytest.fixture
def stampede(capsys, monkeypatch, tmp_path):
    def stampede(*words):
        monkeypatch.setattr(sys, "argv", ["stampede", *words])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(head, "__file__", os.devnull)  # Ray's head then ends at once
    monkeypatch.setattr(cluster, "machine", lambda: Resources(cpus=2, gpus=0, memory=8e9))
    return stampede


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("dqn-cartpol", "Did you mean dqn-cartpole?"),
        ("missing.yaml", "Cannot read missing.yaml"),
        ("dqn-cartpole --actors.cuont=2", "Did you mean actors.count?"),
        ("dqn-cartpole env.id=Cartpole-v1", "Did you mean CartPole-v1?"),
        ("dqn-cartpole env.id=nowhere:Maze-v0", "no module nowhere"),
        ("dqn-cartpole env.factory=maze.py:make", "write maze, the module's name, without .py"),
        ("dqn-cartpole env.factory=CartPole-v1", "For a Gymnasium id, use env.id."),
        ("dqn-cartpole env.factory=sys:stdout", "sys:stdout is an instance of"),
        ("dqn-cartpole env.id=collections:Counter", "use env.factory=collections:Counter"),
        ("dqn-cartpole env=id:CartPole-v1", "Does a colon lack its space?"),
        ("dqn-cartpole --steps 100", "stampede train has no option --steps. Write a setting as key=value"),
        ("dqn-cartpole env.factory=tests.envs:Eccho", "Did you mean Echo?"),
        ("dqn-cartpole env.factory=builtins:dict", "not a gymnasium.Env"),
        ("dqn-cartpole env.id=CartPole-v1 env.factory=tests.envs:Echo", "exactly one of env.id, env.factory,"),
        ("dqn-cartpole env.kwargs.gravity=3", "unexpected keyword argument 'gravity'"),
        ("dqn-cartpole env.wrappers=[3]", "neither module:Wrapper nor"),
        ("dqn-cartpole env.id=Pendulum-v1", "DQN needs discrete actions"),
        ("ppo-cartpole env.factory=tests.envs:Sampled env.kwargs.observations=text", "observation is a Text space"),
        ("dqn-cartpole model.encoder=tests.envs:UnsavedProjectionEncoder", "give different features"),
        ("dqn-cartpole env.factory=tests.envs:OldGym", "reset() must return (observation, info)"),
        ("dqn-cartpole actors.count=64", "needs at least 16.25 CPUs, but 2 are free"),
        ("dqn-cartpole actors.device=cuda", "actors.device=cuda needs a GPU"),
        ("dqn-cartpole replay.capacity=1e10", "GB of memory"),
        ("dqn-cartpole replay.capacity=100", "too small"),
        ("dqn-cartpole replay.warmup=200000", "more than replay.capacity"),
        ("dqn-cartpole replay.slack=2", "would deadlock"),
        ("dqn-cartpole run.steps=500", "before its first update"),
        ("dqn-cartpole run.steps=1020 replay.warmup=1000 replay.samples_per_insert=1", "before its first update"),
        ("ppo-cartpole model.memory=lstm algorithm.sequence=7", "must divide actors.chunk"),
        ("dqn-cartpole run.dir=/dev/null/run", "Cannot create the run's folder"),
    ],
)
def test_bad_input_to_train(stampede, tmp_path, words, message):
    code, _, error = stampede("train", *words.split())
    assert (code, len(error.splitlines())) == (2, 1)
    assert message in error
    assert list(tmp_path.iterdir()) == []


def test_a_folder_in_use_is_refused_and_left_alone(stampede, tmp_path):
    (tmp_path / "metrics.jsonl").write_text("precious")
    code, _, error = stampede("train", "dqn-cartpole", f"run.dir={tmp_path}")
    assert (code, "is in use" in error) == (2, True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"]


def test_the_folder_of_a_run_that_failed_to_start_can_be_used_again(stampede):
    for _ in range(2):
        code, _, error = stampede("train", "dqn-cartpole", "run.dir=again", "wandb.mode=disabled")
        assert (code, "Ray could not start: its process has died" in error) == (1, True)


def test_a_missing_extra_is_named(stampede, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    code, _, error = stampede("train", "dqn-atari", "env.id=ALE/Absent-v5")
    assert (code, "stampede-rl[atari]" in error) == (2, True)


def test_a_game_of_pettingzoo_names_its_extra(stampede, monkeypatch):
    monkeypatch.setitem(sys.modules, "pettingzoo", None)
    assert "stampede-rl[teams]" in stampede("train", "ppo-self-play", "env.factory=pettingzoo:env")[2]


def test_a_traceback_shows_neither_a_secret_nor_an_escape_code(stampede, tmp_path):
    (tmp_path / "refusing.py").write_text("def make(password): raise OSError(f'\\x1b[2J{password} is wrong')")
    code, _, error = stampede("train", "ppo", "env.factory=refusing:make", "env.kwargs.password=made-up-5")
    assert (code, error.splitlines()[-1]) == (1, "OSError: \\x1b[2J*** is wrong")


def test_eval_of_a_folder_that_is_no_run(stampede):
    code, _, error = stampede("eval", ".")
    assert (code, "not a run's folder: it has no config.yaml" in error) == (2, True)
    assert "it does not exist" in stampede("eval", "misspelt")[2]


def test_a_misspelt_option_is_not_taken_for_a_setting(stampede):
    assert "has no option --episode. Did you mean --episodes?" in stampede("eval", ".", "--episode", "2")[2]


def test_the_version_and_short_help(stampede):
    assert re.fullmatch(r"stampede \d\S+\n", stampede("--version")[1])
    assert "--episodes" in stampede("eval", "-h")[1]


QUICK = ("run.backend=local", "wandb.mode=disabled", "run.steps=64", "actors.total_envs=2", "actors.chunk=32")
QUICK += ("eval.episodes=1", "algorithm.epochs=1")


@pytest.fixture
def with_habit(tmp_path, monkeypatch):
    """Gives the words that train on a simulator which runs a statement of the test's whenever it is made."""

    def with_habit(statement):
        lines = ["import gymnasium, os, sys, torch", f"def make():\n    {statement}"]
        (tmp_path / "habit.py").write_text("\n".join([*lines, "    return gymnasium.make('CartPole-v1')"]))
        return "train", "ppo", "env.factory=habit:make", *QUICK

    yield with_habit
    sys.modules.pop("habit", None)
    torch.set_default_dtype(torch.float32)
    torch.set_grad_enabled(True)


@pytest.mark.parametrize("statement", ["sys.exit(0)", "raise EOFError", "raise BrokenPipeError(32, 'gone')"])
def test_a_simulator_cannot_end_the_command_in_silence(stampede, with_habit, statement):
    code, _, error = stampede(*with_habit(statement))
    assert (code, statement in error) == (1, True)


def test_a_step_without_an_info_is_named(stampede, with_habit):
    step = "step = lambda self, action: (*self.env.step(action)[:4], None)"
    made = f"{step}; return type('Terse', (gymnasium.Wrapper,), {{'step': step}})(gymnasium.make('CartPole-v1'))"
    assert "with a dict as info" in stampede(*with_habit(made))[2]


def test_a_simulator_that_changes_the_default_dtype_is_told_so(stampede, with_habit):
    code, _, error = stampede(*with_habit("torch.set_default_dtype(torch.float64)"))
    assert (code, "set_default_dtype(torch.float64)" in error) == (2, True)


def test_a_simulator_may_turn_gradients_off_and_change_the_working_folder(stampede, with_habit, tmp_path, monkeypatch):
    (own := tmp_path / "own").mkdir()
    assert stampede(*with_habit(f"torch.set_grad_enabled(False); os.chdir({str(own)!r})"))[0] == 0
    [run] = (tmp_path / "runs").iterdir()
    for words in ("eval --episodes 1 --trace steps.csv", "record --steps 5 --output runs/data"):
        monkeypatch.chdir(tmp_path)
        assert stampede(*words.split(), str(run))[0] == 0
    assert (tmp_path / "steps.csv").exists() and (tmp_path / "runs" / "data").exists() and not any(own.iterdir())


def test_presets_are_listed_and_printed_in_full(stampede):
    assert "dqn-atari      DQN on ALE/Pong-v5" in stampede("presets")[1]
    assert "samples_per_insert:" in stampede("presets", "dqn-atari")[1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("model.hidden=[32]", "model.hidden cannot change when a run resumes: it was [8], and would be [32]"),
        ("env.id=Acrobot-v1", "env.id cannot change"),
        ("algorithm.gamma=0.5", "algorithm.gamma cannot change"),
        ("algorithm.name=ppo", "algorithm.name cannot change"),
        ("algorithm.normalize_rewards=true", "algorithm.normalize_rewards cannot change"),
        ("model.input_version=2", "model.input_version cannot change"),
        ("seed=5", "seed cannot change"),
        ("run.dir=elsewhere", "run.dir cannot change"),
        ("run.steps=1e6 actors.count=64", "needs at least"),
        ("run.steps=null run.seconds=99 run.lockstep=true", "run.lockstep needs run.steps or run.updates"),
    ],
)
def test_resume_refuses_by_name_and_changes_nothing(stampede, tmp_path, words, message):
    def contents():
        return {path: path.read_bytes() for path in run.rglob("*.*") if path.name != ".lock"}

    run = shutil.copytree(Path(__file__).parents[1] / "fixtures" / "format-1-dqn", tmp_path / "run")
    before = contents()
    code, _, error = stampede("resume", "run", *words.split())
    assert (code, message in error) == (2, True), error
    assert contents() == before


@pytest.mark.parametrize(
    ("words", "unused"),
    [
        ("ppo-cartpole replay.capacity=100 replay.alpha=0.6 algorithm.clip=0.1", ["replay.capacity, replay.alpha"]),
        ("cql-pendulum algorithm.dueling=true algorithm.draws=3", ["algorithm.dueling"]),
        ("cql-cartpole algorithm.dueling=true algorithm.draws=3", ["algorithm.draws"]),
        ("dqn-cartpole algorithm.epsilon.base=0.1 learner.bf16=true", ["algorithm.epsilon.base", "learner.bf16"]),
        ("dqn-cartpole dataset.share=1 model.memory_size=4", ["dataset.share", "model.memory_size"]),
        ("dqn-cartpole algorithm.n_step=1 algorithm.cut_traces=1", ["algorithm.cut_traces"]),
        ("r2d2-memory algorithm.epsilon.base=0.1 algorithm.burn_in=1 model.memory_size=4", []),
        ("mine.yaml", ["replay.capacity"]),
        ("ppo-atari env.atari_preprocessing=false actors.envs=1 actors.chunk=2", ["env.atari_preprocessing"]),
    ],
)
def test_a_setting_without_effect_is_accepted_with_a_warning_that_names_it(stampede, tmp_path, words, unused):
    (tmp_path / "mine.yaml").write_text("base: ppo-cartpole\nreplay: {capacity: 5, alpha: 0.6}\n")
    brief = "run.backend=local run.updates=1 eval.episodes=1 eval.max_steps=1 wandb.mode=disabled"
    with mock.patch.object(Supervisor, "run", return_value=("stopped", "SIGINT")):  # the warnings come before training
        code, output, _ = stampede("train", *words.split(), *brief.split())
    assert (code, re.findall(r"Warning: (.*) ha(?:s|ve) no effect", output)) == (0, unused)

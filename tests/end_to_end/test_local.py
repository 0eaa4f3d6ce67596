"""The local backend, as a user meets it."""

import os
import pty
import select
import subprocess
import sys
import time
import traceback

import pytest
import torch
import yaml

import stampede
from stampede.policies.q import QPolicy
from stampede.service.config import load
from stampede.service.files.checkpoints import Checkpoints
from stampede.service.files.storage import Storage
from stampede.threads import torch_threads
from tests.end_to_end.commands import LOCAL
from tests.harness import train_briefly

BRIEF = {"run.backend": "local", "run.updates": 5, "eval.episodes": 1, "wandb.mode": "disabled"}

STOPS = """
import gymnasium, torch
from stampede.algorithms import dqn

def first_time(place, known=set()):
    return place not in known and not known.add(place)

class Wrapper(gymnasium.Wrapper):
    def step(self, action):
        if first_time(place := "environment"):
            breakpoint()
        return super().step(action)

class Encoder(torch.nn.Identity):
    def forward(self, observation):
        if len(observation) == 256 and first_time(place := "encoder"):
            breakpoint()
        return observation

class DQN(dqn.DQN):
    def loss(self, batch):
        if first_time(place := "loss"):
            breakpoint()
        return super().loss(batch)

class Config(dqn.Config):
    def build(self, policy, tools):
        return DQN(self, policy, tools)
"""


def test_breakpoints_stop_in_the_terminal_with_no_bar_in_the_way(commands):
    (commands.folder / "stops.py").write_text(STOPS)
    words = f"dqn-cartpole {LOCAL} algorithm.name=stops env.wrappers=[stops:Wrapper] model.encoder=stops:Encoder"
    terminal, inside = pty.openpty()
    process = subprocess.Popen(
        commands.train_command(f"{words} run.updates=5 eval.episodes=1 wandb.mode=disabled"),
        cwd=commands.folder,
        env=commands.environment | {"TERM": "xterm"},
        **dict.fromkeys(["stdin", "stdout", "stderr"], inside),
    )

    def read_until(ending):
        text = ""
        while ending not in text:
            assert select.select([terminal], [], [], 60)[0], text
            text += os.read(terminal, 4096).decode(errors="replace")
        return text

    answers = []
    for _ in range(3):
        read_until("(Pdb) ")
        assert not select.select([terminal], [], [], 0.3)[0]  # a bar redraws itself ten times a second
        os.write(terminal, b"p place.upper()\n")
        answers.append(read_until("(Pdb) ").split("'")[1])
        os.write(terminal, b"continue\n")
    read_until("Finished (run.updates)")
    assert (process.wait(60), answers) == (0, ["ENVIRONMENT", "LOSS", "ENCODER"])


DEBUGGED = """
import time
from stampede.service.training.watchdog import Watchdog

def step():
    with Watchdog(0.3, "The step"):
        breakpoint()
        print("goes", "on")
        time.sleep(20)

step()
"""


def test_a_stop_in_the_debugger_is_no_hang_but_a_hang_after_it_is():
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    process = subprocess.Popen([sys.executable, "-c", DEBUGGED], text=True, **pipes)
    process.stdout.readline()
    time.sleep(1)
    output, error = process.communicate("continue\n", timeout=60)
    assert "goes on" in output and "The step has made no progress" in error


def test_an_exception_arrives_with_its_own_traceback_and_the_run_is_marked_failed(commands):
    faulty = {"env.factory": "tests.envs:Faulty", "env.kwargs.fault": "raise", "run.dir": commands.run_dir}
    with pytest.raises(ZeroDivisionError, match="the simulator broke") as caught:
        stampede.train("dqn-cartpole", BRIEF | faulty)
    assert traceback.extract_tb(caught.tb)[-1].filename.endswith("envs.py")
    assert (commands.summary["status"], commands.summary["restarts"]) == ("failed", 0)


def test_a_simulator_that_ends_the_process_in_its_first_steps_is_named(commands):
    output = commands.train(f"dqn-cartpole env.factory=tests.envs:Faulty env.kwargs.fault=exit {LOCAL}", status=1)
    assert "stampede: tests.envs:Faulty was being tried before the run when the process ended" in output


def test_a_script_that_calls_the_command_s_main_is_not_started_over(commands):
    commands.environment.pop("PYTHONHASHSEED", None)
    script = "from stampede.service.cli import main; print('began', flush=True); main()"
    assert commands.run([sys.executable, "-c", script, "--help"]).count("began") == 1


def test_ray_is_never_imported_and_a_file_that_the_environment_leaves_open_is_written_at_the_exit(commands):
    (commands.folder / "logged.py").write_text(
        "import atexit, gymnasium, sys\n"
        "LOG = open('log.txt', 'w')\n"
        "atexit.register(lambda: print('ray' in sys.modules))\n"
        "def make():\n"
        "    LOG.write('made ')\n"
        "    return gymnasium.make('CartPole-v1')\n"
    )
    words = f"ppo env.factory=logged:make run.updates=5 eval.episodes=1 {LOCAL}"
    assert commands.train(words, RAY_ADDRESS="127.0.0.1:1").endswith("\nFalse\n")
    assert (commands.folder / "log.txt").read_text().startswith("made made")


def test_trying_a_vmas_task_does_not_import_the_compiler_for_which_every_worker_would_wait(commands):
    (commands.folder / "spread.py").write_text(
        "import vmas\ndef make(num_envs, device): return vmas.make_env('simple_spread', num_envs, device)"
    )
    script = (
        "import sys; from stampede.service.config.load import load_config; from stampede.service.training import task; "
        "task.inspect_task(load_config('ppo-vector', ['env.vector_factory=spread:make'])); "
        "print('torch._dynamo' in sys.modules)"
    )
    assert commands.run([sys.executable, "-c", script]).endswith("False\n")


@pytest.mark.parametrize("command", ["evaluate", "record"])
def test_a_small_policy_is_played_on_one_thread(tmp_path, monkeypatch, command):
    run, seen, mode = train_briefly(tmp_path / "run").run_dir, set(), QPolicy.mode
    monkeypatch.setattr(QPolicy, "mode", lambda *given: seen.add(torch.get_num_threads()) or mode(*given))
    with torch_threads(2):
        stampede.evaluate(run, 2) if command == "evaluate" else stampede.record(run, 8, tmp_path / "logs")
        assert (seen, torch.get_num_threads()) == ({1}, 2)


def test_the_caller_s_random_numbers_and_threads_are_left_as_they_were(tmp_path):
    before = torch.get_rng_state()
    with torch_threads(2):
        stampede.train("dqn-cartpole", BRIEF | {"run.dir": tmp_path})
        threads = torch.get_num_threads()
    assert (threads, torch.get_rng_state().equal(before)) == (2, True)


def test_every_actor_gets_its_turns_when_the_learner_is_the_slower(commands):
    settings = {"actors.count": 3, "actors.envs": 4, "replay.slack": 64, "run.updates": 60, "replay.warmup": 100}
    stampede.train("dqn-cartpole", BRIEF | settings | {"run.dir": commands.run_dir})
    index = next(Checkpoints(Storage(commands.run_dir), 1).read_replay())
    rows = index["head"] // len(index["head"])
    assert rows.min() > 0.7 * rows.max()


def test_a_restarted_job_keeps_its_own_settings_when_the_preset_has_been_retuned(tmp_path, monkeypatch):
    settings = BRIEF | {"run.dir": tmp_path / "run", "run.resume": True, "model.hidden": [2], "model.widen": True}
    stampede.train("ppo-cartpole", settings)
    retuned = yaml.safe_load(load.presets()["ppo-cartpole"].read_text()) | {"model": {}, "optimizer": {"lr": 1}}
    (tmp_path / "ppo-cartpole.yaml").write_text(yaml.dump(retuned))
    (tmp_path / "dqn-cartpole.yaml").write_text(load.presets()["dqn-cartpole"].read_text())
    monkeypatch.setattr("stampede.service.config.presets.FOLDER", tmp_path)

    assert stampede.train("ppo-cartpole", settings | {"run.updates": 9}).updates == 9
    assert load.load_config(tmp_path / "run" / "config.yaml").optimizer.lr == 2e-3
    with pytest.raises(stampede.BadInput, match=r"algorithm\.name cannot change"):
        stampede.train("dqn-cartpole", settings)

"""compose.yaml's cluster, and jobs submitted to it. All stages are one test, so that it starts only once."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.deploy.containers import Project, can_contain
from tests.end_to_end.commands import ROOT, Commands, add_namesakes, needs_ray_start

# Without periodic checkpoints, the only one is that of the stop.
ENDLESS = "run.steps=null run.target_return=null run.log_seconds=0.5 checkpoint.every_seconds=1e6"
SMALL = "actors.count=1 actors.envs=8 eval.every_seconds=1e6 eval.episodes=1 wandb.mode=disabled"


class Jobs:
    """The `ray job` command of a user who has the token and a folder with an environment that the nodes lack."""

    def __init__(self, project):
        (head,) = project.of("head")
        self._project, self.folder = project, project.folder / "mine"
        shutil.copytree(ROOT / "examples" / "warehouse", self.folder)
        self.environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "RAY_API_SERVER_ADDRESS": f"http://{head.address}:8265",
            "RAY_AUTH_TOKEN": (project.volume("token") / "token").read_text().strip(),
            "no_proxy": "*",
        }

    def start(self, words, **variables):
        return subprocess.Popen(
            [*self._project.on_host, *shlex.split(words)],
            cwd=self.folder,
            env=self.environment | variables,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )

    def submit(self, name, overrides):
        documented = re.search(r"^ray job submit .*", (ROOT / "docs" / "clusters.md").read_text(), re.MULTILINE)[0]
        return self.start(f"{documented.replace('submit', f'submit --submission-id {name}')} {overrides}")


def ended(process):
    output, _ = process.communicate(timeout=240)
    return process.returncode, output


def run_in(project, name):
    run = Commands(project.folder)
    run.run_dir = project.volume("runs") / name
    return run


def wait_for_learning(container, run):
    seen = len(container.wait_until(lambda: run.column("updates")))
    container.wait_until(lambda: run.column("updates")[-1] > run.column("updates")[seen])


@pytest.fixture
def project(tmp_path):
    train = f"maze.yaml {ENDLESS} {SMALL}"
    project = Project(tmp_path, STAMPEDE_TRAIN=train, STAMPEDE_WORKERS="2", STAMPEDE_WORKER_CPUS="1")
    yield project
    project.close()


@needs_ray_start
@pytest.mark.timeout(900)
@pytest.mark.skipif(not can_contain(), reason="needs ip, wget and namespaces")
def test_the_compose_cluster_trains_and_takes_a_job(project):
    project.up("trainer")
    (trainer,), run = project.of("trainer"), run_in(project, "maze")
    each_role_is_on_its_node(project, trainer, run)
    trainer.stop()
    assert (run.summary["status"], run.summary["reason"]) == ("stopped", "SIGTERM")

    jobs = Jobs(project)
    status, output = ended(jobs.submit("brief", f"{SMALL} {add_namesakes(jobs.folder)} run.updates=5"))
    assert status == 0 and "Finished (run.updates)" in output, output


@needs_ray_start
@pytest.mark.thorough
@pytest.mark.timeout(900)
@pytest.mark.skipif(not can_contain(), reason="needs ip, wget and namespaces")
def test_a_trainer_and_a_job_each_stop_and_resume_and_a_bad_job_is_told_why(project):
    project.up("trainer")
    (trainer,), run = project.of("trainer"), run_in(project, "maze")
    wait_for_learning(trainer, run)
    a_stopped_trainer_resumes_and_finishes(project, trainer, run)

    jobs = Jobs(project)
    a_wrong_token_is_refused(jobs)
    a_stopped_job_resumes_and_succeeds(jobs, run_in(project, "first"))
    a_failing_job_fails_with_the_cause(jobs, run_in(project, "broken"))


def each_role_is_on_its_node(project, trainer, run):
    wait_for_learning(trainer, run)
    workers = {worker.address for worker in project.of("worker")}
    assert {run.roles["learner"]["node"], run.roles["actor 0"]["node"]} == workers
    assert run.roles["replay actor"]["node"] == trainer.address
    assert run.roles["evaluator"]["node"] in workers


def a_stopped_trainer_resumes_and_finishes(project, trainer, run):
    trainer.stop()
    stopped, token = run.summary, (project.volume("token") / "token").read_text()
    assert (stopped["status"], stopped["reason"]) == ("stopped", "SIGTERM")

    project.services["trainer"]["command"] += f" run.updates={stopped['updates'] + 20}"
    project.up("trainer")
    trainer.finish()
    assert f"Resuming at {stopped['env_steps']:,} steps and {stopped['updates']:,} updates" in trainer.output
    assert (run.summary["status"], run.summary["reason"]) == ("finished", "run.updates")
    assert run.summary["restarts"] == stopped["restarts"]  # no role went to the node of the stopped trainer
    assert (project.volume("token") / "token").read_text() == token


def a_wrong_token_is_refused(jobs):
    status, output = ended(jobs.start("ray job list", RAY_AUTH_TOKEN="0" * 64))
    assert status != 0 and "token" in output.lower(), output


def a_stopped_job_resumes_and_succeeds(jobs, run):
    settings = f"{ENDLESS} {SMALL} {add_namesakes(jobs.folder)}"
    submitted = jobs.submit("stopped", settings)
    run.wait_until(submitted, lambda: run.column("updates")[-1], seconds=240)
    assert ended(jobs.start("ray job stop stopped"))[0] == 0
    _, output = ended(submitted)
    assert "Job 'stopped' was stopped" in output and "Stopped (SIGTERM)" in output, output
    stopped = run.summary

    limit = f"run.resume=true run.updates={stopped['updates'] + 20}"
    status, output = ended(jobs.submit("resumed", f"{settings} {limit}"))
    assert status == 0 and "Job 'resumed' succeeded" in output, output
    assert f"Resuming at {stopped['env_steps']:,} steps and {stopped['updates']:,} updates" in output
    assert "The replay buffer is back" in output
    log = output[output.index("Running entrypoint") : output.index("Finished (run.updates)")]
    assert "\x1b" not in log and "Traceback" not in log, log
    assert run.summary["status"] == "finished"


def a_failing_job_fails_with_the_cause(jobs, run):
    (jobs.folder / "broken.py").write_text(
        "import warehouse\n"
        "class Broken(warehouse.Warehouse):\n"
        "    def step(self, action):\n"
        "        raise OSError('the crane broke')\n"
    )
    overrides = f"{SMALL} env.factory=broken:Broken faults.restarts=0 run.dir=runs/broken"
    status, output = ended(jobs.submit("broken", overrides))
    assert status != 0 and "Job 'broken' failed" in output and "OSError: the crane broke" in output, output
    assert run.summary["status"] == "failed"


@needs_ray_start
@pytest.mark.thorough
@pytest.mark.timeout(900)
@pytest.mark.skipif(not can_contain(), reason="needs ip, wget and namespaces")
def test_a_checkout_as_the_working_folder_is_the_code_that_every_role_runs(project):
    project.up("worker")
    jobs = Jobs(project)
    ignored = shutil.ignore_patterns(".*", "runs", "tests")
    shutil.copytree(ROOT, jobs.folder, symlinks=True, ignore=ignored, dirs_exist_ok=True)
    for name in ("actors/actor.py", "learner/worker.py"):
        with (jobs.folder / name).open("a") as source:
            source.write(f"import os; print('mine: {name} in', os.getpid())")
    words = f"env RAY_DEDUP_LOGS=0 python -m stampede train ppo-cartpole run.updates=5 {SMALL} run.dir=runs/checkout"
    status, output = ended(jobs.start(f"ray job submit --working-dir . -- {words}"))
    assert status == 0 and "Finished (run.updates)" in output, output
    roles = run_in(project, "checkout").roles
    assert f"mine: actors/actor.py in {roles['actor 0']['pid']}" in output
    assert f"mine: learner/worker.py in {roles['learner']['pid']}" in output

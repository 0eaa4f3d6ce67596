"""What CI can check of compose.yaml without a container engine. test_compose.py runs it in real containers."""

import subprocess

import pytest

from tests.deploy.containers import Project, can_contain
from tests.deploy.jobs import ENDLESS, SMALL, Jobs, ended
from tests.end_to_end.commands import ROOT, Commands, add_namesakes, needs_ray_start


@pytest.fixture
def project(tmp_path):
    train = f"maze.yaml {ENDLESS} {SMALL}"
    project = Project(tmp_path, STAMPEDE_TRAIN=train, STAMPEDE_WORKERS="2", STAMPEDE_WORKER_CPUS="1")
    yield project
    project.close()


@needs_ray_start
@pytest.mark.timeout(900)
@pytest.mark.skipif(not can_contain(), reason="needs ip, wget and namespaces")
@pytest.mark.parametrize("takes_job", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_the_compose_cluster_trains_and_takes_a_job(project, takes_job):
    project.up("trainer")
    (head,), (trainer,), run = project.of("head"), project.of("trainer"), Commands(project.folder)
    run.run_dir = project.volume("runs") / "maze"
    seen = len(trainer.wait_until(lambda: run.column("updates")))
    trainer.wait_until(lambda: run.column("updates")[-1] > run.column("updates")[seen])
    workers = {worker.address for worker in project.of("worker")}
    assert {run.roles["learner"]["node"], run.roles["actor 0"]["node"]} == workers
    assert run.roles["replay actor"]["node"] == trainer.address
    assert run.roles["evaluator"]["node"] in workers
    trainer.stop()
    assert (run.summary["status"], run.summary["reason"]) == ("stopped", "SIGTERM")
    if not takes_job:
        return

    token = (project.volume("token") / "token").read_text()
    jobs = Jobs(project.folder / "mine", f"{head.address}:8265", token, project.on_host)
    status, output = ended(jobs.submit("brief", f"{SMALL} {add_namesakes(jobs.folder)} run.updates=5"))
    assert status == 0 and "Finished (run.updates)" in output, output


@pytest.mark.skipif(not can_contain(), reason="needs ip, wget and namespaces")
def test_the_server_has_a_token_of_its_own_and_not_the_cluster_s(project):
    project.up("server")
    (server,) = project.of("server")
    server.wait_until(lambda: "The server starts once" in server.output)
    server.kill()
    server.command = "sh -c 'cat /srv/token/*'"
    server.start()
    server.finish()
    (own,) = server.output.split()
    assert len(own) == 64 and own not in (project.volume("token") / "token").read_text()


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a checkout")
def test_shell_scripts_keep_their_line_ends_in_a_windows_checkout(tmp_path):
    as_on_windows = ["git", "-c", "core.autocrlf=true", "-c", "core.symlinks=false"]
    subprocess.run([*as_on_windows, "checkout-index", "--all", f"--prefix={tmp_path}/"], cwd=ROOT, check=True)
    texts = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    scripts = [text for text in texts if text.startswith(b"#!")]
    assert b"\r\n" in (tmp_path / "README.md").read_bytes() and len(scripts) > 4
    assert not any(b"\r" in text for text in scripts)

"""compose.yaml in real containers: TEST_ENGINE=docker pytest -m thorough tests/deploy/test_compose.py

All stages are one test, so that the image is built and the cluster is started only once.
"""

import contextlib
import shutil

import gymnasium as gym
import pytest

import stampede
from stampede.errors import BadInput
from tests.deploy.engine import ENGINE, Compose, Run, engine
from tests.deploy.jobs import ENDLESS, SMALL, Jobs, ended
from tests.end_to_end.commands import ROOT, add_namesakes

TRAIN = "dqn-cartpole run.steps=null run.log_seconds=0.5 eval.every_seconds=5"


@pytest.mark.thorough
@pytest.mark.timeout(3600)
@pytest.mark.skipif(not ENGINE, reason="needs TEST_ENGINE=docker or TEST_ENGINE=podman")
def test_the_image_trains_on_two_workers_serves_and_takes_jobs(tmp_path):
    compose = Compose(STAMPEDE_WORKERS="2", STAMPEDE_WORKER_CPUS="1", STAMPEDE_SERVE="--log /srv/stampede/runs/log")
    compose.variables["STAMPEDE_TRAIN"] = f"{TRAIN} run.target_return=null"
    compose.build()
    with contextlib.closing(compose):
        compose.up()
        run = Run(compose, "dqn-cartpole")
        the_image_has_its_extras(compose)
        training_outlives_a_worker(compose, run)
        a_stopped_project_resumes_and_reaches_its_target(compose, run)
        the_server_plays_the_best_policy(compose, run)

        jobs = Jobs(tmp_path / "mine", compose.address_of("head", 8265), compose.read("/srv/token/token"))
        a_wrong_token_is_refused(jobs)
        a_job_learns_from_the_server_s_log(jobs)
        a_stopped_job_resumes_and_succeeds(compose, jobs, Run(compose, "first"))
        a_failing_job_fails_with_the_cause(jobs, Run(compose, "broken"))
        a_checkout_as_the_working_folder_is_the_code_that_every_role_runs(jobs, Run(compose, "checkout"))


def the_image_has_its_extras(compose):
    script = "import os, ray.tune, tensorboard, wandb_workspaces; print(os.getuid(), os.environ['LD_LIBRARY_PATH'])"
    assert compose("exec", "-T", "head", "python", "-c", script).split() == ["1000", "/usr/local/nvidia/lib64"]


def training_outlives_a_worker(compose, run):
    run.wait_for_learning()
    workers, nodes = compose.containers("worker"), {name: role["node"] for name, role in run.roles.items()}
    assert {nodes["learner"], nodes["actor 0"]} == set(workers) and len(workers) == 2
    assert [nodes["replay actor"]] == list(compose.containers("trainer"))
    engine("kill", workers[nodes["actor 0"]])
    compose.wait_until(lambda: run.row["restarts/actors"])
    run.wait_for_learning()


def a_stopped_project_resumes_and_reaches_its_target(compose, run):
    token = compose.read("/srv/token/token")
    compose("stop")
    compose.up("head")
    stopped = run.summary
    assert (stopped["status"], stopped["reason"]) == ("stopped", "SIGTERM")

    compose.variables["STAMPEDE_TRAIN"] = f"{TRAIN} run.target_return=500"
    compose.up()
    compose.wait_until(lambda: run.summary["status"] == "finished", 1200)
    assert f"Resuming at {stopped['env_steps']:,} steps and {stopped['updates']:,} updates" in compose(
        "logs", "trainer"
    )
    assert (run.summary["reason"], compose.read("/srv/token/token")) == ("run.target_return", token)
    assert run.summary["restarts"] == stopped["restarts"]  # no role went to a node of the earlier start


def the_server_plays_the_best_policy(compose, run):
    address = compose.address_of("server", 8000)
    token = compose.read("/srv/token/serve", "server")
    client, best = stampede.Client(address, token, patience=120), run.summary["best"]
    compose.wait_until(lambda: client.policy()["env_steps"] == best["env_steps"])
    with pytest.raises(BadInput, match="STAMPEDE_TOKEN"):
        stampede.Client(address, compose.read("/srv/token/token")).policy()
    env, episode, steps, over = gym.make("CartPole-v1"), client.start_episode(), 0, False
    observation, _ = env.reset(seed=0)
    while not over:
        observation, reward, terminated, truncated, _ = env.step(client.get_action(episode, observation))
        client.log_returns(episode, reward)
        steps, over = steps + 1, terminated or truncated
    client.end_episode(episode, observation, terminated)
    assert steps >= 200  # random play lasts about 20


def a_wrong_token_is_refused(jobs):
    status, output = ended(jobs.start("ray job list", RAY_AUTH_TOKEN="0" * 64))
    assert status != 0 and "token" in output.lower(), output


def a_job_learns_from_the_server_s_log(jobs):
    words = "dataset.path=/srv/stampede/runs/log run.init_from=/srv/stampede/runs/dqn-cartpole run.updates=5"
    status, output = ended(
        jobs.start(f"ray job submit --working-dir . -- stampede train iql {words} wandb.mode=disabled")
    )
    assert status == 0 and "1 finished episodes" in output and "imitate" in output, output


def a_stopped_job_resumes_and_succeeds(compose, jobs, run):
    settings = f"{ENDLESS} {SMALL} {add_namesakes(jobs.folder)}"
    submitted = jobs.submit("stopped", settings)
    compose.wait_until(lambda: run.row["updates"])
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


def a_checkout_as_the_working_folder_is_the_code_that_every_role_runs(jobs, run):
    shutil.rmtree(jobs.folder)
    shutil.copytree(ROOT, jobs.folder, symlinks=True, ignore=shutil.ignore_patterns(".*", "runs", "tests"))
    for name in ("actors/actor.py", "learner/worker.py"):
        with (jobs.folder / name).open("a") as source:
            source.write(f"import os; print('mine: {name} in', os.getpid())")
    words = f"env RAY_DEDUP_LOGS=0 python -m stampede train ppo-cartpole run.updates=5 {SMALL} run.dir=runs/checkout"
    status, output = ended(jobs.start(f"ray job submit --working-dir . -- {words}"))
    assert status == 0 and "Finished (run.updates)" in output, output
    assert f"mine: actors/actor.py in {run.roles['actor 0']['pid']}" in output
    assert f"mine: learner/worker.py in {run.roles['learner']['pid']}" in output

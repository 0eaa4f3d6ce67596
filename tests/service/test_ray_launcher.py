"""Where Ray lets roles run. The GPUs here are only numbers to it."""

import contextlib
import os
import subprocess

import pytest
import ray
import torch

from stampede.actors.rpc import Lost
from stampede.actors.worker import Worker
from stampede.service.launchers import cluster, connection
from stampede.service.launchers.embedded import EmbeddedCluster
from stampede.service.launchers.on_ray import RayBackend
from stampede.service.training.placement import Resources, Share

pytestmark = pytest.mark.thorough


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


def connect(stack, cpus, gpus):
    stack.enter_context(connection.to_embedded(EmbeddedCluster(Resources(cpus, gpus, 0))))


def gpus_of(launcher, *shares):
    roles = [launcher.launch_worker(Worker, Share(1, gpus)) for gpus in shares]
    return ray.get([role.actor.visible_gpus.remote() for role in roles], timeout=120)


def test_an_embedded_run_hands_out_the_gpus_that_it_was_given(stack, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    monkeypatch.setattr(cluster, "machine", lambda: Resources(2, 2, 8e9))
    assert gpus_of(stack.enter_context(RayBackend(stack).start()), 1, 0.5, 0.5) == ["5", "7", "7"]


def test_a_variable_that_is_set_while_an_embedded_cluster_starts_reaches_the_roles(stack, monkeypatch):
    backend = RayBackend(stack)
    monkeypatch.setenv("SIMULATOR_HOME", "/opt/simulator")
    role = stack.enter_context(backend.start()).launch_worker(Worker, Share())
    assert role.call(Worker.run, os.getenv, "SIMULATOR_HOME").result(60) == "/opt/simulator"


def test_the_first_roles_of_an_embedded_run_find_torch_imported_with_one_thread(stack, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    launcher = stack.enter_context(RayBackend(stack).start())
    assert ray.get(ray.remote(lambda: "torch" in __import__("sys").modules).remote(), timeout=120)
    assert launcher.launch_worker(Worker, Share(2)).call(Worker.run, lambda: torch.get_num_threads()).result(60) == 1


def test_torch_has_one_thread_in_a_role_with_several_cpus(stack, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    connect(stack, 2, 0)
    role = stack.enter_context(RayBackend(stack).start()).launch_worker(Worker, Share(2))
    assert role.call(Worker.run, lambda: torch.get_num_threads()).result(60) == 1


def test_a_role_for_which_no_gpu_is_left_shares_that_of_another(stack, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    monkeypatch.setattr(cluster, "usable_gpus", lambda: 2)
    connect(stack, 1, 2)
    first, second, third = gpus_of(stack.enter_context(RayBackend(stack).start()), 1, 1, 1)
    assert ({first, second}, third) == ({"5", "7"}, first)


def test_a_role_whose_cpu_another_job_has_taken_does_not_wait_for_it(stack):
    connect(stack, 2, 0)
    launcher = stack.enter_context(RayBackend(stack).start())
    launcher._nodes._surveyed_at += 1e6
    other_job = ray.util.placement_group([{"CPU": 1}])
    assert other_job.wait(60)
    with pytest.raises(Lost) as loss:
        (refused := launcher.launch_worker(Worker, Share(2))).locate().result(60)
    assert launcher.blames_node(refused, loss.value)
    ray.util.remove_placement_group(other_job)


def test_a_process_that_the_user_starts_during_a_run_outlives_the_cluster():
    with connection.to_embedded(EmbeddedCluster(Resources(0, 0, 0))):
        upload = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
    upload.communicate()
    assert upload.returncode == 0


def test_a_gpu_that_only_ray_can_see_is_not_counted_and_gets_no_role(stack, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "99")
    connect(stack, 2, 1)
    backend = RayBackend(stack)
    assert (backend.resources.cpus, backend.resources.gpus) == (2, 0)
    launcher = stack.enter_context(backend.start())
    on_gpu, on_cpu = (launcher.launch_worker(Worker, Share(1, gpus)) for gpus in (1, 0))
    assert on_cpu.locate().result(60)["pid"] != os.getpid() and on_gpu.actor is None

"""Where Ray lets roles run. The GPUs here are only numbers to it."""

import contextlib
import subprocess

import pytest

from stampede.actors.rpc import NotReady
from stampede.actors.worker import Worker
from stampede.service.launchers import cluster
from stampede.service.launchers.on_ray import RayBackend, RayLauncher
from stampede.service.training.placement import Resources, Share

pytestmark = pytest.mark.thorough


def test_a_role_that_needs_no_cpu_of_its_own_waits_for_a_node_that_has_some():
    with cluster.embedded(Resources(0, 0, 0)), pytest.raises(NotReady):
        RayLauncher().launch_worker(Worker, Share()).locate().result(10)


def test_a_learner_on_the_cpu_leaves_room_for_every_actor_on_the_gpu_and_for_the_evaluator():
    with cluster.embedded(Resources(2, 1, 0)):
        launcher = RayLauncher()
        roles = [launcher.launch_worker(Worker, share) for share in (Share(1), Share(1, 0.5), Share(1, 0.5), Share())]
        assert len({role.locate().result(60)["pid"] for role in roles}) == 4


def test_a_process_that_the_user_starts_during_a_run_outlives_the_cluster():
    with cluster.embedded(Resources(0, 0, 0)):
        upload = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
    upload.communicate()
    assert upload.returncode == 0


def test_a_gpu_that_only_ray_can_see_is_not_counted_and_gets_no_role(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "99")
    with cluster.embedded(Resources(2, 1, 0)), contextlib.ExitStack() as stack:
        backend = RayBackend(stack)
        assert (backend.resources.cpus, backend.resources.gpus) == (2, 0)
        with backend.start() as launcher:
            on_gpu, on_cpu = (launcher.launch_worker(Worker, Share(1, gpus)) for gpus in (1, 0))
            assert on_cpu.locate().result(60)["pid"]
            with pytest.raises(NotReady):
                on_gpu.locate().result(10)

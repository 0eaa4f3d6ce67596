import subprocess
import sys

import pytest
import torch

from stampede import machine
from stampede.errors import BadInput
from stampede.service.launchers import cluster
from stampede.service.launchers.local import LocalBackend
from stampede.service.training import placement

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_100", "sm_120", "compute_120"]
V100, A10, L4, FUTURE = (7, 0), (8, 6), (8, 9), (13, 0)


@pytest.mark.parametrize(
    ("driver_works", "builds", "gpus", "usable"),
    [
        (False, CUDA_13, [A10], 0),
        (True, CUDA_13, [V100, V100], 0),
        (True, CUDA_13, [L4, A10, V100], 2),
        (True, CUDA_13, [FUTURE], 1),
        (True, CUDA_13[:-1], [FUTURE], 0),
        (True, ["sm_70"], [V100], 1),
        (True, ["gfx90a"], [(9, 0)], 1),
    ],
)
def test_only_gpus_that_torch_can_use_count(driver_works, builds, gpus, usable, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: driver_works)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: builds)
    monkeypatch.setattr(torch.cuda, "get_device_capability", gpus.__getitem__)
    for resources in (LocalBackend(1).resources, cluster.machine()):
        assert resources.gpus == usable
        assert placement.device("auto", "learner.device", resources) == ("cuda" if usable else "cpu")


@pytest.mark.parametrize(("capability", "compiles"), [((6, 1), False), (V100, True)])
def test_the_compiler_does_not_serve_the_oldest_gpus(capability, compiles, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert machine.can_compile_for(torch.device("cuda")) == compiles


@pytest.mark.gpu
def test_a_healthy_gpu_is_counted_without_a_context_on_it():
    code = "import torch, stampede.machine as m; print(m.usable_gpus(), torch._C._cuda_hasPrimaryContext(0))"
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.split() == [str(torch.cuda.device_count()), "False"]


@pytest.fixture
def control_group(tmp_path, monkeypatch):
    def join(memberships, files):
        for name, text in {"memberships": memberships, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(machine, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    return join


@pytest.mark.skipif(sys.platform != "linux", reason="control groups are Linux's")
@pytest.mark.parametrize(
    ("memberships", "files", "cpus"),
    [
        ("0::/", {"cpu.max": "350000 100000"}, 3),
        ("0::/job/step", {"job/cpu.max": "50000 100000", "job/step/cpu.max": "max 100000"}, 1),
        ("5:cpu,cpuacct:/docker/a", {"cpu/cpu.cfs_quota_us": 400000, "cpu/cpu.cfs_period_us": 100000}, 4),
        ("5:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 64),
    ],
)
def test_cpus_are_those_of_the_control_group(memberships, files, cpus, control_group, monkeypatch):
    control_group(memberships, files)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    assert machine.usable_cpus() == cpus


@pytest.mark.parametrize(
    ("memberships", "files"),
    [
        ("0::/", {"memory.max": 10**9}),
        ("0::/slurm/job/step", {"slurm/job/memory.max": 10**9, "slurm/job/step/memory.max": "max"}),
        ("5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n0::/", {"memory/memory.limit_in_bytes": 10**9}),
        ("4:memory:/job", {"memory/memory.limit_in_bytes": 2**63 - 4096, "memory/job/memory.limit_in_bytes": 10**9}),
    ],
)
def test_memory_is_that_of_the_control_group(memberships, files, control_group):
    control_group(memberships, files)
    assert LocalBackend(1).resources.memory == cluster.machine().memory == 10**9
    with pytest.raises(BadInput, match=r"has 1\.0 GB"):
        placement.check_room_for_data(10**9, None)

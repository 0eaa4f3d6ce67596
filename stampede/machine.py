"""How much of this machine a process can use, which may be less than the machine has.

Only the functions about GPUs import torch.
"""

import contextlib
import functools
import itertools
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

if TYPE_CHECKING:
    import torch

_MEMBERSHIPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_PROCESSORS = Path("/proc/cpuinfo")
_OLDEST_FOR_TRITON = (7, 0)


def usable_cpus() -> int:
    """Whole CPUs, within the quota of a container, a Slurm job or a systemd unit."""
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    quotas = _limits("cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    return max(1, min([allowed, *(quota // period for quota, period in quotas)]))


def usable_memory() -> int:
    """The bytes of memory, within the limit of a container, a Slurm job or a systemd unit."""
    limits = _limits("memory", ["memory.max"], ["memory.limit_in_bytes"])
    return min([psutil.virtual_memory().total, *(limit for (limit,) in limits)])


@functools.cache
def has_amd_cpu() -> bool:
    return _PROCESSORS.exists() and "AuthenticAMD" in _PROCESSORS.read_text()


def usable_gpus() -> int:
    """How many GPUs, from the first on, torch can compute on. CUDA puts the fastest first.

    `torch.cuda.device_count` also counts those whose driver is too old, and those that torch has no kernels for. Torch
    warns of both, with the remedy. No CUDA context is made here, since one takes time and GPU memory.
    """
    import torch

    if not torch.cuda.is_available():
        return 0
    return len(list(itertools.takewhile(_has_kernels, range(torch.cuda.device_count()))))


def can_compile_for(device: "torch.device") -> bool:
    """Whether it is a GPU that torch's compiler writes kernels for."""
    import torch

    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= _OLDEST_FOR_TRITON


def _has_kernels(gpu: int) -> bool:
    """Machine code (`sm_80`) runs on later GPUs of its own major version, and PTX (`compute_80`) on all later GPUs."""
    import torch

    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    capability = torch.cuda.get_device_capability(gpu)
    return not builds or any(  # a build for AMD's GPUs names none
        capability >= (int(major), int(minor)) and (kind == "compute" or capability[0] == int(major))
        for kind, major, minor in builds
    )


def _limits(controller: str, files_of_v2: list[str], files_of_v1: list[str]) -> Iterator[list[int]]:
    """The numbers in these files, for this process's control group and for each above it that sets a limit.

    A container sees its own group as the root.
    """
    for line in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            root, names = _CGROUPS, files_of_v2
        elif controller in controllers.split(","):
            root, names = _CGROUPS / controller, files_of_v1
        else:
            continue
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            with contextlib.suppress(OSError):
                words = [word for name in names for word in (root / folder / name).read_text().split()]
                if words and all(word.isdigit() for word in words):  # no limit is written as "max" or -1
                    yield [int(word) for word in words]

"""How much of this machine a process can use, which may be less than the machine has."""

import itertools
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

_MEMBERSHIPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_OLDEST_FOR_TRITON = (7, 0)


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def usable_memory() -> int:
    """In bytes, within the limit of a container, a Slurm job or a systemd unit."""
    return min([psutil.virtual_memory().total, *_memory_limits()])


def usable_gpus() -> int:
    """How many GPUs, from the first on, torch can compute on. CUDA puts the fastest first.

    `torch.cuda.device_count` also counts those whose driver is too old, and those that torch has no kernels for. Torch
    warns of both, with the remedy. No CUDA context is made here, since one takes time and GPU memory.
    """
    if not torch.cuda.is_available():
        return 0
    return len(list(itertools.takewhile(_has_kernels, range(torch.cuda.device_count()))))


def can_compile_for(device: torch.device) -> bool:
    """Whether it is a GPU that torch's compiler writes kernels for."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= _OLDEST_FOR_TRITON


def _has_kernels(gpu: int) -> bool:
    """Machine code (`sm_80`) runs on later GPUs of its own major version, and PTX (`compute_80`) on all later GPUs."""
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    capability = torch.cuda.get_device_capability(gpu)
    return not builds or any(  # a build for AMD's GPUs names none
        capability >= (int(major), int(minor)) and (kind == "compute" or capability[0] == int(major))
        for kind, major, minor in builds
    )


def _memory_limits() -> Iterator[int]:
    """Of this process's control group and of those above it. A container sees its own group as the root."""
    for line in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            root, name = _CGROUPS, "memory.max"  # version 2
        elif "memory" in controllers.split(","):
            root, name = _CGROUPS / "memory", "memory.limit_in_bytes"
        else:
            continue
        own = Path(group.lstrip("/"))
        for file in (root / folder / name for folder in (own, *own.parents)):
            if os.access(file, os.R_OK) and (limit := file.read_text().strip()).isdigit():
                yield int(limit)

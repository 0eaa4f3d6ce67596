"""Independent random streams from the run's one seed."""

import contextlib
import importlib
import os
import random
import sys
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np


def derive_seed(seed: int, purpose: str, index: int = 0) -> int:
    """A seed for one purpose, far from every other.

    Vector environments give environment i the seed + i, so neighbouring seeds would share episodes.
    The result leaves room for that sum in the int32 that some simulators take.
    """
    entropy = [seed, zlib.crc32(purpose.encode()), index]
    return int(np.random.SeedSequence(entropy).generate_state(1)[0]) >> 2


def hash_seed() -> str | None:
    """The PYTHONHASHSEED that this process has. Without one, each process orders a set of strings differently."""
    seed = os.environ.get("PYTHONHASHSEED", "")
    return seed if seed.isdigit() else None


def seed_globals(seed: int) -> None:
    """The generators that a simulator draws from without having one of its own. It does not import torch."""
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def global_random_state() -> list[Any]:
    torch = importlib.import_module("torch")
    on_gpu = [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
    return [random.getstate(), np.random.get_state(), torch.get_rng_state(), *on_gpu]


def set_global_random_state(state: list[Any]) -> None:
    torch = importlib.import_module("torch")
    setters: list[Any] = [random.setstate, np.random.set_state, torch.set_rng_state, torch.cuda.set_rng_state]
    for restore, values in zip(setters, state, strict=False):
        restore(values)


@contextlib.contextmanager
def own_random_state() -> Iterator[None]:
    """The global generators are the caller's again afterwards."""
    callers = global_random_state()
    try:
        yield
    finally:
        set_global_random_state(callers)

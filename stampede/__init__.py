"""Reinforcement learning on Ray, with CUDA-graphed policies and updates.

Importing this is quick: torch is loaded when a name is first used, and Ray when a run trains on it.
"""

import importlib
from typing import TYPE_CHECKING, Any

from stampede.errors import BadInput, RunFailure

if TYPE_CHECKING:
    from stampede.service.api import (
        Callback,
        Estimate,
        Player,
        Score,
        Summary,
        TeamPlayer,
        TensorEnv,
        compare,
        estimate,
        evaluate,
        export,
        load_policy,
        record,
        resume,
        train,
        trust,
    )

__all__ = [
    "BadInput",
    "Callback",
    "Estimate",
    "Player",
    "RunFailure",
    "Score",
    "Summary",
    "TeamPlayer",
    "TensorEnv",
    "compare",
    "estimate",
    "evaluate",
    "export",
    "load_policy",
    "record",
    "resume",
    "train",
    "trust",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'stampede' has no attribute {name!r}")
    return getattr(importlib.import_module("stampede.service.api"), name)


def __dir__() -> list[str]:
    return __all__

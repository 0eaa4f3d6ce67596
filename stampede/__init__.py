"""Reinforcement learning on Ray, with CUDA-graphed policies and updates.

Importing this is quick: torch is loaded when a name is first used, and Ray when a run trains on it.
"""

import importlib
from typing import TYPE_CHECKING, Any

from stampede.errors import BadInput, RunFailure

if TYPE_CHECKING:
    from stampede.client import Client
    from stampede.service.api import (
        Answer,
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
    from stampede.service.serving.server import serving

__all__ = [
    "Answer",
    "BadInput",
    "Callback",
    "Client",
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
    "serving",
    "train",
    "trust",
]
_ELSEWHERE = {"Client": "stampede.client", "serving": "stampede.service.serving.server"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'stampede' has no attribute {name!r}")
    return getattr(importlib.import_module(_ELSEWHERE.get(name, "stampede.service.api")), name)


def __dir__() -> list[str]:
    return __all__

"""Stampede from Python. Mistakes raise `BadInput` and failed runs `RunFailure`; only training on Ray imports Ray."""

# ruff: noqa: F401 (the package `stampede` gets its public names from here)

from collections.abc import Sequence
from pathlib import Path

from stampede.actors.score import Score
from stampede.envs.batched.tensor_env import TensorEnv
from stampede.errors import BadInput, RunFailure
from stampede.estimation.estimate import Estimate
from stampede.player import Answer, Player, TeamPlayer
from stampede.service.callbacks import Callback
from stampede.service.comparison.compare import compare
from stampede.service.config.load import Overrides, Request
from stampede.service.files.folder import Summary
from stampede.service.files.stored import trust
from stampede.service.trained.estimate import estimate
from stampede.service.trained.evaluate import evaluate
from stampede.service.trained.export import export
from stampede.service.trained.handover import load_policy
from stampede.service.trained.record import record
from stampede.service.training.resume import resumed_request
from stampede.service.training.start import run_request
from stampede.working_folder import as_command


def train(source: str | Path, overrides: Overrides | None = None, callbacks: Sequence[Callback] = ()) -> Summary:
    """What `stampede train` does. `source` is a preset or a YAML file; `overrides` maps dotted keys to values.

    A factory, a wrapper or an encoder may be given as the class or function itself.
    """
    return run_request(Request.read(source, overrides or {}), None, callbacks)


@as_command()
def resume(
    run: str | Path,
    overrides: Overrides | None = None,
    checkpoint: str = "latest",
    callbacks: Sequence[Callback] = (),
) -> Summary:
    """What `stampede resume` does, from the `latest` checkpoint or from that of the `best` policy."""
    return run_request(resumed_request(run, overrides or {}), checkpoint, callbacks)

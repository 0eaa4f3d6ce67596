"""Making the user's batch of environments, whichever library it is written for."""

import contextlib
import copy
import functools
import os
from typing import Any, Self

from gymnasium.vector import SyncVectorEnv, VectorEnv

from stampede.envs.batched.base import BatchedEnv
from stampede.envs.batched.flat import FlatBatch
from stampede.envs.batched.kept import KeptBatch
from stampede.envs.batched.libraries import adapter_for, check_size, is_of, spec_of
from stampede.envs.batched.tensor_env import TensorEnv
from stampede.envs.batched.transforms import check_transforms, take_out_normalizers
from stampede.envs.batched.vector_wrappers import VectorWrappers
from stampede.envs.config import EnvConfig
from stampede.envs.source import EnvSource, Source
from stampede.envs.spec import Spec
from stampede.envs.wrapping.adjustments import check_no_normalizer_is_left
from stampede.envs.wrapping.conversion import Conversion
from stampede.envs.wrapping.layers import names_of, wrapped, wrapper_for
from stampede.errors import BadInput
from stampede.importing import check_arguments, import_callable
from stampede.machine import usable_gpus
from stampede.seeds import own_random_state, seed_globals

_FEW = 2  # environments
_made_here: set[str] = set()  # the factories that have made a batch in this process


class VectorSource(Source):
    """`probe` makes a batch of `count` environments under `seed`, and keeps it for the next `make_batch`.

    After that the source knows whether its batches reset in the `same_step`, and whether they can be `captured`.
    """

    batched = True
    why_no_hindsight = "that needs env.id or env.factory, not a batch"

    def __init__(self, config: EnvConfig, count: int = _FEW, seed: int = 0) -> None:
        _share_the_gpu()
        super().__init__(config)
        self._seed, self.same_step, self.captured = seed, False, False
        self._vector_wrappers = VectorWrappers(config)
        self._factory = import_callable(self.name, "env.vector_factory")
        if taken := {"num_envs", "device"} & config.kwargs.keys():
            raise BadInput(
                f"env.kwargs.{min(taken)} is Stampede's to give. Set actors.envs and learner.device instead."
            )
        check_arguments(self._factory, self.name, num_envs=1, device="cpu", **config.kwargs)
        self._wrappers = [wrapper_for(entry) for entry in config.wrappers]
        self.makers = [self._factory, *self._wrappers]
        runs_anywhere = isinstance(self._factory, type) and issubclass(self._factory, TensorEnv)
        self.device = "cuda" if not runs_anywhere and usable_gpus() else "cpu"
        self.kept, self._lends = KeptBatch(None, count, self.device), False

    def on(self, device: str) -> Self:
        source = copy.copy(self)
        source.device = "cuda" if device == "cuda" else "cpu"
        return source

    def for_a_trial(self, count: int) -> tuple[Source, int]:
        """This source lends the batch that it keeps, at its full size."""
        if not self.kept.batch:
            return self, count
        lending = self.on(self.kept.device)
        lending._lends = True
        return lending, self.kept.count

    def without_kept_batch(self) -> Self:
        """This source for a role that must leave the kept batch to another, as the evaluator does to the learner."""
        source = copy.copy(self)
        source.kept = KeptBatch(None, self.kept.count, self.device)
        return source

    def close(self) -> None:
        self.kept.close()

    def make_batch(self, spec: Spec, count: int) -> FlatBatch:
        if self._lends and self.kept.batch:
            return _LentBatch(self.kept.batch, spec, self.config, count, self.device)
        if not (batch := self.kept.take(count, self.device)):
            env = self._make(count)
            batch = self._adapter(self._vector_wrappers.apply(env) if isinstance(env, VectorEnv) else env, count)
        return FlatBatch(batch, spec, self.config, count, self.device)

    def probe(self) -> Spec:
        count = self.kept.count
        with own_random_state(), contextlib.ExitStack() as on_failure:
            seed_globals(self._seed)
            env = wrapped(raw := self._make_raw(count), self._wrappers)
            on_failure.callback((batch := self._adapter(env, count)).close)
            self.same_step, self.captured = batch.same_step, isinstance(env, TensorEnv)
            self.shows_generators = isinstance(env, VectorEnv) and isinstance(env.unwrapped, TensorEnv | SyncVectorEnv)
            self.code = names_of(env, self._factory, self._wrappers)
            if isinstance(env, VectorEnv):
                batch = self._adapter(self._adjusted_vector_env(raw, env), count)
            elif not self.config.legacy:
                self._check_other_library(env, count)
            batch.is_new = True
            spec, self.kept = spec_of(batch, self.config), KeptBatch(batch, count, self.device)
            on_failure.pop_all()
        self.notices += [*self._vector_wrappers.inner.describe(), *self.adjustments.describe()]
        return spec

    def _adjusted_vector_env(self, raw: Any, env: Any) -> Any:
        wrappers = self._vector_wrappers
        if self.config.legacy:
            return wrappers.apply(env)
        check_no_normalizer_is_left(env := wrappers.inspect(raw, env, self.device))
        self.adjustments, self.conversion = wrappers.outer, wrappers.conversion
        return env

    def _check_other_library(self, env: Any, count: int) -> None:
        if is_of("torchrl", env):
            check_transforms(env, functools.partial(self._make, count))
        check_no_normalizer_is_left(env)
        self.conversion = Conversion([getattr(wrap.func, "__name__", "a wrapper") for wrap in self._wrappers])

    def _adapter(self, env: Any, count: int) -> BatchedEnv:
        check_size(env, count, self.name)
        if is_of("torchrl", env) and not self.config.legacy:
            self.adjustments = take_out_normalizers(env)
        make_again = functools.partial(self._make, count)
        return adapter_for(env, self.name, make_again, self.adjustments.scored_beneath is not None)

    def _make(self, count: int) -> Any:
        return wrapped(self._make_raw(count), self._wrappers)

    def _make_raw(self, count: int) -> Any:
        _share_the_gpu()
        try:
            env = self._factory(num_envs=count, device=self.device, **copy.deepcopy(self.config.kwargs))
        except Exception as error:
            if self.name not in _made_here:
                raise
            raise BadInput(
                f"{self.name} has made one batch in this process, but not another: {error!r}. If it allows only one, "
                "start a new process for each run, and either set run.backend=ray, which gives evaluation a process of "
                "its own, or eval.episodes=0."
            ) from error
        _made_here.add(self.name)
        return env


class _LentBatch(FlatBatch):
    def close(self) -> None:
        """The batch stays open for whoever plays it next."""


def source_for(config: EnvConfig, count: int = _FEW, seed: int = 0) -> Source:
    """`count` and `seed` are for the batch that a `VectorSource` inspects and keeps."""
    return EnvSource(config) if config.vector_factory is None else VectorSource(config, count, seed)


def _share_the_gpu() -> None:
    """Keeps JAX from taking most of the GPU's memory."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

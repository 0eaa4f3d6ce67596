"""The adapter from any library's batch of environments to `EnvBatch`. It reads nothing back from a device."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from stampede.arrays import Array, Batch, library_of, select, to_numpy
from stampede.envs.batch import FINAL, EnvBatch, Totals
from stampede.envs.batched.base import BatchedEnv, BatchStep, Observed, as_tensor
from stampede.envs.batched.log import BatchLog
from stampede.envs.calls import EnvCall
from stampede.envs.config import EnvConfig
from stampede.envs.spaces.dummy import random_observations
from stampede.envs.spec import MASK, Spec
from stampede.envs.steps.costs import COST, entry_of
from stampede.envs.steps.info import LIVES, columns_of, named_entries
from stampede.envs.steps.observed import Misfit, entries, newest_frames, store
from stampede.tensors import torch_type


class FlatBatch(EnvBatch):
    """Gives tensors on `device`, or numpy arrays if that is None. It checks shapes and types, but no values."""

    def __init__(self, batch: BatchedEnv, spec: Spec, config: EnvConfig, count: int, device: str | None) -> None:
        self._batch, self._spec, self._lanes, self._device = batch, spec, count * spec.agents, device
        self.same_step, self._counts_lives = batch.same_step, config.terminal_on_life_loss
        self._layout = {part.key: (part.shape, part.dtype) for part in spec.observed_parts}
        self._layout |= {MASK: ((sum(spec.choices),), np.dtype(bool))} if spec.masked else {}
        self.on_host, self._log = device is None, BatchLog()
        self._info: Mapping[str, Any] = {}

    @property
    def env(self) -> Any:
        return self._batch.env

    def reset(self, seed: int, first: int = 0) -> Batch:
        with torch.no_grad():
            return self._observed(self._batch.reset(seed + first))

    def step(self, commands: Any, acting: Any = None) -> Batch:
        with contextlib.nullcontext() if self.on_host else torch.no_grad():
            played = self._batch.step(self._spec.action_tree.nest(commands, self._converted))
        step = self.flattened(played)
        self._info = played.last_info
        self._log.add(played.log, step)
        return step

    def flattened(self, played: BatchStep) -> Batch:
        step = self._observed(played.observed) | {
            "reward": self._array(played.reward, "reward", (), np.float32),
            "score": self._array(played.reward if played.score is None else played.score, "reward", (), np.float64),
            "terminated": self._array(played.terminated, "terminated", (), bool),
            "truncated": self._array(played.truncated, "truncated", (), bool),
        }
        if self._counts_lives:
            lives = played.observed.info.get(LIVES, library_of(step["reward"]).zeros_like(step["reward"]))
            step[LIVES] = self._array(lives, LIVES, (), np.float32)
        if self._spec.costs:  # a lane that has been reset in this step has the step's info in `last_info`
            ended = step["terminated"] | step["truncated"]
            step[COST] = select(ended, self._costs(played.last_info, step), self._costs(played.observed.info, step))
        return step | self._final(played.final, step) if self.same_step else step

    def measures(self, lanes: Any) -> Batch:
        return self.measures_in(self._info)

    def info(self, lane: int) -> Any:
        by_lane = (each for each in named_entries(self._info) if getattr(each[1], "shape", ())[:1] == (self._lanes,))
        return {name: values[lane] for name, values, given in by_lane if given is None or given[lane]}

    def measures_in(self, info: Mapping[str, Any]) -> Batch:
        measures = {}
        for name, values, given in columns_of(info, self._lanes):
            values = self._array(values, name, (), np.float64)
            given = None if given is None else self._array(given, name, (), bool)
            measures[name] = values if given is None else library_of(values).where(given, values, np.nan)
        return measures

    def call(self, call: EnvCall) -> None:
        call.apply(self.env)

    def array(self, values: Array) -> Any:
        return self._converted(values, values.dtype)

    def random_step(self, rng: np.random.Generator) -> Batch:
        """A made-up step with the keys and types of a real one, for an audit."""
        spec, lanes = self._spec, self._lanes
        seen, final = (newest_frames(spec, random_observations(spec, lanes, rng)) for _ in range(2))
        step = {key: seen[key] for key in self._layout}
        step |= {"reward": rng.standard_normal(lanes, np.float32), "score": rng.standard_normal(lanes)}
        step |= {key: rng.random(lanes) < 0.25 for key in ("terminated", "truncated")}
        if self._counts_lives:
            step[LIVES] = rng.integers(3, size=lanes).astype(np.float32)
        if spec.costs:
            step[COST] = rng.random((lanes, len(spec.costs)))
        if self.same_step:
            step |= {FINAL + key: final[key] for key in self._layout} | {"lacks_final": rng.random(lanes) < 0.25}
        return {key: self.array(values) for key, values in step.items()}

    def render(self) -> Any:
        return (self.env.render() or [None])[0]

    def take_totals(self) -> Totals:
        return self._log.take_totals()

    def close(self) -> None:
        self._batch.close()

    def _costs(self, info: Mapping[str, Any], step: Batch) -> Any:
        """Gymnasium fills in 0 for the lanes that lack a key."""
        xp, given = library_of(step["score"]), {key: entry_of(info, key) for key in self._spec.costs}
        nothing = xp.zeros_like(step["score"])
        return xp.stack([nothing if x is None else self._array(x, key, (), np.float64) for key, x in given.items()], 1)

    def _final(self, final: Observed | None, step: Batch) -> Batch:
        """A step has the same keys whether or not it has final observations, as a graph needs."""
        xp = library_of(step["reward"])
        if final is None or final.observation is None:
            observed, lacking = {key: step[key] for key in self._layout}, xp.ones_like(step["truncated"])
        else:
            observed = self._observed(final)
            lacking = self._batch.blanks([observed[part.key] for part in self._spec.observed_parts])
        lacking = xp.zeros_like(step["truncated"]) if lacking is None else lacking
        return {FINAL + key: values for key, values in observed.items()} | {"lacks_final": lacking}

    def _observed(self, observed: Observed) -> Batch:
        """A mask that is not given allows nothing."""
        found = entries(self._spec, observed.observation, observed.info, 0, batched=True)
        arrays = {key: self._array(value, key, *self._layout[key]) for key, value in found}
        if self._spec.masked and MASK not in arrays:
            arrays[MASK] = self._converted(np.zeros((self._lanes, *self._layout[MASK][0])), bool)
        return arrays

    def _array(self, values: Any, name: str, shape: tuple[int, ...], dtype: Any) -> Any:
        """`values` as [lanes, *shape]. They may also come with a last dimension of 1."""
        shape = (self._lanes, *shape)
        if self.on_host and isinstance(values, np.ndarray) and values.shape == shape and values.dtype <= dtype:
            return values.astype(dtype)  # the usual case, which has nothing to check
        values = to_numpy(values) if self.on_host else as_tensor(values)
        if values.shape not in (shape, (*shape, 1)):
            raise Misfit(0, f"{name} has shape {tuple(values.shape)} instead of {shape}")
        if self.on_host:
            store(array := np.empty(shape, dtype), values.reshape(shape), name, 0)
            return array
        kind = torch_type(dtype)
        if values.is_floating_point() and not (kind.is_floating_point or kind == torch.bool):
            raise Misfit(0, f"{name} is given as {values.dtype}, but its space has {kind}, which would round it")
        return values.to(self._device, kind).reshape(shape)

    def _converted(self, values: Any, dtype: Any) -> Any:
        return values.astype(dtype) if self.on_host else as_tensor(values).to(self._device, torch_type(dtype))

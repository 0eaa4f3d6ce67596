"""Sums over steps and episodes. They are kept where the environments are, and the host reads them now and then."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from stampede.arrays import Batch, is_tensor, library_of
from stampede.envs.batch import Totals
from stampede.envs.steps.info import MOST_KEYS
from stampede.tensors import start_to_host

_MOST_SUMS = 4 * MOST_KEYS


class Statistics:
    """Each lane has sums of its own, so that on a GPU adding to them fuses with the step's other kernels."""

    def __init__(self, zeros: Any, agents: Sequence[str]) -> None:
        """`zeros` has a float64 for each lane. `agents` are a team's, or none."""
        self._zeros, self._agents = zeros, agents
        self.sums: Batch = {}
        self.counts: Batch = {}
        self._totals: Totals = {}

    def add(self, name: str, values: Any, counted: Any = None) -> None:
        """Adds the lanes in the mask `counted` to a mean. A graph can only add to names that were used before it."""
        xp = library_of(self._zeros)
        if name not in self.sums:
            self.sums[name], self.counts[name] = xp.zeros_like(self._zeros), xp.zeros_like(self._zeros)
        total, count = self.sums[name], self.counts[name]
        total += values if counted is None else xp.where(counted, values, 0)
        count += 1 if counted is None else counted

    def add_measures(self, measures: Batch, ended: Any) -> None:
        for key, values in measures.items():
            if (name := f"train/info/{key}") in self.sums or len(self.sums) < _MOST_SUMS:
                self.add(name, values, ended & library_of(values).isfinite(values))

    def start_reading(self) -> Callable[[], dict[str, float]]:
        """Begins new sums. The result waits for the sums so far, keeps them for `take_totals`, and returns them."""
        names = list(self.sums)
        if not names:
            return dict
        stacked = library_of(self._zeros).stack(self._arrays())
        read = start_to_host({"all": stacked.reshape(2, len(names), -1, max(1, len(self._agents))).sum(2)})
        self.clear()

        def wait() -> dict[str, float]:
            sums, counts = read()["all"].tolist()  # [name, agent] each
            for name, by_agent, terms in zip(names, sums, counts, strict=True):
                if name == "train/return":  # a team's return is the sum of its agents', who all end together
                    self._keep(name, sum(by_agent), terms[0])
                    for agent, own in zip(self._agents, by_agent, strict=False):
                        self._keep(f"train/agent_return/{agent}", own, terms[0])
                elif name.startswith(("train/", "actors/")):
                    self._keep(name, sum(by_agent), sum(terms))
            return dict(zip(names, map(sum, sums), strict=True))

        return wait

    def take_totals(self) -> Totals:
        """The totals of all sums that have been read since the last call."""
        totals, self._totals = self._totals, {}
        return totals

    def clear(self) -> None:
        if self.sums and is_tensor(self._zeros):
            torch._foreach_zero_(self._arrays())
        else:
            for array in self._arrays():
                array.fill(0)

    def _arrays(self) -> list[Any]:
        return [*self.sums.values(), *self.counts.values()]

    def _keep(self, name: str, total: float, terms: float) -> None:
        if terms:
            before, terms_before = self._totals.get(name, (0, 0))
            self._totals[name] = before + total, terms_before + terms

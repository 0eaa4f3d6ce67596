"""What a colocated collector counts. It is summed on the device, and the host reads it once for each chunk."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stampede.actors.report import Total
from stampede.envs.batched.base import as_tensor
from stampede.envs.info import MOST_KEYS, columns_of, is_numeric_array, named_entries
from stampede.tensors import Buffers, start_to_host

_MOST_LOGGED = 4 * MOST_KEYS


class EpisodeStatistics(nn.Module):
    """Each lane has sums of its own, so that adding to them fuses with the step's other kernels."""

    def __init__(self, lanes: int, agents: Sequence[str], device: torch.device) -> None:
        super().__init__()
        self._agents = agents
        self.score = nn.Buffer(torch.zeros(lanes, dtype=torch.float64, device=device))
        self.sums, self.counts = Buffers({}), Buffers({})
        self._logged: defaultdict[str, list[Any]] = defaultdict(list)
        self._log: Mapping[str, Any] = {}  # the latest
        self._entries: dict[str, tuple[Any, Tensor]] = {}  # each name's latest value, and its mean
        self._replaces_log = False
        self._totals: defaultdict[str, Total] = defaultdict(Total)

    def add(self, name: str, values: Tensor, counted: Tensor | None = None) -> None:
        """Toward the mean `name`, where `counted`. A graph can only add to names that were used before it."""
        if name not in self.sums.names:
            for buffers in (self.sums, self.counts):
                buffers.add(name, torch.zeros_like(self.score))
        self.sums[name].add_(values if counted is None else torch.where(counted, values, 0))
        self.counts[name].add_(1 if counted is None else counted)

    def add_step(self, reward: Tensor, length: Tensor, ended: Tensor) -> None:
        score = self.score + reward
        self.add("train/return", score, ended)
        self.add("train/length", length, ended)
        self.score.copy_(torch.where(ended, 0, score))

    def add_info(self, info: Mapping[str, Any], ended: Tensor) -> None:
        for name, values, given in columns_of(info, len(ended)):
            if f"train/info/{name}" in self.sums.names or len(self.sums.names) < _MOST_LOGGED:
                values = as_tensor(values).to(self.score).flatten()
                counted = ended & values.isfinite()
                self.add(
                    f"train/info/{name}", values, counted if given is None else counted & as_tensor(given).to(ended)
                )

    def add_log(self, log: Mapping[str, Any], ended: Tensor) -> None:
        """Numbers about the whole batch. Of an array, the mean of the lanes that have it counts.

        A batch may hand back its last log until it has news, so an entry that was left standing does not count again.
        """
        standing, self._log = log is self._log, log
        self._replaces_log |= bool(log and self._entries) and not standing
        for key, value, given in named_entries(log):
            name = f"env/{key.strip('/')}"
            if (name in self._entries or len(self._entries) < _MOST_LOGGED) and _is_numeric(value):
                mean = as_tensor(value if given is None else value[given]).float().mean()
                (before, mean_before), self._entries[name] = self._entries.get(name, (None, mean)), (value, mean)
                if standing and value is before:
                    # In a log that is changed in place, the end of an episode may have written the same value again.
                    news = (mean != mean_before) | (not self._replaces_log and ended.any())
                    mean = torch.where(news, mean, torch.nan)
                self._logged[name].append(mean)

    def start_reading(self) -> Callable[[], dict[str, float]]:
        """Begins new sums. The result waits for those so far, keeps them for `take_totals`, and returns them."""
        sums, agents = list(self.sums.names), max(1, len(self._agents))
        read = start_to_host({"all": torch.stack(self._all()).view(2, len(sums), -1, agents).sum(2)})
        self.clear()

        def wait() -> dict[str, float]:
            by_agent, terms = read()["all"].tolist()
            for name, each, counted in zip(sums, by_agent, terms, strict=True):
                # A team's return is its agents' sum, and they all end together.
                self._keep(name, sum(each), counted[0] if name == "train/return" else sum(counted))
                for agent, own in zip(self._agents if name == "train/return" else (), each, strict=False):
                    self._keep(f"train/agent_return/{agent}", own, counted[0])
            return dict(zip(sums, map(sum, by_agent), strict=True))

        return wait

    def clear(self) -> None:
        torch._foreach_zero_(self._all())

    def take_totals(self) -> dict[str, Total]:
        """By the name of their metric, since the last call."""
        for name, logged in self._logged.items():
            values = torch.stack([value.to(logged[-1].device) for value in logged]).cpu()
            self._keep(name, float(values[values.isfinite()].sum()), int(values.isfinite().sum()))
        totals = dict(self._totals)
        self._totals.clear()
        self._logged.clear()
        return totals

    def _all(self) -> list[Tensor]:
        return [*self.sums.buffers(), *self.counts.buffers()]

    def _keep(self, name: str, total: float, terms: float) -> None:
        if terms and name.startswith(("train/", "actors/", "env/")):
            self._totals[name] = self._totals[name].plus(Total(total, terms))


def _is_numeric(value: Any) -> bool:
    return isinstance(value, int | float) or is_numeric_array(value)

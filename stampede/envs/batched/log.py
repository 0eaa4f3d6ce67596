"""The numbers that a library's batch logs about itself as a whole, such as the level of a curriculum."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from stampede.arrays import Batch
from stampede.envs.batch import Totals
from stampede.envs.batched.base import as_tensor
from stampede.envs.steps.info import MOST_KEYS, is_numeric_array, named_entries

_MOST_LOGGED = 4 * MOST_KEYS


class BatchLog:
    """A batch may hand back its last log until it has news, so an entry that was left standing does not count again."""

    def __init__(self) -> None:
        self._means: defaultdict[str, list[Tensor]] = defaultdict(list)
        self._log: Mapping[str, Any] = {}  # the latest
        self._entries: dict[str, tuple[Any, Tensor]] = {}  # each name's latest value, and its mean
        self._replaces_log = False

    def add(self, log: Mapping[str, Any], step: Batch) -> None:
        """Adds one step's log. An array in it counts as its mean over the lanes that have it."""
        standing, self._log = log is self._log, log
        self._replaces_log |= bool(log and self._entries) and not standing
        for key, value, given in named_entries(log):
            name, numeric = f"env/{key.strip('/')}", isinstance(value, int | float) or is_numeric_array(value)
            if numeric and (name in self._entries or len(self._entries) < _MOST_LOGGED):
                mean = as_tensor(value if given is None else value[given]).float().mean()
                (before, mean_before), self._entries[name] = self._entries.get(name, (None, mean)), (value, mean)
                if standing and value is before:
                    # In a log that is changed in place, the end of an episode may have written the same value again.
                    rewritten = not self._replaces_log and as_tensor(step["terminated"] | step["truncated"]).any()
                    mean = torch.where((mean != mean_before) | rewritten, mean, torch.nan)
                self._means[name].append(mean)

    def take_totals(self) -> Totals:
        totals: Totals = {}
        for name, means in self._means.items():
            values = torch.stack([mean.to(means[-1].device) for mean in means]).cpu()
            if (finite := values[values.isfinite()]).numel():
                totals[name] = float(finite.sum()), finite.numel()
        self._means.clear()
        return totals

"""The fixed opponents that a run's policies are rated against: random play, rated 0, and a ladder of earlier ones."""

import contextlib
from collections import deque

from stampede.actors.matches import Rung
from stampede.envs.spec import Spec
from stampede.policies.weights import Weights
from stampede.service.files.async_writer import AsyncWriter
from stampede.service.files.policy_file import PolicyFile
from stampede.service.files.storage import Storage
from stampede.service.files.tensor_file import Damaged
from stampede.service.objective import Objective, Result

_GAP = 100  # rating points; a policy that is so far ahead takes 64% of the points
_PLAYED = 2  # only the highest rungs are played, since lower ones would lose nearly every game


class Ladder:
    """A policy that is well ahead of the highest rung becomes the next. Saved rungs keep the scale on a resume."""

    def __init__(self, folder: Storage, writer: AsyncWriter, spec: Spec, objective: Objective) -> None:
        self._folder, self._writer, self._spec, self._objective = folder, writer, spec, objective
        self.highest, self._count = deque[Rung](maxlen=_PLAYED), 0
        if objective.name != "rating":
            return
        while rung := self._read(f"rung-{self._count + 1}"):
            self.highest.append(rung)
            self._count += 1
        # If rungs have been lost, the best policy keeps the scale. No later rating might reach its own otherwise.
        if (best := self._read("best")) and self._is_ahead(best.rating):
            self.highest.append(best)

    def offer(self, weights: Weights, result: Result) -> None:
        if self._is_ahead(result.objective):
            self._count += 1
            self.highest.append(Rung(weights, result.objective))
            name, file = f"rung-{self._count}", PolicyFile(weights, self._spec, result, self._objective.criteria)
            self._writer.write(f"the ladder's {name}", lambda: file.write(self._folder, name))

    def _is_ahead(self, rating: float) -> bool:
        return rating >= (self.highest[-1].rating if self.highest else 0) + _GAP

    def _read(self, name: str) -> Rung | None:
        """None if the file is missing or damaged, or if its policy was rated under other conditions."""
        with contextlib.suppress(Damaged):
            file = PolicyFile.read(self._folder, name) if self._folder.exists(PolicyFile.name(name)) else None
            if file and file.result and self._objective.is_judged_alike(file.criteria):
                return Rung(file.weights, file.result.objective)
        return None

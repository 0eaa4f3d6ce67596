"""The fixed opponents that a run's policies are rated against: random play, rated 0, and a ladder of earlier ones."""

import itertools
from collections import deque

from stampede.actors.matches import Rung
from stampede.envs.spec import Spec
from stampede.policies.weights import Weights
from stampede.redaction import redacted
from stampede.service.files.async_writer import AsyncWriter
from stampede.service.files.policy_file import PolicyFile
from stampede.service.files.storage import Storage
from stampede.service.objective import Objective, Result

_GAP = 100  # rating points; a policy that is so far ahead takes 64% of the points
_PLAYED = 2  # rungs; those below them would lose nearly every game


class Ladder:
    """A policy that is well ahead of the highest rung becomes the next. Saved rungs keep the scale on a resume."""

    def __init__(self, folder: Storage, writer: AsyncWriter, spec: Spec, objective: Objective) -> None:
        self._folder, self._writer, self._spec, self._criteria = folder, writer, spec, objective.criteria
        self.highest = deque[Rung](maxlen=_PLAYED)
        for self._count in itertools.count():
            name = f"rung-{self._count + 1}"
            file = PolicyFile.read(folder, name) if folder.exists(PolicyFile.name(name)) else None
            if not (file and file.result and redacted(file.criteria, ()) == redacted(self._criteria, ())):
                break
            self.highest.append(Rung(file.weights, file.result.objective))

    def offer(self, weights: Weights, result: Result) -> None:
        if result.objective >= (self.highest[-1].rating if self.highest else 0) + _GAP:
            self._count += 1
            self.highest.append(Rung(weights, result.objective))
            name, file = f"rung-{self._count}", PolicyFile(weights, self._spec, None, result, self._criteria)
            self._writer.write(f"the ladder's {name}", lambda: file.write(self._folder, name))

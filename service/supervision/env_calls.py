"""The calls that callbacks make to the training environments. Each new environment gets them all again."""

from collections.abc import Sequence

from stampede.envs.calls import EnvCall, FailedCall
from stampede.errors import BadInput, RunFailure

MOST_CALLS = 1_000_000


class EnvCalls:
    """Every call that callbacks have made to the training environments since the run began."""

    def __init__(self, made: Sequence[EnvCall] = (), possible: bool = True, answered: int = 0) -> None:
        """The first `answered` calls are known to have worked."""
        self.made, self.answered, self._possible = list(made), answered, possible
        self._proven = self.made[:answered]
        self.failure: FailedCall | None = None

    def add(self, call: EnvCall) -> None:
        if not self._possible:
            raise BadInput(f"call_envs({call.method!r}) has no training environments: the run learns from data alone.")
        if len(self.made) >= MOST_CALLS:
            raise BadInput(f"A run keeps at most {MOST_CALLS:,} calls of call_envs. Call it only when a value changes.")
        self.made.append(call)

    def hear(self, count: int, failure: FailedCall | None) -> None:
        """Takes the answer of a role that was sent the first `count` calls."""
        self.failure = self.failure or failure
        if not self.failure:
            self.answered = max(self.answered, count)

    def check(self) -> None:
        """Raises if a call has failed."""
        if failure := self.failure:
            remedy = "\nIt worked before this resume. Mend the environment, or take it out of callbacks.json."
            cause = failure.cause.rstrip() + remedy * (failure.call in self._proven)
            raise RunFailure(f"call_envs({failure.call.method!r}) failed: {cause}")

    def to_save(self, count: int) -> list[EnvCall]:
        """The first `count` calls, without a failed call that has never worked, since it would fail every resume."""
        failed = self.failure.call if self.failure and self.failure.call not in self._proven else None
        return [call for call in self.made[:count] if call != failed]

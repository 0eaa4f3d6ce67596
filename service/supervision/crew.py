"""All of a run's roles: how each is started, and what happens when one is lost."""

import functools
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import ray

from actors.chunks import DATASET, Chunk
from actors.errors import RunFailure
from actors.remote import Actor, Evaluator, Replay
from actors.replay.plan import TablePlan
from actors.seeds import derive_seed
from learner.remote import LearnerShell
from service import cluster
from service.dashboard.journal import Journal
from service.files.keeper import Keeper
from service.placement import Share, beside_gpu
from service.plan import Plan
from service.supervision.role import Lost, Preparation, Role
from service.task import pieces_of_dataset

_SHORT_LIFE = 60  # seconds of work
_POLL_SECONDS = 0.1


class Crew:
    def __init__(self, plan: Plan, start: int, keeper: Keeper, journal: Journal) -> None:
        """`start` counts the times that the run has been resumed."""
        self._plan, self._start, self._keeper, self._journal = plan, start, keeper, journal
        self._config, self._display = plan.config, journal.display
        self.now, self._polled_at = 0.0, time.monotonic()
        self.leaving = False  # then no role is replaced
        self._short_lives: Counter[str] = Counter()
        self._listed: dict[str, Any] = {}
        self._cpus_per_gpu = cluster.cpus_per_gpu()

        table = plan.learner.experience
        room = table.bytes if isinstance(table, TablePlan) else 0
        self.replay = self._role(
            "replay actor", Replay, Share(), self._prepare_replay, lambda: cluster.node_with_room(room)
        )
        self.learner = self._role("learner", LearnerShell, plan.learner_share, self._prepare_learner)
        self.actors = [
            self._role(f"actor {index}", Actor, plan.actor_share, functools.partial(self._prepare_actor, index))
            for index in range(self._config.actors.count or 0)
        ]
        self.evaluator: Role | None = None
        if plan.source:  # left to Ray, it could land on a head that offers no CPU, or on a trainer that has just ended
            self.evaluator = self._role(
                "evaluator", Evaluator, Share(), self._prepare_evaluator, lambda: cluster.node_with_most("CPU")
            )
        self.roles = [self.replay, self.learner, *self.actors, *filter(None, [self.evaluator])]

    def poll(self) -> None:
        """Waits a moment for results, hands them on, and replaces the roles that are lost."""
        references = [next(iter(role.calls)) for role in self.roles if role.calls]
        if references:
            ray.wait(references, timeout=_POLL_SECONDS)
        else:
            time.sleep(_POLL_SECONDS)
        references = [reference for role in self.roles for reference in role.calls]
        arrived = set(ray.wait(references, num_returns=len(references), timeout=0)[0]) if references else set()
        # Time for which the driver itself was suspended or busy counts against nobody.
        before, self._polled_at = self._polled_at, time.monotonic()
        self.now += min(1, self._polled_at - before)
        for role in self.roles:
            try:
                role.hear(arrived)
                self._check_silence(role)
            except Lost as loss:
                self._replace(role, loss)
            except RunFailure:
                role.end()  # nothing more is asked of it, not even a checkpoint
                raise
        self._list_roles()

    def _role(
        self,
        name: str,
        shell: type,
        share: Share,
        prepare: Callable[[Role], Preparation],
        place: Callable[[], Any] = lambda: None,
    ) -> Role:
        remote: Any = ray.remote(shell)
        share = beside_gpu(share, self._cpus_per_gpu)

        def launch() -> Any:
            return remote.options(num_cpus=share.cpus, num_gpus=share.gpus, scheduling_strategy=place()).remote()

        return Role(name, launch, prepare, lambda: self.now)

    def _prepare_replay(self, role: Role) -> Preparation:
        config, dataset, exchange = self._config, self._plan.dataset, role.handle
        experience = self._plan.learner.experience
        yield exchange.open.remote(self._plan.make_store(), experience.width * experience.chunk, config.run.steps)
        if dataset:
            poured = 0
            for rows in pieces_of_dataset(config, self._plan.spec, dataset):
                yield exchange.pour.remote(Chunk(DATASET, 0, 0, rows))
                self._display.count("loading rows", poured := poured + len(rows["step"]), dataset.rows)
        restored = False
        for piece in self._keeper.checkpoints.read_replay() if config.checkpoint.replay and self.actors else ():
            yield exchange.restore.remote(piece)
            restored = piece is None
        if restored:
            rows = (yield exchange.metrics.remote())["rows"]
            self._display.say(f"The replay table is back from its checkpoint with {rows:,} rows.")
        for index, actor in enumerate(self.actors):
            if actor.life and not actor.ready:
                yield exchange.excuse.remote(index, actor.life - 1)

    def _prepare_learner(self, role: Role) -> Preparation:
        saved = self._keeper.saved
        feed = yield role.handle.start.remote(self._plan.learner, saved)
        origin = f" It goes on from the checkpoint at update {saved.counters.updates:,}." if saved else ""
        self._display.say(f"The learner ({self._config.learner.device}) draws from {feed}.{origin}")

    def _prepare_actor(self, index: int, role: Role) -> Preparation:
        yield role.handle.start.remote(self._plan.make_collector(index, self._start, role.life), role.life)

    def _prepare_evaluator(self, role: Role) -> Preparation:
        seed = functools.partial(derive_seed, self._config.seed, "evaluator")
        yield role.handle.start.remote(self._plan.make_evaluation(), seed)

    def _check_silence(self, role: Role) -> None:
        config = self._config
        key, limit = ("faults.silence", config.faults.silence) if role.ready else ("run.patience", config.run.patience)
        if role.placed and role.seconds_silent > limit:
            raise Lost(f"has not answered for {key}={limit:g} seconds")

    def _replace(self, role: Role, loss: Lost) -> None:
        short = role.seconds_worked < _SHORT_LIFE
        self._short_lives[role.name] = self._short_lives[role.name] * short + 1
        role.end()
        if self.leaving:
            return
        details, allowed = f"\n\n{loss.details}".rstrip(), self._config.faults.restarts
        if self._short_lives[role.name] > allowed:
            raise RunFailure(f"The {role.name} {loss.what}, and faults.restarts={allowed} are used up.{details}")
        news = loss.what == "failed" or role.life == 0  # each traceback, but Ray's account of a death only once
        self._display.say(f"The {role.name} {loss.what}, and is being replaced.{details * news}")
        self._journal.count_restart("actors" if role in self.actors else role.name.split()[0])
        if role in self.actors and self.replay.placed:
            self.replay.call(self.replay.handle.excuse.remote(self.actors.index(role), role.life))
        role.begin()

    def _list_roles(self) -> None:
        listed = {role.name: role.placed | {"ready": role.ready} for role in self.roles if role.placed}
        if listed != self._listed:
            self._listed = listed
            self._keeper.write_json("roles.json", listed)

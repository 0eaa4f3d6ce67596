"""The calls that make a new process of each role ready for work, at a run's start and after a loss."""

import functools
import logging
from collections import Counter

from stampede.actors.actor import Actor, Pace
from stampede.actors.buffer_holder import BufferHolder
from stampede.actors.evaluator import Evaluator
from stampede.actors.replay_actor import ReplayActor
from stampede.actors.shard import Shard
from stampede.envs.calls import EnvCall
from stampede.learner.colocated import ColocatedWorker
from stampede.learner.experience import OffPolicy
from stampede.learner.worker import LearnerWorker
from stampede.replay.step_budget import StepBudget
from stampede.seeds import derive_seed
from stampede.service.dashboard.display import Display
from stampede.service.files.checkpoint_manager import CheckpointManager
from stampede.service.supervision.env_calls import EnvCalls
from stampede.service.supervision.handle import Preparation, WorkerHandle
from stampede.service.training.logged_data import pieces_of_dataset
from stampede.service.training.plan import Plan
from stampede.service.training.watchdog import each_within

log = logging.getLogger(__name__)

_LOSSES_BEFORE_ISOLATION = 3


class Preparations:
    def __init__(
        self, plan: Plan, checkpoints: CheckpointManager, display: Display, start: int, env_calls: EnvCalls
    ) -> None:
        """`start` counts the times that the run has been resumed."""
        self._plan, self._config, self._start = plan, plan.config, start
        self._checkpoints, self._display, self._shards = checkpoints, display, len(plan.learner.experience.shards)
        self._env_calls, self._calls_sent = env_calls, Counter[str]()

    def replay(self, actors: list[WorkerHandle], role: WorkerHandle) -> Preparation:
        experience, call = self._plan.learner.experience, role.process.call
        budget = StepBudget(self._config.run.steps, experience.sizes.width * experience.sizes.chunk)
        yield call(ReplayActor.open, experience.make_store, budget)
        if not self._shards:
            yield from self._fill_buffer(role)
        for index, actor in enumerate(actors):
            if actor.incarnation and not actor.ready:
                yield call(ReplayActor.mark_dead, index, actor.incarnation - 1)

    def shard(self, index: int, role: WorkerHandle) -> Preparation:
        experience = self._plan.learner.experience
        assert isinstance(experience, OffPolicy)
        yield role.process.call(Shard.open, experience.buffer, index)
        yield from self._fill_buffer(role, index)

    def _fill_buffer(self, role: WorkerHandle, shard: int = 0) -> Preparation:
        """Loads the dataset, and the played rows of the newest checkpoint, into a `BufferHolder`."""
        config, loaded = self._config, 0
        if dataset := self._plan.dataset:
            for rows in pieces_of_dataset(config, self._plan.spec, dataset):
                yield role.process.call(BufferHolder.load_dataset, rows)
                self._display.count("loading rows", loaded := loaded + len(rows["step"]), dataset.rows)
        pieces = self._checkpoints.read_replay(shard, self._shards or 1) if config.actors.count else iter(())
        for piece in each_within(config.run.patience, "Reading replay", pieces):
            held = yield role.process.call(BufferHolder.restore, piece)
            if piece is None:
                name = role.name if self._shards else "replay buffer"
                log.info(f"The {name} is back from its checkpoint with {held:,} rows.")
        yield role.process.call(BufferHolder.drop_unfinished_restore)

    def colocated(self, role: WorkerHandle) -> Preparation:
        yield from self.learner(role)
        yield from self._fill_buffer(role)
        make_collector = self._plan.make_collector(0, self._start, role.incarnation)
        yield role.process.call(ColocatedWorker.start_acting, make_collector)
        yield from self._catch_up(role)

    def learner(self, role: WorkerHandle) -> Preparation:
        saved = self._checkpoints.saved
        source = yield role.process.call(LearnerWorker.start, self._plan.learner, saved)
        origin = f" It goes on from the checkpoint at update {saved.counters.updates:,}." if saved else ""
        if (warm := self._plan.warm_start) and not saved:
            taken = yield role.process.call(LearnerWorker.warm_start, warm.state)
            origin = warm.describe_critics(taken)
        log.info(f"The learner ({self._config.learner.device}) samples from {source}.{origin}")

    def actor(self, index: int, role: WorkerHandle) -> Preparation:
        make_collector = self._plan_for(role).make_collector(index, self._start, role.incarnation)
        run = self._config.run
        pace = Pace(self._config.actors.count or 1, run.lockstep, own_process=run.backend == "ray")
        yield role.process.call(Actor.start, make_collector, role.incarnation, pace)
        yield from self._catch_up(role)

    def _plan_for(self, role: WorkerHandle) -> Plan:
        plan = self._plan.isolated() if role.losses >= _LOSSES_BEFORE_ISOLATION else self._plan
        if (plan.source, plan.eval_source) != (self._plan.source, self._plan.eval_source):
            log.info(f"The {role.name} keeps failing, so each of its environments now gets a process.")
        return plan

    def _catch_up(self, role: WorkerHandle) -> Preparation:
        """New environments get every call that was made of the ones before them."""
        self._calls_sent[role.name] = 0
        while calls := self._take_unsent_calls(role):
            failure = yield role.process.call(Actor.call_envs, calls, start_over=True)
            self._env_calls.hear(self._calls_sent[role.name], failure)
            self._env_calls.check()

    def _take_unsent_calls(self, role: WorkerHandle) -> list[EnvCall]:
        calls = self._env_calls.made[self._calls_sent[role.name] :]
        self._calls_sent[role.name] += len(calls)
        return calls

    def evaluator(self, role: WorkerHandle) -> Preparation:
        seed = functools.partial(derive_seed, self._config.seed, "evaluator")
        yield role.process.call(Evaluator.start, self._plan_for(role).make_evaluation(), seed)

    def send_new_env_calls(self, role: WorkerHandle) -> None:
        """Sends a role that plays and is ready the calls that callbacks have made since it was last sent any."""
        if calls := self._take_unsent_calls(role):
            hear = functools.partial(self._env_calls.hear, self._calls_sent[role.name])
            role.expect(role.process.call(Actor.call_envs, calls), hear)

"""The supervisor's decisions, with real roles in this process and faults planted in them."""

import dataclasses
import functools
import itertools
import re
from types import SimpleNamespace

import numpy as np
import pytest

from stampede.actors import actor
from stampede.actors.evaluation import Evaluation
from stampede.actors.evaluator import Evaluator
from stampede.actors.host_collector import HostCollector
from stampede.actors.rpc import Died
from stampede.errors import RunFailure
from stampede.learner.learner import Learner
from stampede.learner.saved import Counters
from stampede.learner.worker import LearnerWorker
from stampede.service.callbacks import Callbacks
from stampede.service.dashboard.display import Display
from stampede.service.dashboard.monitor import Monitor
from stampede.service.files.checkpoint_manager import CheckpointManager
from stampede.service.files.checkpoints import Checkpoints
from stampede.service.files.folder import RunFolder
from stampede.service.files.metrics_file import MetricsFile
from stampede.service.files.policy_file import PolicyFile
from stampede.service.launchers.local import LocalFuture, LocalLauncher, LocalWorker
from stampede.service.supervision import evaluations, group, supervisor
from stampede.signals import StopRequest
from tests.harness import plan_for


class Supervised:
    """Each poll takes a second of the supervisor's time, and is followed by `meddle`."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.polls, self.meddle = RunFolder(folder), 0, lambda: None
        self.stop, self.misplaced, self.cpus = StopRequest(), lambda movable: (), (1, 1)
        for module in (evaluations, group, supervisor):
            monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: self.polls))

    def run(self, *args, **overrides):
        plan, launcher = plan_for(*args, wandb__mode="disabled", eval__episodes=2, **overrides), LocalLauncher()
        wait, display = launcher.wait, Display()
        launcher.misplaced, launcher.cpus = self.misplaced, lambda: self.cpus

        def timed_wait(futures):
            self.polls += 1
            assert self.polls < 2000
            self.meddle()
            return wait(futures)

        launcher.wait = timed_wait
        self.checkpoints = CheckpointManager(self.folder, plan.config.checkpoint, plan.spec)
        self.monitor = Monitor(plan, "id", self.folder, self.checkpoints.writer, display, Counters(), began=0)
        self.group = group.WorkerGroup(plan, launcher, self.checkpoints, display)
        hooks = Callbacks([], plan.config, self.folder, resumed=False)
        self.supervisor = supervisor.Supervisor(
            plan.config, self.group, self.checkpoints, self.monitor, self.stop, hooks
        )
        try:
            return self.supervisor.run()
        finally:
            self.monitor.close(self.monitor.write_summary("", "", None), 10)
            self.checkpoints.close(10)

    def once(self, condition, action):
        def meddle():
            if condition():
                self.meddle = lambda: None
                action()

        self.meddle = meddle

    def column(self, key):
        return [row[key] for row in MetricsFile(self.folder).tail() if key in row]


@pytest.fixture
def run(tmp_path, monkeypatch):
    return Supervised(tmp_path, monkeypatch)


@pytest.mark.parametrize(("limit", "value"), [("steps", 300), ("updates", 30), ("seconds", 0.01)])
def test_each_limit_ends_the_run_with_a_checkpoint_and_an_evaluation_of_it(run, limit, value):
    assert run.run(eval__every_seconds=1e6, **{f"run__{limit}": value}) == ("finished", f"run.{limit}")
    assert run.checkpoints.saved.counters[:2] == run.monitor.counters[:2]
    assert run.column("eval/policy_steps") == [run.monitor.counters.env_steps]


def test_a_reached_target_is_the_last_evaluation(run, monkeypatch):
    scores, play = iter([1, 9, 0]), Evaluation.play

    def scripted(evaluation, seed):
        return dataclasses.replace((yield from play(evaluation, seed)), return_mean=next(scores))

    monkeypatch.setattr(Evaluation, "play", scripted)
    assert run.run(run__target_return=5, eval__every_seconds=3) == ("finished", "run.target_return")
    assert (run.column("eval/return"), run.checkpoints.best.return_mean) == ([1, 9], 9)


def test_a_signal_stops_the_run_with_a_checkpoint_and_no_evaluation(run):
    run.once(lambda: run.monitor.counters.updates, lambda: setattr(run.stop, "signal", "SIGTERM"))
    assert run.run(eval__every_seconds=1e6) == ("stopped", "SIGTERM")
    assert (run.checkpoints.saved.counters.updates > 0, run.column("eval/return")) == (True, [])


def test_a_role_that_dies_of_the_signal_that_stops_the_run_is_not_lost(run):
    def signal_every_process():
        run.stop.signal = "SIGTERM"
        run.group.actors[0].process.kill()

    run.once(lambda: run.monitor.counters.updates, signal_every_process)
    assert run.run(faults__restarts=0) == ("stopped", "SIGTERM")


def test_a_signal_during_the_start_saves_nothing(run):
    run.once(lambda: True, lambda: setattr(run.stop, "signal", "SIGINT"))
    assert (run.run(), run.checkpoints.saved) == (("stopped", "SIGINT"), None)


def test_checkpoints_come_at_their_interval(run, monkeypatch):
    times, save = [], LearnerWorker.save
    monkeypatch.setattr(LearnerWorker, "save", lambda worker: times.append(run.polls) or save(worker))
    monkeypatch.setattr(LearnerWorker.save, "__name__", "save")
    run.run(run__steps=2000, checkpoint__every_seconds=7, eval__every_seconds=1e6)
    assert {later - earlier for earlier, later in itertools.pairwise(times[:-1])} == {7}


@pytest.mark.parametrize("kind", ["learner", "replay", "evaluator", "actors"])
@pytest.mark.parametrize("preset", ["dqn-cartpole", pytest.param("ppo-cartpole", marks=pytest.mark.thorough)])
def test_a_dead_role_is_replaced_and_the_run_ends_at_its_limit(run, preset, kind):
    def kill():
        (run.group.actors[0] if kind == "actors" else getattr(run.group, kind)).process.kill()

    run.once(lambda: run.monitor.counters.updates, kill)
    assert run.run(preset, run__steps=300, run__target_return=None, checkpoint__every_seconds=5)[1] == "run.steps"
    assert run.group.restarts == {kind: 1}
    assert run.column("eval/policy_steps")[-1] >= 300


@pytest.mark.parametrize(
    "settings",
    [{}, {"replay__shards": 2}, {"env__vector_factory": "stampede.envs.batched.classic:CartPole"}],
    ids=["one buffer", "shards", "learner plays"],
)
def test_roles_leave_a_draining_node_without_losing_updates_or_the_buffer(run, settings, caplog):
    draining, before = [], {}

    def drain():
        draining.extend(role.process for role in run.group.roles)
        before.update(updates=run.monitor.counters.updates, steps=run.monitor.counters.env_steps)
        run.once(lambda: all(role.incarnation and role.ready for role in run.group.roles), stop)

    def stop():
        run.stop.signal = "SIGTERM"

    run.misplaced = lambda movable: draining
    run.once(lambda: run.monitor.counters.updates > 20, drain)
    ending = run.run(run__steps=None, run__target_return=None, checkpoint__every_seconds=1e6, **settings)
    assert (ending, run.group.restarts) == (("stopped", "SIGTERM"), {})
    assert {role.incarnation for role in run.group.roles} == {1}
    said = caplog.text.replace(",", "")
    assert sum(map(int, re.findall(r"back from its checkpoint with (\d+) rows", said))) >= before["steps"]
    assert int(re.search(r"checkpoint at update (\d+)", said)[1]) >= before["updates"]


@pytest.mark.parametrize(("lockstep", "moved"), [(False, ["actor 0", "evaluator"]), (True, [])])
def test_only_actors_and_the_evaluator_move_for_speed_and_none_in_lockstep(run, lockstep, moved):
    def all_that_may_once(movable):
        return [role.process for role in run.group.roles if role.process in movable and not role.incarnation]

    run.misplaced = all_that_may_once
    run.run(run__steps=300, run__lockstep=lockstep)
    assert [role.name for role in run.group.roles if role.incarnation] == moved


def test_a_start_on_a_node_that_has_gone_uses_up_no_restart(run, monkeypatch):
    deaths, locate = [LocalFuture(Died("died"))], LocalWorker.locate
    monkeypatch.setattr(LocalWorker, "locate", lambda own: deaths.pop() if deaths else locate(own))
    monkeypatch.setattr(LocalLauncher, "blames_node", lambda *_: True)
    assert (run.run(run__steps=300, faults__restarts=0)[0], run.group.learner.incarnation) == ("finished", 1)


@pytest.mark.parametrize(("cpus", "said"), [((3, 64), True), ((3, 6), False), ((40, 64), False)])
def test_a_run_on_a_mostly_idle_cluster_says_so(run, cpus, said, caplog):
    run.cpus = cpus
    run.run(run__steps=300)
    assert ("only about 3 of the 64 free CPUs" in caplog.text, "free CPUs. If" in caplog.text) == (said, said)


def test_a_learner_that_is_lost_before_its_last_checkpoint_spends_its_budget_again(run):
    run.once(lambda: run.monitor.counters.updates == 20, lambda: run.group.learner.process.kill())
    assert run.run(run__updates=20) == ("finished", "run.updates")
    assert (run.group.restarts, run.checkpoints.saved.counters.updates) == ({"learner": 1}, 20)


def test_a_role_that_keeps_dying_fails_the_run_and_the_learner_is_saved(run):
    run.meddle = lambda: run.monitor.counters.updates and run.group.actors[0].process.kill()
    with pytest.raises(RunFailure, match=r"The actor 0 died, and faults\.restarts=2 are used up"):
        run.run(faults__restarts=2)
    assert (run.group.restarts, run.checkpoints.saved.counters.updates > 0) == ({"actors": 2}, True)


@pytest.mark.parametrize(("processes", "isolated"), [(None, True), (False, False)])
def test_an_actor_that_keeps_dying_gives_its_copies_processes_unless_that_is_forbidden(run, processes, isolated):
    def kill_three_times():
        role = run.group.actors[0]
        if role.ready and role.incarnation < 3:
            role.process.kill()

    run.meddle = kill_three_times
    settings = {"env__factory": "tests.slow_envs:Stamped", "run__steps": 300, "run__target_return": None}
    assert run.run("ppo-cartpole", actors__processes=processes, **settings) == ("finished", "run.steps")
    assert run.group.actors[0].process.role.collector.waits_for_lanes == isolated
    assert run.column("learner/log_prob_mismatches")[-1] == 0


def test_an_evaluator_whose_episodes_keep_failing_gives_its_copies_processes(run, monkeypatch):
    @functools.wraps(work := Evaluator.work)
    def dies_of_exceptions(evaluator):
        try:
            return work(evaluator)
        except ZeroDivisionError:
            return Died("died")

    monkeypatch.setattr(Evaluator, "work", dies_of_exceptions)
    settings = {"env__factory": "tests.slow_envs:Stamped", "eval__env_kwargs": {"fault": "exception"}}
    assert run.run(run__steps=200, eval__every_seconds=1e6, **settings) == ("finished", "run.steps")
    assert (run.group.restarts, run.column("eval/return")) == ({"evaluator": 3}, [3])


def test_deaths_after_a_minute_of_work_do_not_add_up(run):
    run.meddle = lambda: run.polls in (80, 160, 240) and run.group.actors[0].process.kill()
    settings = {"actors__envs": 1, "actors__chunk": 2, "eval__every_seconds": 1e6, "run__backend": "local"}
    assert run.run(run__steps=600, faults__restarts=1, **settings)[0] == "finished"
    assert run.group.restarts == {"actors": 3}


def test_a_learner_that_fails_is_not_saved(run, monkeypatch):
    run.once(
        lambda: run.monitor.counters.updates, lambda: monkeypatch.setattr(Learner, "start_block", lambda *_: 1 / 0)
    )
    with pytest.raises(ZeroDivisionError):
        run.run()
    assert run.checkpoints.saved is None


def test_a_silent_role_is_replaced(run, capsys):
    def freeze():
        run.group.actors[0].process.run_next_call = lambda: None

    run.once(lambda: run.monitor.counters.updates, freeze)
    assert run.run(run__steps=500, faults__silence=9)[0] == "finished"
    assert "The actor 0 has not answered for faults.silence=9 seconds" in capsys.readouterr().out


def test_a_pause_for_compiling_is_neither_a_hang_nor_training_time(run, monkeypatch):
    """The learner reports a pause of 1,000 seconds. Then it and the actor, which compiles too, are silent for long."""
    compiled, compile_ = [], LearnerWorker._compile

    def pause(worker, interval):
        compile_(worker, interval)
        if worker.learner.updates and not hasattr(run, "paused_at"):
            run.paused_at, worker._compile_seconds = run.polls, 1000

    def silence():
        is_paused = hasattr(run, "paused_at") and run.polls < run.paused_at + 20
        for process in (run.group.learner.process, run.group.actors[0].process):
            process.run_next_call = (
                (lambda: None) if is_paused else functools.partial(LocalWorker.run_next_call, process)
            )

    monkeypatch.setattr(LearnerWorker, "_compile", pause)
    monkeypatch.setattr(HostCollector, "compile", lambda collector: compiled.append(collector.index))
    run.meddle = silence
    assert run.run(run__steps=500, faults__silence=9, faults__restarts=0)[0] == "finished"
    assert compiled == [0] and run.monitor.seconds_trained < -900
    assert not any(role.compiling for role in run.group.roles)


def test_an_evaluator_that_dies_in_the_last_evaluation_starts_it_over(run, monkeypatch):
    work, deaths = Evaluator.work, [Died("died")]

    def dying(evaluator):
        if deaths:
            run.group.evaluator.expect(LocalFuture(deaths.pop()))
            return None
        return work(evaluator)

    dying.__name__ = "work"
    monkeypatch.setattr(Evaluator, "work", dying)
    run.run(run__updates=5, eval__every_seconds=1e6)
    assert (run.group.restarts, len(run.column("eval/return"))) == ({"evaluator": 1}, 1)


def test_a_wait_for_room_is_announced_once_and_ends_after_the_run_s_patience(run, monkeypatch, capsys):
    locate = LocalWorker.locate
    monkeypatch.setattr(
        LocalWorker,
        "locate",
        lambda own: LocalFuture(settled=False) if type(own.role) in (LearnerWorker, Evaluator) else locate(own),
    )
    with pytest.raises(RunFailure, match=r"run\.patience=90 seconds: the cluster has no room for the learner"):
        run.run(run__patience=90)
    notice = "Waiting for the learner and 1 more to start. The machine may be busy, or the cluster full.\n"
    assert capsys.readouterr().out == notice


def test_evaluations_can_follow_the_steps(run):
    run.run("ppo-cartpole", run__steps=1500, run__target_return=None, eval__every_steps=400)
    assert [steps // 400 for steps in run.column("eval/policy_steps")] == [1, 2, 3, 3]
    assert run.column("eval/policy_updates")[-1] == run.monitor.counters.updates


def test_roles_that_take_turns_learn_no_further_while_the_policy_that_reaches_the_target_is_scored(run):
    run.run("ppo-cartpole", run__backend="local", run__target_return=1, eval__every_steps=400)
    assert run.column("eval/policy_updates") == [run.monitor.counters.updates]


def test_copies_in_processes_play_on_during_that_evaluation(run):
    run.run("ppo-cartpole", run__backend="local", run__target_return=1, eval__every_steps=400, actors__processes=True)
    assert run.column("eval/policy_updates")[0] < run.monitor.counters.updates


def test_the_last_weights_are_not_evaluated_twice(run):
    run.run("ppo-cartpole", run__steps=200, run__target_return=None, eval__every_steps=1)
    assert run.column("eval/policy_updates").count(run.monitor.counters.updates) == 1


def test_the_best_checkpoint_holds_the_best_policy_and_a_collapse_is_named(run, monkeypatch, capsys):
    scores, play = itertools.chain([1, 90], itertools.repeat(0)), Evaluation.play

    def scripted(evaluation, seed):
        return dataclasses.replace((yield from play(evaluation, seed)), return_mean=next(scores), return_std=1)

    monkeypatch.setattr(Evaluation, "play", scripted)
    run.run(run__steps=3000, run__target_return=None, eval__every_seconds=2, checkpoint__every_seconds=3)
    best, policy = Checkpoints(run.folder, 2).read_best(), PolicyFile.read(run.folder, "best")
    np.testing.assert_equal(best.weights.arrays, policy.weights.arrays)
    assert best.counters.updates == run.column("eval/policy_updates")[1] < run.checkpoints.saved.counters.updates
    output = capsys.readouterr().out
    assert output.count("Warning: evaluations have fallen from 90.0 to 0.0") == 1
    assert f"stampede resume {run.folder.name} --from best" in output


def test_a_chunk_that_takes_longer_than_any_limit_is_slow_and_not_hung(run, monkeypatch):
    monkeypatch.setattr(actor, "_LONGEST_SILENCE", 0)  # a step for each second of the supervisor's
    ending = run.run(actors__chunk=40, run__steps=300, faults__silence=5, run__patience=15)
    assert (ending, run.group.restarts, run.polls > 80) == (("finished", "run.steps"), {}, True)

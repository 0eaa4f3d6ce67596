"""Copies of slow environments, each in a process of its own."""

import contextlib
import dataclasses
import fcntl
import importlib
import os
import signal
import subprocess
import sys
import time
from unittest import mock

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch

import stampede
from stampede.actors.chunking import Packing, with_cuts
from stampede.envs.calls import EnvCall
from stampede.envs.spec import Spec, Team
from stampede.envs.vector import Envs
from stampede.errors import BadInput, RunFailure
from stampede.replay.chunks import Sizes
from stampede.replay.rollout import RolloutBuffer
from stampede.service.config.load import load_config
from stampede.service.training.placement import Resources
from stampede.service.training.plan import plan_run
from stampede.service.training.task import inspect_task
from tests.harness import LocalRun, collector_for, logged, mean_of, plan_for, train_briefly
from tests.slow_envs import Patience, Stamped

IN_PROCESSES = {"actors__processes": True}


def slow_plan(preset="dqn-cartpole", env="Stamped", kwargs=None, **settings):
    return plan_for(preset, env__factory=f"tests.slow_envs:{env}", env__kwargs=kwargs or {}, **settings)


@pytest.fixture
def collect():
    with contextlib.ExitStack() as stack:
        yield lambda plan: stack.enter_context(contextlib.closing(collector_for(plan)))


def test_many_copies_that_stack_frames_still_step_at_their_own_pace():
    config = load_config(
        "ppo", ["env.id=CartPole-v1", "env.frame_stack=4", "actors.total_envs=224", "actors.processes=true"]
    )
    plan = plan_run(config, inspect_task(config), Resources(16, 0, 1e11))
    assert plan.config.actors.chunk == 10 and not plan.source.processes.in_step


def test_processes_are_chosen_for_a_slow_simulator_only():
    slow = slow_plan("ppo", kwargs={"ms": [3]}, actors__count=None, actors__total_envs=96)
    assert slow.config.actors.processes and slow.config.actors.count < 12
    assert slow.learner.experience.rollouts.max_lag == 1
    quick = plan_for("ppo", "Echo")
    assert not quick.config.actors.processes and quick.learner.experience.rollouts.max_lag == 0
    assert not slow_plan(kwargs={"ms": [3]}, actors__processes=False).source.processes


@pytest.mark.parametrize(("training", "evaluation"), [(3, 0), (0, 3)])
def test_an_evaluation_under_other_conditions_gets_processes_by_its_own_speed(training, evaluation):
    settings = {"env__factory": "tests.slow_envs:Stamped", "env__kwargs": {"ms": [training]}}
    plan = plan_for("ppo", eval__env_kwargs={"ms": [evaluation]}, **settings)
    assert (bool(plan.source.processes), bool(plan.eval_source.processes)) == (training > 0, evaluation > 0)


def test_processes_are_refused_for_a_batch():
    with pytest.raises(BadInput, match=r"actors\.processes=true needs env\.id or env\.factory"):
        plan_for("ppo", env__vector_factory="tests.batches:Tensors", **IN_PROCESSES)


def test_each_copy_has_a_process_without_torch_and_its_rows_are_in_order(collect):
    collector = collect(slow_plan(kwargs={"ms": [0, 20], "length": 1000}, actors__envs=8, **IN_PROCESSES))
    chunks = [collector.collect() for _ in range(3)]
    lanes = np.concatenate([chunk.lanes for chunk in chunks])
    seen, action = (np.concatenate([chunk.rows[key] for chunk in chunks]) for key in ("observation", "action"))
    for lane in set(lanes):
        own = seen[lanes == lane]
        assert (own[:, Stamped.STEP] == np.arange(len(own))).all()
        assert (own[1:, Stamped.ACTION] == action[lanes == lane][:-1]).all()
    assert len({*seen[:, Stamped.PID], os.getpid()}) == len(set(lanes)) + 1 and not seen[:, Stamped.TORCH].any()
    counts = np.bincount(lanes, minlength=8)
    assert counts.max() > 2 * counts.min()  # the quick copies have not waited for the slow ones


def test_copies_in_step_play_what_they_play_in_one_process(collect):
    settings = {"run__lockstep": True, "env__frame_stack": 2, "model__memory": "gru", "algorithm__sequence": 4}
    for env in ({"env__id": "Acrobot-v1"}, {"env": "Relay", "algorithm__critic": "state"}):
        played = []
        for processes in (False, True):
            collector = collect(plan := plan_for("ppo", actors__processes=processes, **env | settings))
            collector.load(plan.learner.initial)
            chunks = [collector.collect().rows for _ in range(2)]
            # Rows that cannot have been cut need no `timed_out` of their own.
            played.append(([{"timed_out": rows["truncated"]} | rows for rows in chunks], collector.take_totals()))
        np.testing.assert_equal(*played)


@pytest.mark.parametrize(("frames", "sequence", "agents"), [(1, 1, 1), (3, 1, 1), (3, 4, 2), (1, 8, 1)])
@pytest.mark.parametrize("seed", range(5))
def test_packing_keeps_every_step_with_its_frames_and_what_follows_it(frames, sequence, agents, seed):
    """An observation is 1000 times its lane plus its step, and each episode began before the chunk."""
    rng, envs, length = np.random.default_rng(seed), 5, 8
    team = Team(("a", "b"), None) if agents > 1 else None
    spec = Spec(gym.spaces.Box(0, 1e6, ()), gym.spaces.Discrete(2), frames=frames, team=team)
    packing, counts, lanes = Packing(spec, length, envs, sequence), np.zeros(envs * agents, int), []
    begun, steps = rng.integers(0, 5, envs).repeat(agents), []
    while not packing.is_full(counts):
        ready = (rng.random(envs) < [0.9, 0.5, 0.5, 0.1, 0]).repeat(agents).nonzero()[0]
        lanes, steps = [*lanes, *ready], [*steps, *(begun + counts)[ready]]
        counts[ready] += 1
    lanes, steps, all_lanes = np.array(lanes), np.array(steps), np.arange(envs * agents)
    never = np.zeros(len(lanes), bool)
    rows = {"observation": 1000 * lanes + steps, "step": steps, "final": never, "terminated": never, "truncated": never}
    first = {"observation": 1000 * all_lanes[:, None] + (begun[:, None] + np.arange(1 - frames, 1)).clip(0)}
    following = {"observation": 1000 * all_lanes + begun + counts, "step": begun + counts}
    whole = with_cuts(packing.pack(rows, lanes, first, following))

    layout = {key: ((), values.dtype) for key, values in rows.items()}
    rollout = RolloutBuffer(Sizes(layout, frames, 1, envs * agents, length, 1), 1, torch.device("cpu"))
    rollout.write(0, whole, 0)
    time, column = torch.tensor(np.nonzero(~whole["final"]))[..., None]
    now, after = (rollout.gather(time + ahead, column) for ahead in (0, 1))
    seen = now["observation"].view(len(time), frames)
    lane, step = seen[:, -1] // 1000, now["step"][:, 0]
    assert (
        sorted(seen[:, -1].tolist()) == sorted(rows["observation"]) and (lane % agents == column[:, 0] % agents).all()
    )
    assert torch.equal(seen, 1000 * lane[:, None] + (step[:, None] + torch.arange(1 - frames, 1)).clamp(min=0))
    assert torch.equal(after["observation"].view(len(time), frames)[:, -1], seen[:, -1] + 1)
    is_first, is_last = step == torch.tensor(begun)[lane], step == torch.tensor(begun + counts - 1)[lane]
    assert (time[is_first] % sequence == 0).all()
    assert torch.equal(now["truncated"][:, 0], is_last & (time[:, 0] < length - 1))


def test_ppo_agrees_with_uneven_copies_on_frames_memory_and_log_probs():
    settings = {"env__frame_stack": 2, "model__memory": "gru", "algorithm__sequence": 4, "optimizer__lr": 0.01}
    run = LocalRun(slow_plan("ppo", kwargs={"ms": [0, 1, 4], "length": 7}, **settings, **IN_PROCESSES))
    with contextlib.closing(run.collectors[0]):
        run.run(5)
        rollout, policy = run.learner.iterator.rollout, run.collectors[0].inference.policy
        assert run.learner.updates and run.metrics["log_prob_error"] < 1e-5
        rollout.write(0, run.collectors[0].collect().rows, run.collectors[0].version)
    steps = rollout.single_steps(0)
    after = policy(steps, steps["memory"])[2].view(17, 4, -1)[:-1]
    played = ~rollout.rows["final"] & rollout.fresh
    torch.testing.assert_close(after[played], rollout.rows["memory"][1:][played], atol=1e-5, rtol=0)


@pytest.mark.parametrize("fault", ["exception", "crash", "hang"])
def test_a_copy_that_fails_costs_only_its_episode(fault, collect, tmp_path, caplog):
    kwargs = {"fault": fault, "once": str(tmp_path / "armed"), "length": 6}
    plan = slow_plan(kwargs=kwargs, **IN_PROCESSES)
    plan.source.processes = plan.source.processes.__class__(in_step=True, patience=2 if fault == "hang" else 60)
    collector = collect(plan)
    collector.call(EnvCall("set_pay", [2], {}))
    (tmp_path / "armed").touch()
    rows, totals = collector.collect().rows, collector.take_totals()
    assert totals["train/lost_share"][0] == 1 and "its episode ends there" in caplog.text
    assert ("ZeroDivisionError" in caplog.text) == (fault == "exception")
    assert totals["train/return"].sum == 2 * 6 * (totals["train/return"].terms - 1) + 2 * 3  # successors get the call
    step, final = rows["step"].reshape(-1, 4), rows["final"].reshape(-1, 4)
    (time, _), (lane, _) = np.nonzero(final & (step != 6))
    assert step[time : time + 4, lane].tolist() == [3, 0, 0, 1]
    assert len(set(rows["observation"][:, Stamped.PID])) == 5


def held_locks(folder, expected):
    """How many of `Launching`'s processes live, once those that are dying have had some time."""
    deadline = time.monotonic() + 10
    while True:
        held = 0
        for path in folder.glob("[0-9]*"):
            with path.open() as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    held += 1
        if held == expected or time.monotonic() > deadline:
            return held
        time.sleep(0.05)


@pytest.mark.parametrize("how", ["command", "fork"])
def test_a_copy_that_crashes_is_noticed_at_once_and_takes_its_own_processes_with_it(how, collect, tmp_path, caplog):
    kwargs = {"folder": str(tmp_path), "how": how, "fault": "crash", "once": str(tmp_path / "armed")}
    collector = collect(
        slow_plan(env="Launching", kwargs=kwargs, run__lockstep=True, faults__silence=9, **IN_PROCESSES)
    )
    (tmp_path / "armed").touch()
    collector.collect()
    assert "has died" in caplog.text and held_locks(tmp_path, 4) == 4


def test_copies_wait_out_an_outage_of_their_server_but_not_for_ever(collect, tmp_path):
    plan = slow_plan(env="Served", kwargs={"down": str(down := tmp_path / "down")}, actors__envs=2, **IN_PROCESSES)
    plan.source.processes = dataclasses.replace(plan.source.processes, patience=2)
    collector = collect(plan)
    down.touch()
    assert collector.collect(0.7) is None
    down.unlink()
    assert collector.collect() and collector.take_totals()["train/lost_share"][0] == 2
    down.touch()
    with pytest.raises(RunFailure, match=r"(?s)none has started in its place.*licence server"):
        collector.collect()


def test_rare_failures_do_not_add_up_in_episodes_that_never_end(collect, tmp_path, monkeypatch):
    monkeypatch.setattr("stampede.envs.single.processes._LONG_EPISODE", 3)
    kwargs = {"fault": "exception", "length": 10**9}
    collector = collect(slow_plan(kwargs=kwargs, actors__envs=1, faults__restarts=1, **IN_PROCESSES))
    collector.collect(), collector.collect()
    assert collector.take_totals()["train/lost_share"][0] > 2


def test_a_fault_in_every_episode_ends_the_run_with_its_traceback(collect):
    collector = collect(slow_plan(kwargs={"fault": "exception"}, faults__restarts=2, **IN_PROCESSES))
    with pytest.raises(
        RunFailure, match=r"(?s)7 failures and 0 finished episodes, faults\.restarts=2 .*ZeroDivisionError"
    ):
        [collector.collect() for _ in range(9)]


@pytest.mark.parametrize(("fault", "problem"), [("nan", "observation is NaN"), ("shape", "observation has shape")])
def test_what_must_not_be_trained_on_still_ends_the_run(fault, problem, collect):
    with pytest.raises(RunFailure, match=f"in actor 0, at step 4 of an episode: {problem}"):
        collect(slow_plan(kwargs={"fault": fault}, **IN_PROCESSES)).collect()


def test_a_call_that_a_copy_lacks_is_named(collect):
    failed = collect(slow_plan(**IN_PROCESSES)).make_calls([EnvCall("set_pya", [1], {})], start_over=False)
    assert "Did you mean set_pay" in failed.cause


def test_copies_and_their_own_processes_end_with_an_owner_that_is_killed_even_if_they_hang(tmp_path):
    kwargs = {"folder": str(tmp_path), "how": "session", "fault": "hang", "once": str(tmp_path / "armed")}
    script = f"""
from tests.actors.test_processes import *
collector = collector_for(slow_plan(env="Launching", kwargs={kwargs}, **IN_PROCESSES))
open({kwargs["once"]!r}, "w").close()
collector.collect(), collector.collect()
print(flush=True)
time.sleep(100)"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        copies = psutil.Process(owner.pid).children(recursive=True)
        psutil.Process(owner.pid).children()[0].kill()  # as Ray does
        owner.send_signal(signal.SIGKILL)
    deadline, alive = time.monotonic() + 30, copies
    while alive and time.monotonic() < deadline:
        time.sleep(0.05)
        with contextlib.suppress(psutil.NoSuchProcess):
            alive = [each for each in alive if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]
    assert (
        len(copies) == 10 and not alive and len(list(tmp_path.glob("closed-*"))) == 3 + 1
    )  # the one that was inspected


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGINT"])
def test_copies_outlive_the_signal_with_which_a_scheduler_stops_every_process_of_a_run(collect, name):
    before = set(psutil.Process().children(recursive=True))
    collector = collect(slow_plan(**IN_PROCESSES))
    processes = set(psutil.Process().children(recursive=True)) - before
    for process in processes:
        process.send_signal(signal.Signals[name])
    collector.collect()
    assert "train/lost_share" not in collector.take_totals()
    assert len(processes) == 6 and all(process.is_running() for process in processes)


def test_an_evaluation_waits_for_its_slow_episodes_and_repeats():
    settings = {"eval__episodes": 12, "eval__envs": 6, "kwargs": {"lucky": True}}
    scores = []
    for processes in (True, False):
        plan = slow_plan(env="Patience", actors__processes=processes, **settings)
        with contextlib.closing(plan.make_evaluation()()) as evaluation:
            evaluation.policy.network.head.bias.data[1] = 1e6
            scores.append(evaluation.score(0))
    assert scores[0] == scores[1] and set(scores[0].returns) == {Patience.QUICK, Patience.SLOW}


@pytest.mark.parametrize("preset", ["ppo-cartpole", pytest.param("dqn-cartpole", marks=pytest.mark.thorough)])
def test_learning_does_not_lean_towards_quick_episodes(preset, tmp_path):
    """The slow choice pays more for each episode, and the quick one far more for each second."""
    settings = {"env__factory": "tests.slow_envs:Patience", "actors__envs": 16, "optimizer__lr": 0.01, **IN_PROCESSES}
    summary = train_briefly(tmp_path, preset, None, run__steps=4000, learner__batch_size=64, **settings)
    assert stampede.evaluate(summary.run_dir, which="latest", episodes=4).return_mean == Patience.SLOW
    assert logged(tmp_path, "train/return")[0] < Patience.SLOW


def test_the_mean_return_in_training_does_not_lean_towards_quick_episodes(collect):
    collector = collect(slow_plan(env="Patience", kwargs={"lucky": True}, actors__envs=16, **IN_PROCESSES))
    collector.inference.policy.network.head.bias.data[1] = 1e6
    for _ in range(12):
        collector.collect()
    assert mean_of("train/return", collector.take_totals()) == pytest.approx(
        (Patience.QUICK + Patience.SLOW) / 2, abs=0.1
    )


@pytest.mark.parametrize(("ms", "is_bounded"), [(1, True), (0, False)])
def test_evaluation_takes_a_tenth_of_a_slow_simulator_s_steps_at_most(ms, is_bounded, tmp_path):
    settings = {"env__factory": "tests.slow_envs:Stamped", "env__kwargs": {"ms": [ms], "length": 10}}
    summary = train_briefly(tmp_path, env=None, run__steps=2000, eval__every_seconds=0, **settings)
    evaluated = 40 * len(logged(tmp_path, "eval/return"))
    assert evaluated >= 120 and (evaluated <= 0.1 * (evaluated + summary.env_steps)) == is_bounded


def test_the_share_of_evaluation_counts_each_agent_s_steps_as_training_does(tmp_path):
    settings = {"eval__every_seconds": 0, "eval__share": 0.1, "eval__episodes": 8, "replay__samples_per_insert": 1}
    summary = train_briefly(tmp_path, env="Relay", run__steps=3000, **settings)
    evaluated = 8 * 10 * len(logged(tmp_path, "eval/return"))  # its three agents take 10 steps in an episode
    assert evaluated >= 240 and evaluated <= 0.1 * (evaluated + summary.env_steps)


@pytest.mark.parametrize(("once", "returns", "cut"), [(True, [20, 20, 20], 0), (False, [3, 3, 3], 3)])
def test_an_evaluation_plays_a_failed_episode_again_and_then_counts_it_as_far_as_it_came(once, returns, cut, tmp_path):
    kwargs = {"fault": "exception", "once": str(tmp_path / "armed") if once else None}
    plan = slow_plan(kwargs=kwargs, eval__episodes=3, **IN_PROCESSES)
    with contextlib.closing(plan.make_evaluation()()) as evaluation:
        (tmp_path / "armed").touch()
        score = evaluation.score(0)
    assert (score.returns, score.cut_episodes) == (returns, cut)


@pytest.fixture
def simulator(tmp_path, monkeypatch):
    """A slow simulator in a file of the user's, with state in its module."""
    (tmp_path / "own_simulator.py").write_text("""
import collections, os, time, pathlib, gymnasium as gym, numpy as np
LEVEL, IMPORTED_BY, RNG = 0, np.int64(os.getpid()), np.random.default_rng(7)
WORLD, RING, CACHE = {"steps": 0}, [], collections.defaultdict(lambda: 0)  # which prints an address
RING.append(RING)

class Sim(gym.Env):
    observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (3,)), gym.spaces.Discrete(2)
    def reset(self, *, seed=None, options=None):
        return np.float32([RNG.random(), IMPORTED_BY == os.getpid(), LEVEL]), {}
    def step(self, action):
        time.sleep(0.002)
        WORLD["steps"] += 1
        return self.reset()[0], 0, False, False, {}
    def close(self):
        time.sleep(0.2)
        pathlib.Path(__file__).with_name(f"closed-{os.getpid()}").touch()
""")
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("own_simulator")
    del sys.modules["own_simulator"]


def test_each_copy_imports_the_simulator_itself_draws_its_own_numbers_and_is_closed(simulator, tmp_path):
    plan = plan_for(env__factory="own_simulator:Sim", run__backend="local")
    with contextlib.closing(collector_for(plan)) as collector:
        drawn, own_import, _ = collector.groups[0].obs["observation"].T
    assert plan.source.processes and len(set(drawn)) == 4 and own_import.all()
    assert len(list(tmp_path.glob("closed-*"))) == 4 + 2  # and those that were tried out before


@pytest.mark.parametrize("level", [1, np.ones(())])
def test_a_setting_that_the_script_has_changed_keeps_local_copies_in_its_process(simulator, caplog, level):
    simulator.LEVEL = level
    plan = plan_for(env__factory="own_simulator:Sim", run__backend="local")
    assert (collector_for(plan).collect().rows["observation"][:, 2] == 1).all()
    assert "own_simulator.LEVEL would have another value" in caplog.text


def test_an_evaluation_can_be_told_to_keep_slow_copies_in_its_process(simulator, tmp_path):
    task = {"env__factory": "own_simulator:Sim", "eval__max_steps": 5, "actors__processes": True}
    train_briefly(tmp_path / "run", env=None, run__steps=100, **task)
    simulator.WORLD["steps"] = 0
    with mock.patch("stampede.envs.source.CopyProcesses") as processes:
        stampede.evaluate(tmp_path / "run", 2, overrides={"actors.processes": False})
    assert not processes.called and simulator.WORLD["steps"] >= 10


@pytest.mark.parametrize(("given", "threads"), [(None, 3), ("5", 5)])
def test_copies_share_out_the_cpus_for_their_threads(collect, monkeypatch, given, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", given) if given else monkeypatch.delenv("OMP_NUM_THREADS", False)
    monkeypatch.setattr("stampede.envs.single.fork_server.usable_cpus", lambda: 13)
    pid = collect(slow_plan(**IN_PROCESSES)).groups[0].obs["observation"][0, Stamped.PID]
    assert psutil.Process(int(pid)).environ()["OMP_NUM_THREADS"] == str(threads)


@pytest.mark.thorough
def test_a_recording_does_not_put_several_slow_copies_into_one_process(simulator, tmp_path):
    pytest.importorskip("minari")
    train_briefly(tmp_path / "run", env=None, env__factory="own_simulator:Sim", run__steps=100, eval__max_steps=5)
    with mock.patch("stampede.service.trained.record.Envs", wraps=Envs) as envs:
        stampede.record(tmp_path / "run", 5, tmp_path / "data")
    assert envs.call_args.args[2] == 1


def test_a_start_that_fails_leaves_no_process():
    before = psutil.Process().children(recursive=True)
    plan = slow_plan(**IN_PROCESSES)
    plan.source.config.kwargs["ms"] = []  # from which no reset can draw
    with pytest.raises(RunFailure, match="10 failures") as held:
        collector_for(plan)
    assert held and psutil.Process().children(recursive=True) == before


def test_neither_a_call_nor_a_reset_waits_for_a_copy_that_hangs(collect, tmp_path, monkeypatch):
    monkeypatch.setattr("stampede.envs.single.processes._SECONDS_TO_FINISH", 1)
    collector = collect(
        slow_plan(kwargs={"fault": "hang", "once": str(tmp_path / "armed")}, faults__silence=9, **IN_PROCESSES)
    )
    (tmp_path / "armed").touch()
    collector.collect()
    collector.call(EnvCall("set_pay", [2], {}))
    assert collector.collect().rows["reward"][-8:].max() == 2
    collector.start_over()
    assert set(collector.collect().lanes) == {0, 1, 2, 3} and "train/lost_share" not in collector.take_totals()


@pytest.mark.parametrize("chunk", [8, pytest.param(32, marks=pytest.mark.thorough)])
def test_ppo_scales_rewards_alike_whether_or_not_copies_keep_in_step(chunk):
    spreads = []
    for max_lag in (0, 1):
        settings = {
            "actors__chunk": chunk,
            "algorithm__max_lag": max_lag,
            "algorithm__epochs": 1,
            "learner__batch_size": 64,
        }
        run = LocalRun(slow_plan("ppo", "Coins", **settings, **IN_PROCESSES))
        with contextlib.closing(run.collectors[0]):
            while run.learner.env_steps < 1600:
                run.run(1)
        spreads.append(run.learner.algorithm.rewards.returns.variance.sqrt().item())
    assert spreads[1] == pytest.approx(spreads[0], rel=0.25)

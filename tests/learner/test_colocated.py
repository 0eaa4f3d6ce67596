"""Batches of environments from `env.vector_factory`, played by the learner itself."""

import json
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch

import stampede
from stampede.envs.batched.log import BatchLog
from stampede.envs.batched.rsl_rl import PlaygroundBatch
from stampede.envs.batched.torchrl import TorchRLBatch
from stampede.envs.calls import EnvCall
from stampede.errors import BadInput, RunFailure
from stampede.learner.colocated import ColocatedWorker
from stampede.policies.decider import Decider
from stampede.service.trained.standalone import Standalone
from tests.batches import Tensors, torchrl_in_place
from tests.harness import assert_same_state, learner_for, plan_for, state_of, with_speedups

LIBRARIES = {
    "numpy, next step": ("numpy_vector", {}),
    "numpy, same step": ("numpy_vector", {"mode": "SameStep"}),
    "torch": ("ArrayVector", {}),
    "jax": ("ArrayVector", {"library": "jax"}),
    "rsl_rl": ("rsl_rl", {}),
    "rsl_rl, dones in a column": ("rsl_rl", {"column": True}),
    "torchrl": ("torchrl", {}),
    "torchrl, in place": ("torchrl_in_place", {}),
    "tensors": ("Tensors", {}),
}


def plan_of(preset, name, kwargs=None, device="cpu", **more):
    factory = name if ":" in name else f"tests.batches:{name}"
    return plan_for(preset, device=device, env__vector_factory=factory, env__kwargs=kwargs or {}, **more)


def worker_for(plan, speedups=None, chunks=0):
    worker = ColocatedWorker()
    with with_speedups(speedups):
        worker.start(plan.learner, None)
        worker.start_acting(plan.make_collector(0))
    for _ in range(chunks):
        worker.play_and_learn()
    return worker


def play(worker):
    """Plays a chunk into the learner's rollout without learning from it, and returns its number of steps."""
    worker.learner.iterator.rollout.write(0, worker.collector.collect().rows, 0)
    return worker.collector.count_steps()


def vmas_spread(num_envs, device, **kwargs):
    import vmas

    return vmas.make_env("simple_spread", num_envs, device, max_steps=5, **kwargs)


@pytest.mark.parametrize("library", LIBRARIES)
def test_the_table_holds_every_step_once_with_what_really_followed(library, device, capturing, caplog):
    preset = "sac" if "rsl_rl" in library else "dqn-cartpole"
    plan = plan_of(preset, *LIBRARIES[library], device, algorithm__n_step=1, env__frame_stack=2, replay__warmup=10_000)
    worker = worker_for(plan, capturing, chunks=3)
    sampler, key = worker.learner.iterator.sampler, plan.spec.parts[0].key
    batch = sampler.draw(2000)
    now, after = batch[key][:, :, -1].unbind(1)
    env, action = now[:, 0], batch["action"].flatten().float()
    last = now[:, 2] == env % 4

    assert int((sampler.tree.leaves > 0).sum()) in range(worker.learner.env_steps - 4, worker.learner.env_steps + 1)
    assert set(map(tuple, now[:, [0, 2]].tolist())) == {(i, step) for i in range(4) for step in range(i + 1)}
    assert torch.equal(batch["step"][:, 0].float(), now[:, 2])
    torch.testing.assert_close(batch["reward"].flatten(), 1 + action)
    terminated = batch["terminated"].flatten()
    assert torch.equal(terminated, last & ((env % 2 == 0) | (library == "tensors")))
    expected = torch.stack([env, now[:, 1], now[:, 2] + 1, action], 1)
    torch.testing.assert_close(after[~terminated], expected[~terminated])
    assert torch.equal(batch[key][:, 0, 0, 2], (now[:, 2] - 1).clamp(min=0))  # the older frame is this episode's

    totals = worker.collector.take_totals()
    episodes = sum(48 // (length + (not plan.source.same_step)) for length in range(1, 5))
    assert totals["train/length"].terms == pytest.approx(episodes, abs=2)
    if not library.startswith(("rsl_rl", "torchrl")):
        assert totals["train/info/steps"] == totals["train/length"]
    if library.startswith("numpy"):  # only the episodes that end report it
        assert {name: total.sum / total.terms for name, total in totals.items() if "env/" in name} == {"env/success": 1}
    assert not caplog.text


class Lives(Tensors):
    def info(self, state):
        return {"lives": 9 - state["step"] // 2}


def test_a_lost_life_ends_a_batch_s_episode_for_learning_only(device, capturing):
    plan = plan_of("ppo", f"{__name__}:Lives", device=device, env__terminal_on_life_loss=True)
    play(worker := worker_for(plan, capturing))
    lane = {key: rows[:5, 3].tolist() for key, rows in worker.learner.iterator.rollout.rows.items()}
    assert (lane["step"], lane["terminated"]) == ([0, 1, 2, 3, 4], [False, True, False, True, False])


@pytest.mark.parametrize("final_obs", [True, False])
@pytest.mark.parametrize("model", [{}, {"env__frame_stack": 2, "model__memory": "gru", "algorithm__sequence": 4}])
def test_ppo_bootstraps_a_time_out_from_its_own_episode(final_obs, model, device, capturing, caplog):
    settings = {"algorithm__gae_lambda": 0, "algorithm__gamma": 0.5, "algorithm__normalize_rewards": False}
    plan = plan_of("ppo", "rsl_rl", {"final_obs": final_obs}, device, **settings | model)
    worker = worker_for(plan, capturing)
    worker.learner.policy.critic.weight.data.fill_(0.1)  # at its start, every value is 0
    play(worker)
    rollout, policy = worker.learner.iterator.rollout, worker.learner.policy
    target, rows = worker.learner.algorithm.prepare(rollout)[0]["value_target"], rollout.rows

    frames = rows["observation.policy"][rollout.frames - 1 :]
    acted_on = frames[1, 1]  # environment 1 is cut after this step
    final = torch.cat([acted_on[:2], acted_on[2:3] + 1, rows["action"][1, 1].clamp(-1, 1)]) if final_obs else acted_on
    seen = torch.stack([acted_on, final])[None] if model else final[None]
    obs = {"observation.policy": seen, "state.critic": 10 * seen[..., 2:3], "step": torch.tensor([2], device=device)}
    value = policy.value(obs, policy.blank_memory(1))[0]
    assert rows["truncated"][1, 1] and rows["terminated"][0, 0]
    torch.testing.assert_close(target[1, 1], rows["reward"][1, 1] + 0.5 * value, atol=1e-4, rtol=0)
    torch.testing.assert_close(target[0, 0], rows["reward"][0, 0])
    assert bool(caplog.text) != final_obs


@pytest.mark.parametrize("seen", ["vectors", "stacked vectors", "pictures", "stacked pictures"])
def test_a_blank_final_observation_counts_as_unknown_in_training_and_evaluation(seen, device, capturing, caplog):
    plan = plan_of("ppo-cartpole", "torchrl_without_finals", {"seen": seen}, device, eval__episodes=4, eval__envs=4)
    worker = worker_for(plan, capturing, chunks=1)
    rollout, key = worker.learner.iterator.rollout, plan.spec.parts[0].key
    cut = rollout.rows["truncated"]
    assert cut.any() and torch.equal(rollout.final_observations[key][cut], rollout.rows[key][:-1][cut])
    assert "no final observation" in caplog.text
    assert plan.make_evaluation()().score(0).episodes == 4


def test_a_black_final_picture_of_another_library_is_kept(caplog):
    plan = plan_of("ppo-cartpole", "darkening")
    worker = worker_for(plan, chunks=1)
    rollout = worker.learner.iterator.rollout
    finals = rollout.final_observations[plan.spec.parts[0].key][rollout.rows["truncated"]]
    assert len(finals) and not finals.any() and not caplog.text


def test_a_compiled_torchrl_environment_stays_compiled():
    graphs = []
    env = torchrl_in_place(4, "cpu").compile(backend=lambda graph, _: graphs.append(graph) or graph.forward)
    batch = TorchRLBatch(env)
    batch.reset(0)
    step = batch.step(torch.ones(4, dtype=torch.int64))
    assert graphs and step.final.observation["observation"][:, 2].tolist() == [1, 1, 1, 1]


def late_poles(num_envs, device):
    envs = gym.make_vec("CartPole-v1", num_envs, "sync")
    space = gym.spaces.Box(-np.inf, np.inf, (4,), np.float64)
    return gym.wrappers.vector.TransformObservation(envs, lambda seen: seen + np.float64(1.8e9), None, space)


def test_a_timestamp_in_a_batch_keeps_its_digits():
    worker = worker_for(plan_of("ppo", f"{__name__}:late_poles"), chunks=1)
    assert 1e-3 < (worker.learner.iterator.rollout.rows["observation"] - 1.8e9).std() < 1


def test_a_critic_with_memory_bootstraps_from_the_state_that_the_episode_reached():
    settings = {"algorithm__gae_lambda": 0, "algorithm__normalize_rewards": False, "model__memory": "lstm"}
    settings |= {"algorithm__sequence": 16}  # the harness's chunk
    plans = [plan_of("ppo", "numpy_vector", {"mode": mode}, **settings) for mode in ("NextStep", "SameStep")]
    targets = []
    for worker in map(worker_for, plans):
        worker.learner.policy.actor.bias.data[0] = 100  # both play the same actions
        worker.learner.policy.critic.weight.data.fill_(0.1)
        play(worker)
        targets.append(worker.learner.algorithm.prepare(worker.learner.iterator.rollout)[0]["value_target"][:4, 3])
    torch.testing.assert_close(*targets)


@pytest.mark.parametrize("preset", ["ppo", "sac", "sac-vector"])
def test_a_group_for_the_critic_reaches_it_and_nothing_else(preset):
    worker = worker_for(plan_of(preset, "rsl_rl"), chunks=2)
    learner = worker.learner
    batch = learner.iterator.draw()

    def metrics(batch):
        worker = worker_for(plan_of(preset, "rsl_rl"))  # an update changes it, so each batch has its own
        worker.learner.algorithm.load_state_dict(learner.algorithm.state_dict())
        torch.manual_seed(0)
        return worker.learner.algorithm.update(batch).metrics

    before, after = metrics(batch), metrics(batch | {"state.critic": -batch["state.critic"]})
    assert before["entropy"] == after["entropy"]
    assert (
        before["value_loss" if preset == "ppo" else "critic_loss"]
        != after["value_loss" if preset == "ppo" else "critic_loss"]
    )
    assert Standalone(Decider(learner.policy)).inputs == ["policy"]


def test_a_group_that_is_listed_for_the_policy_is_the_policys():
    assert len(plan_of("ppo", "rsl_rl", env__observation_keys=["policy", "critic"]).spec.parts) == 2


@pytest.mark.parametrize(
    ("preset", "settings"),
    [
        ("ppo", {"model__memory": "gru", "algorithm__sequence": 4, "learner__batch_size": 128, "optimizer__lr": 3e-3}),
        ("dqn-cartpole", {"env__frame_stack": 2, "algorithm__target_every": 20, "learner__batch_size": 64}),
    ],
)
def test_a_tensor_environment_is_learnt(preset, settings, device, capturing):
    """PPO settles on a wrong door with about one seed in ten, and each device draws other numbers from a seed."""

    def learnt_return(seed):
        plan = plan_of(preset, "Doors", device=device, actors__envs=32, seed=seed, **settings)
        worker = worker_for(plan, None if device.type == "cuda" else capturing, chunks=14)
        assert worker.collector.take_totals()["train/return"].sum > 0  # no locked door was tried
        evaluation = plan.make_evaluation()()
        evaluation.policy.load_state_dict(worker.learner.policy.state_dict())
        return evaluation.score(0).return_mean

    assert 2 in map(learnt_return, range(3))


class PaysTheOldState(Tensors):
    def transition(self, state, action):
        after, _, terminated = super().transition(state, action)
        return after, state["step"], terminated


def test_a_reward_that_is_a_part_of_the_old_state_keeps_its_value(device, capturing):
    worker = worker_for(plan_of("ppo", f"{__name__}:PaysTheOldState", device=device), capturing, chunks=1)
    rows = worker.learner.iterator.rollout.rows
    assert torch.equal(rows["reward"][~rows["final"]], rows["step"][:-1][~rows["final"]].float())


def test_captured_resets_are_fresh_and_warm_up_leaves_no_trace(device, capturing):
    plan = plan_of("ppo", "stampede.envs.batched.classic:CartPole", device=device, actors__chunk=100)
    worker = worker_for(plan, capturing)
    assert_same_state(state_of(worker.learner.policy), state_of(plan.policy.to(device)))
    steps = play(worker)
    rows = worker.learner.iterator.rollout.rows
    first = rows["observation"][rows["step"] == 0]
    assert (rows["step"][0] == 0).all() and steps == (~rows["final"]).sum()
    assert len(first.unique(dim=0)) == len(first) > 12


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["stampede.envs.batched.classic:Pendulum", "examples.maze.tensor_maze:Maze"])
def test_a_chunk_is_played_without_a_host_read(name):
    worker = worker_for(plan_of("sac", name, device="cuda", actors__envs=64), chunks=2)
    torch.cuda.set_sync_debug_mode("error")
    try:
        worker.store.insert(worker.collector.collect())
        worker.store.take()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert 900 < worker.collector.count_steps() <= 1024 and worker.learner.updates > 0


def test_a_reset_that_is_drawn_outside_torch_fails_the_audit(device, capturing):
    with pytest.raises(RunFailure, match=r"step of tests\.batches:Faulty failed the capture audit: .* differ: .*obs"):
        worker_for(plan_of("ppo", "Faulty", {"fault": "numpy"}, device), capturing)


@pytest.mark.parametrize(
    ("name", "kwargs", "message"),
    [
        ("Faulty", {"fault": "nan"}, r"In \d+ of the latest steps of .*, observation is NaN or infinite"),
        ("Faulty", {"fault": "type"}, r"gives action as torch.int64\[4\], but initial\(\) as torch.float32\[4\]"),
        ("Faulty", {"fault": "reward"}, r"one reward and one boolean for each environment, not torch.float32\[4, 1\]"),
        ("Faulty", {"fault": "four"}, "must give the next state as a dictionary, the reward, and whether"),
        ("Faulty", {"fault": "bare"}, "must give the next state as a dictionary, the reward, and whether"),
        ("Faulty", {"fault": "rounded"}, "observation is given as torch.float32, but its space has torch.uint8"),
        ("ArrayVector", {"mode": None}, r'say when in metadata\["autoreset_mode"\]'),
        ("numpy_vector", {"mode": "Disabled"}, "must reset ended episodes itself"),
        ("Tensors", {"num_envs": 3}, "Set actors.envs"),
        ("Counters", {}, "returned a Counters, not a stampede.TensorEnv"),
        ("tests.envs:Echo", {}, "unexpected keyword argument 'num_envs'"),
    ],
)
def test_what_cannot_be_trained_on_is_named(name, kwargs, message):
    with pytest.raises((BadInput, RunFailure), match=message):
        worker_for(plan_of("ppo", name, kwargs), chunks=1)


@pytest.mark.parametrize(("clip", "bound"), [(1, 1), (100, np.inf), (None, np.inf)])
def test_only_a_narrow_clip_of_rsl_rl_bounds_the_actions(clip, bound):
    assert plan_of("ppo", "rsl_rl", {"clip": clip}).spec.actions.high == bound


def playground(num_envs, device):
    from mujoco_playground import registry, wrapper_torch

    env = registry.load("CartpoleBalance", config_overrides={"impl": "jax"})
    return wrapper_torch.RSLRLBraxWrapper(env, num_envs, seed=0, episode_length=5, action_repeat=1)


def test_playground_has_bounded_actions_and_other_episodes_for_each_seed():
    pytest.importorskip("mujoco_playground")
    evaluation = plan_of("sac", f"{__name__}:playground", eval__envs=2, eval__episodes=4).make_evaluation()()
    first, other, again = (evaluation.score(seed).returns for seed in (0, 1, 0))
    assert first == again and len({*first, *other}) == 8


def test_only_a_step_that_playground_terminates_may_have_no_reward():
    observation, nan = {"state": torch.zeros(3, 1)}, torch.nan
    stepped = observation, torch.tensor([nan, nan, 2.0]), torch.tensor([1, 0, 1]), {"time_outs": torch.zeros(3)}
    env = SimpleNamespace(num_envs=3, num_actions=1, get_observations=lambda: observation, step=lambda _: stepped)
    reward = PlaygroundBatch(env, lambda: env).step(torch.zeros(3, 1)).reward
    torch.testing.assert_close(reward, torch.tensor([0, nan, 2.0]), equal_nan=True)


def test_several_one_hot_actions_of_torchrl_are_refused():
    from torchrl.data import Composite, MultiOneHot

    actions = {"action": MultiOneHot([3, 2], shape=(4, 5))}
    env = SimpleNamespace(action_keys=["action"], action_key="action", full_action_spec=actions)
    env.observation_spec = Composite(shape=(4,))
    with pytest.raises(BadInput, match="Make them a MultiCategorical"):
        TorchRLBatch(env)


@pytest.mark.parametrize("kwargs", [{}, {"continuous_actions": False, "dict_spaces": True}])
def test_vmas_is_played_as_a_team(kwargs, device, capturing):
    plan = plan_of("ppo", f"{__name__}:vmas_spread", kwargs, device, algorithm__critic="state")
    worker = worker_for(plan, capturing)
    worker.collector.groups[0].batch.env.steps[1] = 2  # so that it ends alone
    worker.play_and_learn()
    rollout, totals = worker.learner.iterator.rollout, worker.collector.take_totals()
    rows, final = rollout.rows, rollout.final_observations["observation"]
    assert rows["truncated"].nonzero()[:3].tolist() == [[2, 3], [2, 4], [2, 5]] and not rows["terminated"].any()
    assert rows["agent"][0].tolist() == [0, 1, 2] * 4
    assert torch.equal(rows["state.2"][:, 3], rows["observation"][:, 5])
    assert not rows["observation"][3, 3:6, 2:4].any() and final[2, 3:6, 2:4].any()  # speeds, after and before the reset
    assert totals["train/return"].terms == 12
    by_agent = [totals[f"train/agent_return/agent_{index}"].sum for index in range(3)]
    assert totals["train/return"].sum == pytest.approx(sum(by_agent))
    assert by_agent[1] == pytest.approx(
        sum(rows["reward"][: 13 if env == 1 else 15, 3 * env + 1].sum().item() for env in range(4))
    )
    assert plan.make_evaluation()().score(0).length_mean == 5


def test_the_rate_follows_the_divergence():
    settings = {"algorithm__desired_kl": 0.01, "algorithm__epochs": 5, "optimizer__lr": 1e-3, "optimizer__lr_end": None}
    ppo = worker_for(plan_of("ppo", "Tensors", **settings)).learner.algorithm
    rates = [
        ppo.adapt_rate(torch.tensor(kl)).item() for kl in [0.01, 0.001, 0.03, 0.03, torch.nan, *[1] * 20, *[0] * 30]
    ]
    np.testing.assert_allclose(rates[:5], [1e-3, 1.5e-3, 1e-3, 1e-3 / 1.5, 1e-3 / 1.5], rtol=1e-5)
    np.testing.assert_allclose([min(rates), max(rates)], [1e-5, 1e-2], rtol=1e-5)
    batch = worker_for(plan_of("ppo", "Tensors"), chunks=1).learner.iterator.draw()
    assert ppo.update(batch | {"old_log_prob": batch["old_log_prob"] - 1}).metrics["lr"] == pytest.approx(1e-2 / 1.5)


def test_many_updates_in_an_iteration_move_the_rate_no_further_than_twenty():
    settings = {"algorithm__desired_kl": 0.01, "algorithm__epochs": 20, "optimizer__lr": 1e-6}
    ppo = learner_for(plan_for("ppo-cartpole", **settings, optimizer__lr_end=None)).algorithm  # with 4 minibatches
    rates = [ppo.adapt_rate(torch.tensor(0.0)).item() for _ in range(80)]
    assert rates[-1] == pytest.approx(1e-6 * 1.5**20, rel=1e-3)


def test_an_adaptive_rate_stays_below_its_schedule():
    settings = {"algorithm__desired_kl": 0.01, "algorithm__epochs": 5, "optimizer__lr": 1e-3, "optimizer__lr_end": 0}
    ppo = learner_for(plan_for("ppo-cartpole", **settings)).algorithm
    ppo.policy.clock.progress.fill_(0.4)
    rates = [ppo.adapt_rate(torch.tensor(kl)).item() for kl in (0.0, 1.0, 0.0, 0.0)]
    np.testing.assert_allclose(rates, [6e-4, 4e-4, 6e-4, 6e-4], rtol=1e-5)


def test_a_run_is_logged_evaluated_resumed_and_exported(tmp_path, capsys):
    settings = {"env.vector_factory": "tests.batches:rsl_rl", "run.backend": "local", "wandb.mode": "disabled"}
    settings |= {
        "run.steps": 400,
        "actors.chunk": 16,
        "replay.warmup": 100,
        "replay.samples_per_insert": 8,
        "learner.batch_size": 32,
    }
    run = stampede.train("sac", settings | {"model.hidden": 16, "eval.envs": 4, "run.dir": tmp_path / "run"}).run_dir
    summary = stampede.resume(run, {"run.steps": 700, "actors.envs": 2})
    assert summary.env_steps == 704 and "The replay buffer is back" in capsys.readouterr().out
    rows = [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]
    first, last = next(row for row in rows if "env/height" in row), [row for row in rows if "replay/rows" in row][-1]
    assert (first["env/height"], first["env/Curriculum/level"]) == (1.5, 3)
    assert last["replay/rows"] > 900 and last["replay/samples_per_insert"] == pytest.approx(8, abs=1)
    score = stampede.evaluate(run, episodes=8)
    assert (score.length_mean, score.cut_episodes) == (2.5, 0)
    assert stampede.export(run, tmp_path / "policy.pt2") == "policy float32[batch, 4] -> action"
    torch.export.load(tmp_path / "policy.pt2", extra_files=(notes := {"stampede.json": ""}))
    assert json.loads(notes["stampede.json"])["origin"]["policy"] == "best"
    assert stampede.load_policy(run).act({"policy": np.zeros(4)}).shape == (1,)


@pytest.mark.parametrize("last", [True, False], ids=["in the last iteration", "in an earlier one"])
def test_updates_that_are_not_finite_stop_a_learner_that_plays(last):
    worker = worker_for(plan_of("ppo-cartpole", "Tensors", learner__max_skipped=1, run__updates=1 if last else None))
    worker.learner.policy.critic.bias.data.fill_(torch.nan)
    with pytest.raises(RunFailure, match="updates in a row were skipped"):
        worker.work() if last else [worker.play_and_learn() for _ in range(2)]


def test_a_call_changes_a_python_value_in_a_captured_environment_and_its_episodes_go_on(device, capturing):
    worker = worker_for(plan_of("ppo-cartpole", "Tensors", device=device), capturing if device.type == "cpu" else None)
    for pay, start_over in ((5.0, True), (9.0, False)):
        steps = worker.collector.groups[0].batch.env.elapsed_steps.clone()
        assert worker.call_envs([EnvCall("set_pay", [pay], {})], start_over) is None
        assert torch.equal(worker.collector.groups[0].batch.env.elapsed_steps, steps)
        worker.play_and_learn()
        rows = worker.learner.iterator.rollout.rows
        assert set((rows["reward"] - rows["action"][..., 0])[~rows["final"]].tolist()) == {pay}


@pytest.mark.parametrize("library", ["numpy, next step", "torchrl", "rsl_rl"])
def test_a_call_of_a_method_that_a_batch_lacks_is_answered_with_its_name(library):
    worker = worker_for(plan_of("sac" if library == "rsl_rl" else "ppo-cartpole", *LIBRARIES[library]))
    assert "set_pay" in worker.call_envs([EnvCall("set_pay", [2], {})]).cause


@pytest.mark.parametrize("habit", ["new log", "new entry", "same tensor", "every step"])
def test_an_entry_of_a_batch_s_log_counts_once_each_time_it_is_written(habit):
    statistics, log = BatchLog(), {}
    for fell in [1, 1, None, None, None, 0, None, 0, 0]:  # None where no episode ends
        if habit == "every step":
            log = {"fell": fell or 0}
        elif fell is not None:
            log = {} if habit == "new log" else log
            log["fell"] = log.get("fell", torch.zeros(())).fill_(fell) if habit == "same tensor" else fell
        statistics.add(log, dict.fromkeys(["terminated", "truncated"], torch.tensor([fell is not None])))
    assert statistics.take_totals()["env/fell"] == (2, 9 if habit == "every step" else 5)


def test_the_rewards_of_an_iteration_that_is_large_enough_to_be_compiled_are_scaled(device, speedups):
    sizes = {"actors__envs": 4096, "actors__chunk": 8, "learner__batch_size": 2**15, "algorithm__epochs": 1}
    plan = plan_of("ppo", "stampede.envs.batched.classic:Pendulum", device=device, **sizes)
    scaler = worker_for(plan, speedups, chunks=2).learner.algorithm.rewards
    assert scaler.ends.longest == 16 and scaler.moments.count == 2**16 and not scaler.ends.at_limit

"""Sets of rows go the whole way: they are found, learnt from, resumed, played and exported."""

import dataclasses
import itertools
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

import stampede
from stampede.datasets.dataset import Dataset
from stampede.datasets.reader import Steps
from stampede.envs.spaces.dummy import random_observations
from stampede.envs.spaces.resizing import with_max_rows
from stampede.envs.spaces.sets import RowSet
from stampede.envs.spaces.spec_json import spec_from_json, spec_to_json
from stampede.envs.spec import Spec
from stampede.errors import BadInput, RunFailure
from stampede.service.config.load import load_config
from stampede.service.dashboard.introduction import _inputs
from stampede.service.training.task import inspect_task
from stampede.tensors import to_device
from tests.harness import LocalRun, plan_for, saved_run, train_briefly
from tests.jobs import ROW, Jobs, Listed, jobs_task
from tests.learner.test_spaces import train_and_evaluate

JOBS = jobs_task()
PPO = {"optimizer__lr": 0.01, "algorithm__epochs": 2, "algorithm__gamma": 0, "learner__batch_size": 64}
DQN = {"optimizer__lr": 0.003, "algorithm__gamma": 0, "algorithm__n_step": 1, "learner__batch_size": 64}
JOB = spaces.Dict(job=spaces.Discrete(6))
GIVEN = []


def given():
    return Listed(*GIVEN)


def sets_of(*task, **settings):
    GIVEN[:] = task
    return plan_for("ppo", env__factory=f"{__name__}:given", **settings).spec.sets


def keeps_order(*task, **settings):
    (found,) = sets_of(*task, **settings)
    return found.ordered and not found.choices


def rows(rng, most):
    return tuple(rng.uniform(100, 200, (rng.integers(1, most + 1), 2)))


def table(flags, hole=False, blank=True, slots=6, **others):
    """A padded table's space, and a function that draws it."""

    def make(rng):
        present = np.int8(np.arange(slots) < rng.integers(1, slots + 1))
        present = rng.permutation(present) if hole else present
        jobs = rng.uniform(1, 2, (slots, 2)) * (present[:, None] if blank else 1)
        return {"jobs": jobs, flags: present} | {key: rng.random(space.shape) for key, space in others.items()}

    return spaces.Dict({"jobs": spaces.Box(0, 2, (slots, 2)), flags: spaces.MultiBinary(slots)} | others), make


@pytest.mark.parametrize(
    ("kwargs", "limit"),
    [
        ({"slots": 10}, 10),
        ({"form": "records", "mixed": True}, 6),
        ({"form": "padded", "flags": "there", "slots": 10}, 10),
        ({"form": "masked"}, 6),
        ({"form": "padded", "wait": "first", "slots": 10}, 10),
        ({"wait": "first", "slots": 20}, 20),
        ({"form": "masked", "wait": "last"}, 6),
        ({"wait": "last", "masks": True}, 6),
        ({"slots": 30, "most": 5, "masks": True}, 30),
        ({"form": "records", "slots": 30, "most": 5, "mixed": True, "wait": "first"}, 30),
    ],
)
def test_a_choice_among_rows_needs_no_setting(kwargs, limit):
    (found,) = (spec := plan_for("ppo", env__factory="tests.jobs:Jobs", env__kwargs=kwargs).spec).sets
    assert (found.rows, found.choices) == (limit, (0,))
    assert spec_from_json(spec_to_json(spec)).sets == spec.sets


@pytest.mark.parametrize(
    ("observations", "actions", "choices"),
    [
        (table("present", hole=True, blank=False), JOB, (0,)),
        (table("active", hole=True), JOB, (0,)),
        (table("job_mask"), spaces.Dict(job=spaces.Discrete(6), speed=spaces.Discrete(3)), (0,)),
        (table("job_mask", hole=True, blank=False), JOB, None),
        (table("busy", blank=False), JOB, None),
        (table("busy", hole=True), JOB, None),
        (table("present"), spaces.Dict(job=spaces.Discrete(6), swap_with=spaces.Discrete(6)), None),
        (table("present", slots=10), spaces.Discrete(11), None),
        (table("present", slots=10), spaces.MultiDiscrete([10, 10]), None),
        (table("present", distances=spaces.Box(0, 1, (6, 6))), JOB, None),
    ],
)
def test_arrays_stay_plain_unless_they_are_surely_padded_and_their_order_is_free(observations, actions, choices):
    space, make = observations
    assert [each.choices for each in sets_of(space, actions, make)] == ([] if choices is None else [choices])


def test_a_last_value_that_may_mean_waiting_is_never_forbidden_by_a_guess():
    jobs, actions = spaces.Dict(jobs=spaces.Sequence(ROW)), spaces.Dict(job=spaces.Discrete(21))
    task = jobs, actions, lambda rng: {"jobs": rows(rng, 12)}
    assert keeps_order(*task)
    (waits,) = sets_of(*task, model__sets=[{"rows": "observation.jobs", "action": "action.job"}], env__max_rows=20)
    (never_waits,) = sets_of(*task, env__max_rows=21)
    assert [(each.rows, each.choices) for each in (waits, never_waits)] == [(20, (0,)), (21, (0,))]


@pytest.mark.parametrize("moves", [4, 5, 9])
def test_a_few_moves_do_not_choose_a_row_because_there_are_as_many_rows(moves):
    space, make = table("present", slots=moves)
    assert not sets_of(space, spaces.Discrete(moves), make)
    assert keeps_order(spaces.Sequence(ROW), spaces.Discrete(moves), lambda rng: rows(rng, moves))


@pytest.mark.parametrize("each_row", [spaces.MultiBinary(3), spaces.Box(0, 1, (3,)), spaces.Box(0, 1, (3, 2))])
def test_an_action_with_an_element_for_each_row_keeps_the_rows_places(each_row):
    space, make = table("present", slots=3)
    for actions in (each_row, spaces.Dict(job=spaces.Discrete(3), power=each_row)):
        assert not sets_of(space, actions, make)
    for most in (2, 3):
        assert keeps_order(spaces.Sequence(ROW), each_row, lambda rng, most=most: rows(rng, most))


def history(flags):
    """A table that gains a row at every step, and begins anew when it is full."""
    lengths = itertools.cycle(range(1, 7))

    def make(rng):
        present = np.int8(np.arange(6) < next(lengths))
        return {"jobs": rng.uniform(1, 2, (6, 2)) * present[:, None], flags: present}

    return table(flags)[0], make


@pytest.mark.parametrize("flags", ["mask", "present"])
def test_padded_rows_that_come_and_go_are_a_set_although_no_action_chooses_one(flags):
    space, make = table(flags)
    assert [each.choices for each in sets_of(space, spaces.Box(-1, 1, (2,)), make)] == [()]


@pytest.mark.parametrize(
    ("space", "make"), [table("valid", hole=True, blank=False), history("mask"), history("present")]
)
def test_sensors_and_histories_keep_their_order(space, make):
    assert not sets_of(space, spaces.Discrete(2), make) and not sets_of(space, spaces.Box(-1, 1, (2,)), make)


def test_a_choice_among_the_first_rows_of_a_sequence_is_not_taken_for_another_action():
    assert keeps_order(spaces.Dict(jobs=spaces.Sequence(ROW)), JOB, lambda rng: {"jobs": rows(rng, 12)})


def test_vectors_with_flags_are_a_set_only_if_an_element_is_chosen():
    space = spaces.Dict(pay=spaces.Box(0, 1, (6,)), hours=spaces.Box(0, 9, (6,)), valid=spaces.MultiBinary(6))

    def make(rng):
        return {"valid": (valid := np.r_[1, rng.integers(2, size=5)]), "pay": rng.random(6) * valid, "hours": 2 * valid}

    (found,) = sets_of(space, spaces.Dict(hour=spaces.Discrete(6)), make)
    assert found.arrays == ("observation.hours", "observation.pay") and not sets_of(space, spaces.Discrete(2), make)


def test_two_sets_of_one_length_each_get_their_own_flags_and_choice():
    (jobs, draw), job = table("job_mask"), spaces.Discrete(6)
    space = spaces.Dict(dict(jobs) | {"trucks": jobs["jobs"], "truck_mask": jobs["job_mask"]})

    def make(rng):
        keys = "jobs", "job_mask", "trucks", "truck_mask"
        return dict(zip(keys, [*draw(rng).values(), *draw(rng).values()], strict=True))

    assert not sets_of(space, JOB, make)  # truck k may belong to job k
    found = sets_of(space, spaces.Dict(truck=job, next_job=job), make)
    assert [(each.arrays, each.choices) for each in found] == [
        (("observation.jobs",), (0,)),
        (("observation.trucks",), (1,)),
    ]


def test_a_mask_that_allows_absent_rows_shows_that_the_flags_mean_something_else():
    space, make = table("present")
    assert not sets_of(space, JOB, make, lambda seen: np.r_[1, 1 - seen["jobs"][1:, 0].astype(bool)])


def test_the_settings_overrule_what_is_found():
    space, make = table("busy", blank=False)
    listed = [{"rows": "observation.jobs", "flags": "observation.busy", "action": "action"}]
    assert sets_of(space, spaces.Discrete(7), make, model__sets=listed) == (
        RowSet(("observation.jobs",), "observation.busy", 6, (0,)),
    )
    space, make = table("present")
    for setting in ({"model__vectors": ["observation.jobs"]}, {"model__input_version": 2}):
        assert not sets_of(space, JOB, make, **setting)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"rows": "observation.jobs"}, "the action that chooses one or null"),
        ({"rows": "observation.job", "action": None}, "Did you mean observation.jobs"),
        ({"rows": "observation.jobs", "action": "action.job"}, "not among the Discrete actions: action"),
        ({"rows": "observation.jobs", "action": "action"}, "fewer values"),
        ({"rows": "observation.jobs", "action": None, "flags": "observation.clock"}, "same number of rows"),
    ],
)
def test_a_wrong_setting_is_refused(entry, message):
    space, make = table("present", clock=spaces.Box(0, 1, (1,)))
    with pytest.raises(BadInput, match=message):
        sets_of(space, spaces.Discrete(3), make, model__sets=[entry])


def test_a_sequence_in_doubt_keeps_its_order_until_a_setting_ends_the_doubt():
    task = spaces.Sequence(ROW), spaces.Discrete(5), lambda rng: rows(rng, 4)
    assert keeps_order(*task)
    assert keeps_order(
        spaces.Dict(jobs=task[0]), spaces.Dict(job_speed=spaces.Discrete(9)), lambda rng: {"jobs": rows(rng, 4)}
    )
    assert keeps_order(*task[:2], lambda rng: rows(rng, 40), model__vectors=["observation.rows"])
    with pytest.raises(BadInput, match=r"In random play of .*, observation has shape \(1, 3\) instead of \(1, 2\)"):
        sets_of(*task[:2], lambda rng: np.ones((1, 3)))
    (moves,) = sets_of(*task, model__sets=[{"rows": "observation", "action": None}])
    (waits,) = sets_of(*task, model__sets=[{"rows": "observation", "action": "action"}], env__max_rows=4)
    (many,) = sets_of(*task[:2], lambda rng: rows(rng, 40))
    assert [(each.rows, each.choices) for each in (moves, waits, many)] == [(32, ()), (4, (0,)), (64, ())]


@pytest.mark.parametrize(
    ("form", "entry"), [("sequence", "observation"), ("padded", "observation.jobs, flags: observation.present")]
)
def test_a_run_says_which_setting_makes_a_set_of_rows_in_doubt(form, entry):
    plan = plan_for("ppo", env__factory="tests.jobs:Jobs", env__kwargs={"form": form})
    assert f"model.sets=[{{rows: {entry}, action: ACTION}}]" in "".join(_inputs(plan))
    plan.policy.shake_weights()
    obs = to_device(random_observations(plan.policy.spec, 8), "cpu")
    turned = {key: value.flip(1) if value.ndim > 1 else value for key, value in obs.items()}
    assert not torch.allclose(plan.policy.state_value(obs, None), plan.policy.state_value(turned, None))


def test_flags_may_be_a_box_of_booleans():
    space = spaces.Dict(jobs=spaces.Box(0, 2, (6, 2)), mask=spaces.Box(0, 1, (6,), bool))
    spec = Spec(space, JOB, sets=sets_of(space, JOB, table("mask")[1]))
    assert with_max_rows(spec, 9).observations["mask"] == spaces.Box(0, 1, (9,), bool)


class Queue(Jobs):
    """Value 0 waits, and value k takes job k - 1. No set could learn that, since it would score row k for it."""

    def __init__(self):
        super().__init__(slots=2, wait="first")
        self.action_space = spaces.Discrete(3)

    def step(self, action):
        return super().step(action - 1 if action <= len(self.jobs) else -1)


@pytest.mark.thorough
def test_a_sequence_in_doubt_is_learnt_in_its_order(tmp_path):
    task = {"env__factory": f"{__name__}:Queue", "run__steps": 1500}
    train_briefly(tmp_path / "run", "ppo", None, **PPO | task)
    stampede.export(tmp_path / "run", file := tmp_path / "policy.safetensors")
    act, poor, good = stampede.load_policy(file).act, [110, 120], [190, 120]
    assert [act([good, poor]), act([poor, good]), act([poor, poor])] == [1, 2, 0]
    with pytest.raises(BadInput, match="sets in any order"):
        stampede.load_policy(file, max_rows=40)


def test_a_stored_run_keeps_its_flat_network():
    config = load_config("ppo", {"env.factory": "tests.jobs:Jobs", "env.kwargs": {"form": "padded", "slots": 10}})
    earlier = Spec(Jobs("padded", 10).observation_space, spaces.Discrete(10))
    policy = inspect_task(config, earlier=spec_from_json(spec_to_json(earlier))).policy
    assert policy.actor.weight.shape[0] == 10 and policy.observations.moments[0].mean.shape == (10, 2)


@pytest.mark.parametrize(
    ("preset", "settings"),
    [("ppo", {"env__frame_stack": 2}), ("dqn", {}), ("dqn", {"algorithm__quantiles": 4}), ("sac", {})],
)
def test_order_and_padding_change_no_output(preset, settings):
    GIVEN[:] = (task := table("present", clock=spaces.Box(0, 1, (1,))))[0], spaces.Discrete(6), task[1]
    GIVEN[1] = spaces.Box(-1, 1, (1,)) if preset == "sac" else GIVEN[1]
    entry = {
        "rows": "observation.jobs",
        "flags": "observation.present",
        "action": None if preset == "sac" else "action",
    }
    policy = plan_for(preset, env__factory=f"{__name__}:given", model__sets=[entry], **settings).policy
    policy.shake_weights()
    obs, order = to_device(random_observations(policy.spec, 32), "cpu"), torch.tensor([3, 0, 5, 1, 2, 4])
    obs["observation.present"][..., 0] = 1
    present = obs["observation.present"][..., order]
    jobs = torch.where(present[..., None] != 0, obs["observation.jobs"][..., order, :], 1e30)
    moved = obs | {"observation.jobs": jobs, "observation.present": present}
    before, after = policy.mode(obs, None)[0], policy.mode(moved, None)[0]
    assert len(before.unique()) > 2
    torch.testing.assert_close(after if preset == "sac" else order[after], before)
    if policy.has_value:
        torch.testing.assert_close(policy.state_value(moved, None), policy.state_value(obs, None))


@pytest.mark.parametrize(("preset", "form"), [("ppo", "padded"), ("ppo", "masked"), ("dqn", "masked")])
def test_all_rows_share_statistics_that_padding_does_not_enter(preset, form):
    run = LocalRun(plan_for(preset, **jobs_task(form=form))).run(2)
    (moments,) = run.learner.policy.observations.moments
    assert moments.mean.shape == (2,) and 115 < moments.mean[1] < 125 and 9 < moments.std[1] < 14


@pytest.mark.parametrize(
    ("preset", "kwargs", "settings"),
    [
        ("ppo", {"form": "records", "mixed": True}, PPO),
        pytest.param(
            "ppo",
            {"form": "masked", "wait": "last"},
            PPO | {"model__memory": "gru", "algorithm__sequence": 2},
            marks=pytest.mark.thorough,
        ),
        ("dqn", {"form": "stacked", "wait": "first"}, DQN | {"env__frame_stack": 2}),
    ],
)
def test_it_learns_to_choose_a_row(preset, kwargs, settings, device, speedups):
    plan = plan_for(preset, device=device, actors__envs=8, **jobs_task(**kwargs), **settings)
    assert train_and_evaluate(plan, speedups, 14).return_mean > 2.6


@pytest.mark.parametrize(("factory", "least"), [("TensorJobs", 0.97), ("batch_of_jobs", 2.6)])
def test_a_batch_of_environments_has_sets_too(factory, least, device, tmp_path):
    task = {"env__vector_factory": f"tests.jobs:{factory}", "learner__device": device.type, "run__steps": 1500}
    task["model__sets"] = jobs_task(form="padded" if factory == "TensorJobs" else "stacked")["model__sets"]
    assert train_briefly(tmp_path, "ppo", None, actors__envs=8, eval__episodes=20, **task, **PPO).eval_return > least


def test_each_agent_of_a_team_may_score_rows_with_its_own_weights(device, speedups):
    team = {"env__factory": "tests.jobs:Couriers", "model__agents": "separate", "algorithm__critic": "observations"}
    team["model__sets"] = JOBS["model__sets"]
    assert train_and_evaluate(plan_for("ppo", device=device, **team, **PPO), speedups, 12).return_mean > 5.2


@pytest.mark.parametrize(("preset", "kwargs"), [("ppo", {"form": "masked"}), ("dqn", {"wait": "first"})])
def test_a_policy_with_sets_compiles_as_one_graph(preset, kwargs):
    policy = plan_for(preset, **jobs_task(**kwargs)).policy
    obs = to_device(random_observations(policy.spec, 4), "cpu")
    torch.testing.assert_close(
        torch.compile(policy.mode, fullgraph=True, backend="eager")(obs, None), policy.mode(obs, None)
    )


def test_the_other_parts_of_an_action_see_the_best_row():
    policy = plan_for("ppo", **jobs_task(form="padded", mixed=True)).policy
    policy.shake_weights()
    obs = to_device(random_observations(policy.spec, 16), "cpu") | {"observation.present": torch.ones(16, 6)}
    speeds = [policy.mode(obs | {"action_mask": only.expand(16, 6)}, None)[0][:, 1] for only in torch.eye(6)[:2] > 0]
    assert not torch.isclose(*speeds).any()


def test_logs_that_choose_an_absent_row_are_refused_unless_the_set_was_empty():
    spec, nothing = plan_for("ppo", **JOBS).spec, np.zeros(2, bool)

    def read(present):
        observed = {"observation.present": np.int8([[1, 1, 0, 0, 0, 0], present])}
        steps = Steps(observed, observed, np.array([1, 3]), np.ones(2), *[nothing] * 4, False)
        reader = SimpleNamespace(steps=lambda _: [steps], total_steps=2, describe=list)
        return next(Dataset(False).read(reader, spec))["action"][:2, 0].tolist()

    assert read([0] * 6) == [1, 0]
    with pytest.raises(BadInput, match="step 1 chooses an absent row"):
        read([1, 1, 1, 0, 0, 0])


def test_an_empty_set_leaves_one_value_that_the_environment_allows():
    spec = plan_for("ppo", **JOBS).spec
    present = {"observation.present": np.int8([[0] * 6, [0] * 6, [0, 1, 1, 0, 0, 0]])}
    assert spec.allowed(present).nonzero()[1].tolist() == [0, 0, 1, 2]
    mask = np.bool([[0, 0, 1, 1, 0, 0], [1] * 6, [1, 0, 1, 1, 1, 1]])
    assert dataclasses.replace(spec, masked=True).allowed(present | {"action_mask": mask}).nonzero()[1].tolist() == [
        2,
        0,
        2,
    ]


def test_more_rows_than_the_limit_stop_a_run(tmp_path):
    with pytest.raises((BadInput, RunFailure), match=r"observation has [56] rows, but the policy takes at most 4"):
        train_briefly(tmp_path, "ppo", None, env__max_rows=4, **JOBS)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sets") / "run"
    train_briefly(folder, "ppo", None, run__steps=600, optimizer__lr_end=0.01, **JOBS, **PPO)
    assert stampede.resume(folder, {"run.steps": 1200}).env_steps >= 1200
    return folder


def test_a_player_takes_rows_or_a_batch_of_them_up_to_the_limit(trained):
    player, (poor, good) = stampede.load_policy(trained), np.float32([[110, 120], [190, 120]])
    assert [player.act(jobs) for jobs in ([poor, good], np.stack([good, poor]), [poor], ())] == [1, 0, 0, 0]
    assert player.act(([poor, poor, good], [good], [])).tolist() == [2, 0, 0]
    assert {stampede.load_policy(trained, explore=1, seed=0).act([[poor, good]] * 40).max()} == {1}
    with pytest.raises(BadInput, match="has 7 rows, but the policy takes at most 6"):
        player.act([poor] * 7)
    with pytest.raises(BadInput, match=r"has shape \(2, 3\) instead of \(2, 2\)"):
        player.act(np.ones((2, 3)))


def test_an_exported_file_takes_padded_rows(trained, tmp_path):
    assert "present int8[batch, 6], rows" in stampede.export(trained, tmp_path / "p.onnx")
    jobs = np.float32([[[110, 120], [190, 120], [120, 120]] + [[200, 120]] * 3] * 2)
    inputs = {"rows": jobs, "present": np.int8([[1, 1, 1, 0, 0, 0], [1, 0, 0, 0, 0, 0]])}
    assert onnxruntime.InferenceSession(tmp_path / "p.onnx").run(None, inputs)[0].tolist() == [1, 0]


def test_a_policy_plays_and_goes_on_learning_with_more_rows(trained, tmp_path):
    assert stampede.evaluate(trained, 30, overrides={"env.kwargs.slots": 15}).return_mean > 2.8
    more = {"env__kwargs": {"slots": 15}, "run__init_from": trained, "run__steps": 64, "optimizer__lr": 1e-5}
    assert train_briefly(tmp_path, "ppo", None, **JOBS | more).eval_return > 2.5
    with pytest.raises(BadInput, match="has changed"):
        stampede.evaluate(trained, 1, overrides={"env.kwargs.form": "stacked"})


@pytest.mark.parametrize("kwargs", [{"form": "records", "mixed": True}, {"form": "masked", "wait": "first"}])
def test_a_policy_is_handed_over_with_room_for_more_rows(kwargs, tmp_path):
    run = saved_run(tmp_path / "run", "ppo", **jobs_task(**kwargs))[1].name
    small, large = Jobs(**kwargs), Jobs(slots=9, most=6, **kwargs)
    stampede.export(run, tmp_path / "p.safetensors", max_rows=9)
    players = (
        stampede.load_policy(run),
        stampede.load_policy(run, max_rows=9),
        stampede.load_policy(tmp_path / "p.safetensors"),
    )
    assert players[2].policy.spec.actions == large.action_space
    for seed in range(10):
        before, after = players[0].decide(*small.reset(seed=seed)), players[1].decide(*large.reset(seed=seed))
        torch.testing.assert_close((after.action, after.value), (before.action, before.value))


def test_iql_finds_the_best_row_in_a_recording_of_random_choices(trained, tmp_path):
    data = stampede.record(trained, 450, tmp_path / "data-v0", [1.0])
    settings = {"dataset__path": data, "algorithm__gamma": 0, "optimizer__lr": 0.01, "learner__batch_size": 64}
    assert plan_for("iql", **JOBS, **settings).dataset.mean_return < 1.6
    assert (
        train_briefly(
            tmp_path / "run",
            "iql",
            None,
            run__updates=150,
            run__steps=...,
            algorithm__target_tau=0.5,
            eval__episodes=30,
            **JOBS,
            **settings,
        ).eval_return
        > 2.7
    )

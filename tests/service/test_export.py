import io
import json
import subprocess
import sys
import zipfile

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

from stampede.envs.spaces.columns import Columns
from stampede.envs.spaces.dummy import random_observations
from stampede.envs.spec import Spec
from stampede.errors import BadInput
from stampede.policies.decider import Decider
from stampede.service.api import export
from stampede.service.config.load import load_config
from stampede.service.trained.export import export_policy
from stampede.service.trained.standalone import Standalone, outputs_of
from stampede.tensors import to_device
from tests.harness import LocalRun, assert_same_state, plan_for, saved_run, state_of

RUNS = {
    "dqn masked in info": ("dqn-cartpole", "Masked", {"where": "info"}, {}),
    "r2d2 masked in a dict": ("r2d2-memory", "Masked", {}, {"model__memory_size": 8}),
    "ppo normalised with a gru": ("ppo-pendulum", "Sampled", {"actions": "lopsided"}, {"model__memory": "gru"}),
    "ppo nested and stacked": (
        "ppo-cartpole",
        "Sampled",
        {"observations": "nested", "actions": "multi_discrete"},
        {"env__frame_stack": 2},
    ),
    "ppo beta on pixels": (
        "ppo-pendulum",
        "Sampled",
        {"observations": "gray", "actions": "matrix"},
        {"model__distribution": "beta"},
    ),
    "a team with separate weights": ("mappo-spread", "Relay", {"continuous": True}, {"model__agents": "separate"}),
    "sac": ("sac", "Sampled", {"observations": "hwc", "actions": "lopsided"}, {}),
    "iqn": (
        "dqn",
        "Sampled",
        {"observations": "gray"},
        {"algorithm__quantiles": 4, "model__image_encoder": "impala", "model__impala_width": 1},
    ),
    "cql": ("cql-pendulum", "Sampled", {"observations": "discrete", "actions": "lopsided"}, {}),
}

# Knows nothing of Stampede: it reads inputs, and prints what each file makes of them.
FRESH = """
import json, sys
from pathlib import Path
import numpy as np
import onnxruntime, onnxruntime, torch

results = {}
for folder in Path().iterdir():
    inputs = dict(np.load(folder / "inputs.npz"))
    named = {name: torch.from_numpy(array) for name, array in inputs.items()}
    positional = [named.pop("observation")] if "observation" in named else []
    extra = {"stampede.json": ""}
    outputs = torch.export.load(folder / "policy.pt2", extra_files=extra).module()(*positional, **named)
    session = onnxruntime.InferenceSession(folder / "policy.onnx")
    assert session.get_outputs()[0].name == "action"
    notes = json.loads(extra["stampede.json"])
    assert notes == json.loads(session.get_modelmeta().custom_metadata_map["stampede"])
    described = [[each["name"], each["dtype"], each["shape"][1:]] for each in notes["inputs"]]
    assert described == [[name, array.dtype, list(array.shape[1:])] for name, array in inputs.items()]
    assert [each["name"] for each in notes["outputs"] if each["meaning"]] == [o.name for o in session.get_outputs()]
    both = [outputs if isinstance(outputs, tuple) else [outputs], session.run(None, inputs)]
    results[folder.name] = [[output.tolist() for output in outputs] for outputs in both]
assert not {"ray", "stampede", "service", "learner", "actors"} & set(sys.modules)
print(json.dumps(results))
"""


USUAL = ["r2d2 masked in a dict", "ppo nested and stacked", "sac"]


@pytest.mark.parametrize("names", [USUAL, pytest.param(sorted(RUNS.keys() - USUAL), marks=pytest.mark.thorough)])
def test_files_of_every_algorithm_give_the_policy_s_actions_in_a_fresh_process(tmp_path, names):
    expected = {}
    for name in names:
        preset, env, kwargs, overrides = RUNS[name]
        run, _ = saved_run(tmp_path / name, preset, env, kwargs, optimizer__lr=0.01, **overrides)
        policy = run.learner.policy.eval()
        run.weights.copy_into(policy)
        for suffix in (".onnx", ".pt2"):
            export(tmp_path / name, tmp_path / name / f"policy{suffix}")

        model = Standalone(Decider(policy))
        inputs = model.example(7)
        np.savez(tmp_path / name / "inputs.npz", **inputs)
        obs = random_observations(policy.spec, 7, np.random.default_rng(7)) | {"step": np.full(7, 3)}
        memory = torch.tensor(inputs["memory"]) if policy.memory_size else None
        with torch.no_grad():
            action, memory = policy.mode(to_device(obs, "cpu"), memory)
        expected[name] = [policy.command(action), *([] if memory is None else [memory])]

    fresh = subprocess.run([sys.executable, "-I", "-c", FRESH], cwd=tmp_path, capture_output=True, text=True)
    assert fresh.returncode == 0, fresh.stderr
    results = json.loads(fresh.stdout)
    for name, outputs in expected.items():
        for actual in results[name]:
            for got, wanted in zip(actual, outputs, strict=True):
                np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4, err_msg=name)


def test_inputs_are_named_and_typed_as_the_environment_has_them():
    policy = plan_for("ppo-cartpole", "Sampled", {"observations": "nested"}).learner.make_policy()
    types = {name: str(array.dtype) for name, array in Standalone(Decider(policy)).example(2).items()}
    assert types == {"arm_0": "float64", "arm_1": "int8", "dials": "int64", "eye": "uint8", "z": "int64"}


@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
def test_any_key_of_a_dict_can_be_an_input(suffix):
    box = spaces.Box(-1, 1, (2,))
    spec = Spec(spaces.Dict(dict.fromkeys(["goal", "in", "joint angles", "observation", "self", "2d"], box)), box)
    config = load_config("ppo-pendulum")
    assert (
        "joint angles float32[batch, 2]"
        in export_policy(Decider(config.algorithm.policy(spec, config.model)), suffix)[1]
    )


@pytest.mark.thorough
def test_an_amount_without_a_bound_is_exported_with_its_growth():
    config = load_config("ppo")
    policy = config.algorithm.policy(Spec(spaces.Box(0, 1, (1,)), spaces.Box(0, np.inf, (1,))), config.model)
    policy.actor.bias.data.fill_(10)
    session = onnxruntime.InferenceSession(export_policy(Decider(policy), ".onnx")[0])
    assert session.run(None, {"observation": np.zeros((1, 1), np.float32)})[0] == pytest.approx(2 + np.exp(7), rel=0.1)


def test_the_metadata_gives_each_input_s_place_and_the_actions_bounds():
    actions, config = spaces.Box(np.float32([0, -np.inf]), 5, (2,)), load_config("ppo-pendulum")
    spec = Spec(spaces.Dict({"joint angles": spaces.Tuple([spaces.Discrete(3, start=1)])}), actions)
    notes = json.loads(
        json.dumps(Standalone(Decider(config.algorithm.policy(spec, config.model))).signature(), allow_nan=False)
    )
    (given,), (action,) = notes["inputs"], notes["outputs"]
    assert [given[key] for key in ("argument", "path", "low", "high")] == ["joint_angles_0", ["joint angles", 0], 1, 3]
    assert [action[key] for key in ("shape", "low", "high")] == [["batch", 2], [0, None], 5]


def test_exporting_leaves_the_live_model_as_it_was():
    run = LocalRun(plan_for("r2d2-memory", model__memory_size=8)).run(2)
    policy, before = run.learner.policy, state_of(run.learner.state)
    export_policy(Decider(policy).train(), ".pt2")
    assert_same_state(state_of(run.learner.state), before)
    assert policy.training and all(parameter.requires_grad for parameter in policy.parameters())
    assert run.run(1).learner.skipped == 0


def test_a_wrong_name_or_place_is_refused(tmp_path):
    saved_run(tmp_path)
    with pytest.raises(BadInput, match=r"must end in \.onnx or \.pt2"):
        export(tmp_path, tmp_path / "policy.pt")
    with pytest.raises(BadInput, match="Cannot write"):
        export(tmp_path, tmp_path / "config.yaml" / "policy.pt2")


def test_a_single_agent_may_observe_something_called_agent():
    box, config = spaces.Box(-1, 1, (2,)), load_config("ppo-pendulum")
    policy = config.algorithm.policy(Spec(spaces.Dict(agent=box, observation=box), box), config.model)
    assert export_policy(Decider(policy), ".pt2")[1].startswith("agent float32[batch, 2], observation")


@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
def test_a_file_names_no_path_of_the_machine_that_has_made_it(suffix):
    data, _ = export_policy(Decider(plan_for().policy), suffix)
    if suffix == ".pt2":
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            data = b"".join(map(archive.read, archive.namelist()))
    assert b"torso.py" not in data and sys.prefix.encode() not in data


@pytest.mark.parametrize(("price", "dtype"), [(19.99, np.float32), (1234567.89, np.float64)])
def test_a_file_gives_a_table_s_choice_with_all_its_digits(price, dtype):
    columns, config = Columns(["x"], ["price"], choices=[price]), load_config("bc")
    model = Standalone(
        Decider(config.algorithm.policy(Spec(columns.space, spaces.Discrete(1), columns=columns), config.model))
    )
    (action,) = outputs_of(model, model.example(1))
    assert (action.dtype, str(action[0])) == (dtype, str(price))

"""Logs whose action has several parts."""

import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from gymnasium import spaces

import stampede
from stampede.datasets.config import ColumnsConfig, DatasetConfig
from stampede.datasets.dataset import Dataset, open_dataset
from stampede.envs.spec import Spec
from stampede.errors import BadInput
from stampede.estimation.logs import Logs
from tests.harness import train_briefly

COLUMNS = {"episode": ["day"], "observations": ["load"], "reward": "profit"}
ACTION = ["vehicle", "speed", "crates"]


def logs(rows=600):
    """A van goes fast with 10 crates, or a truck slowly with 50, equally often. A van may not take a high load."""
    rng = np.random.default_rng(0)
    load = rng.random(rows)
    van = (rng.random(rows) < 0.5) & (load < 0.8)
    return pd.DataFrame(
        {
            "day": 100 + np.arange(rows) // 10,
            "load": load,
            "vehicle": np.where(van, "van", "truck"),
            "speed": np.where(van, 100, 60) + rng.normal(0, 1, rows),
            "crates": np.where(van, 10, 50),
            "allowed_vehicle": np.where(load < 0.8, "van;truck", "truck"),
            "profit": van * 1.0,
        }
    )


def read(path, frame=None, actions=None, settings=None, **columns):
    """The spec and the rows. With `actions`, they are for an environment that has those."""
    if frame is not None:
        frame.to_csv(path, index=False)
    config = DatasetConfig(str(path), endings="truncated", **settings or {})
    config.columns = ColumnsConfig(**COLUMNS | {"action": ACTION} | columns) if frame is not None else config.columns
    with open_dataset(config) as reader:
        spec = reader.named(Spec(spaces.Box(0, 1, (1,)), actions)) if actions else reader.spec(1)
        (piece,) = Dataset(False).read(reader, spec)
    return spec, {key: values[:, 0] for key, values in piece.items()}


def test_each_column_is_read_as_if_it_were_the_whole_action(tmp_path):
    frame, bounds = logs(), {"action_low": [0, 0], "action_high": [200, 100]}
    spec, rows = read(tmp_path / "logs.csv", frame, action_mask=["allowed_vehicle"])
    assert spec.columns.part_choices == {"vehicle": ["truck", "van"], "crates": [10, 50]}
    van = (frame.vehicle == "van").to_numpy()
    np.testing.assert_array_equal(rows["action"][:600, :2], np.c_[~van, van])
    np.testing.assert_array_equal(rows["action_mask"][:600], np.c_[np.ones((600, 3)), frame.load < 0.8])
    spec, rows = read(tmp_path / "logs.csv", frame, settings=bounds)
    np.testing.assert_allclose(
        rows["action"][:600], np.c_[van, frame.crates / 50 - 1, frame.speed / 100 - 1], atol=1e-6
    )


def test_columns_of_numbers_stay_a_box_unless_one_is_listed_as_codes(tmp_path):
    action = {"action": ["speed", "crates"]}
    assert read(tmp_path / "logs.csv", logs(), **action)[0].actions.shape == (2,)
    assert read(tmp_path / "logs.csv", logs(), categories=["crates"], **action)[0].actions["crates"] == spaces.Discrete(
        2
    )


def test_columns_go_to_an_environments_entries_by_name_and_else_by_order(tmp_path):
    frame = logs(20).assign(arm_x=1.0, arm_y=-1.0, chosen_gear=-1, a=1, b=2)
    actions = spaces.Dict(gear=spaces.Discrete(3, start=-1), arm=spaces.Box(-2, 2, (2,)))
    _, rows = read(tmp_path / "logs.csv", frame, actions, action=["arm_x", "chosen_gear", "arm_y"])
    assert rows["action"][0].tolist() == [0, 0.5, -0.5]
    in_order = spaces.Tuple([spaces.Box(0, 4, (1,)), spaces.Discrete(3)])
    assert read(tmp_path / "logs.csv", frame, in_order, action=["a", "b"])[1]["action"][0].tolist() == [2, -0.5]
    for action, message in [
        (["a", "b", "load"], "twice"),
        (["a", "b", "crates"], "nothing says which of a, b, crates hold"),
        (["arm_x", "arm_y"], "lists 2 columns, but .* has 3 elements"),
        (["arm_x", "arm_y", "b"], r"b, row 2: 2.0 is outside Discrete\(3, start=-1\)"),
        (["arm_x", "arm_y", "vehicle"], "vehicle holds text"),
    ]:
        with pytest.raises(BadInput, match=message):
            read(tmp_path / "logs.csv", frame, actions, action=action)


def test_a_mask_must_say_whose_it_is_and_allow_what_was_logged(tmp_path):
    with pytest.raises(BadInput, match="allowed must have the name of the choice"):
        read(tmp_path / "logs.csv", logs().assign(allowed="van"), action_mask=["allowed"])
    with pytest.raises(BadInput, match="column crates: '50' is not allowed by that row's crates_10_ok, crates_50_ok"):
        frame = logs().assign(crates_10_ok=True, crates_50_ok=False)
        read(tmp_path / "logs.csv", frame, action_mask=["crates_50_ok", "allowed_vehicle", "crates_10_ok"])


def test_an_array_of_actions_has_the_parts_side_by_side(tmp_path):
    steps = {"observations": np.zeros((2, 1)), "rewards": np.zeros(2), "terminals": np.ones(2)}
    np.savez(path := tmp_path / "logs.npz", actions=[[3, 1, 0], [1, 2, 1]], **steps)
    parts = {"a": spaces.Box(0, 4, (1,)), "b": spaces.Discrete(3), "c": spaces.MultiBinary(1)}
    assert read(path, actions=spaces.Dict(parts))[1]["action"][[0, 2]].tolist() == [[1, 0, 0.5], [2, 1, -0.5]]
    with pytest.raises(BadInput, match="could be read in two ways"):
        read(path, actions=spaces.Dict(list(parts.items())[::-1]))


def trained_on_logs(folder, preset, updates):
    logs().to_csv(folder / "logs.csv", index=False)
    columns = COLUMNS | {"action": ACTION, "action_mask": ["allowed_vehicle"]}
    settings = {f"dataset__columns__{key}": value for key, value in columns.items()}
    settings |= {"dataset__path": folder / "logs.csv", "run__steps": ..., "run__updates": updates}
    return train_briefly(folder / "run", preset, None, optimizer__lr=0.01, learner__batch_size=64, **settings).run_dir


def test_an_estimate_tells_every_part_of_an_action_apart(tmp_path):
    spec, rows = read(tmp_path / "logs.csv", logs())
    episodes = Logs({key: column[:-1] for key, column in rows.items()} | {"learnt": np.zeros(600, bool)}, spec, 0.9)
    others = torch.tensor([[0, 1, 0.5], [0, 0, 0.5], [0, 1, -0.5]])
    assert episodes.distance(others[:1], others).tolist() == pytest.approx([0, 1, 1], abs=0.1)
    assert episodes.encoded(others)[1].tolist() == pytest.approx([1, 0, 1, 0, 0.5], abs=0.1)


def test_a_copy_never_joins_the_parts_of_two_logged_actions(tmp_path):
    run = trained_on_logs(tmp_path, "bc", 150)
    drawn = stampede.load_policy(run, sample=True, seed=0).decide(pd.concat([logs()[:1]] * 200))
    van, action = drawn.action["vehicle"] == "van", drawn.action
    assert 0.3 < van.mean() < 0.7 and np.isfinite(drawn.log_probability).all()
    assert (action["crates"] == np.where(van, 10, 50)).mean() > 0.97
    assert np.median(abs(action["speed"] - np.where(van, 100, 60))) < 2
    for vehicle, speed, crates in (("van", 100, 10), ("truck", 60, 50)):
        forced = stampede.load_policy(run).act({"load": 0.5, "allowed_vehicle": vehicle})
        assert forced == {"vehicle": vehicle, "speed": pytest.approx(speed, abs=5), "crates": crates}


def test_iql_resumes_and_answers_in_the_tables_own_words(tmp_path):
    run = trained_on_logs(tmp_path, "iql", 150)
    assert stampede.resume(run, {"run.updates": 160}).updates == 160
    player = stampede.load_policy(run, "latest")
    best = player.act({"load": 0.5, "allowed_vehicle": "van;truck"})
    assert best == {"vehicle": "van", "speed": pytest.approx(100, abs=5), "crates": 10}

    stampede.export(run, tmp_path / "p.onnx", "latest")
    session = onnxruntime.InferenceSession(tmp_path / "p.onnx")
    crates, speed, vehicle = session.run(None, {"observation": np.float32([[0.5]]), "action_mask": np.int8([[1] * 4])})
    names = json.loads(session.get_modelmeta().custom_metadata_map["stampede"])["outputs"][2]["names"]
    assert {"vehicle": names[vehicle[0]], "speed": pytest.approx(speed[0]), "crates": crates[0]} == best

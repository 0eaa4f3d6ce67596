"""Values that a script changes in its simulator's file, which the run's other processes import anew."""

import functools
import importlib
import os
import sys
import time
from unittest import mock

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium.envs.classic_control import AcrobotEnv

import stampede
from stampede.envs.batched.source import source_for
from stampede.envs.config import EnvConfig
from stampede.envs.trials.children import in_children
from stampede.errors import BadInput
from stampede.importing import name_of
from stampede.service.config.load import load_config
from stampede.service.training.checks import keep_off_ray, values_from_script

BRIEFLY = {"run.steps": 100, "actors.total_chunk": 64, "actors.total_envs": 2, "wandb.mode": "disabled"}
SIMULATOR = """
import dataclasses, os, threading, gymnasium as gym, numpy as np
from own_config import COST

@dataclasses.dataclass(slots=True)
class Settings:
    tax: float = 0

class Node:
    pass

HERE, THERE = Node(), Node()
HERE.near, THERE.near, CACHE, LOADED = {THERE}, {HERE: 1}, {}, None
PRICE, TABLE, SETTINGS, WORLD, DEMAND = 1, np.zeros(3), Settings(), {"fee": 0, "steps": 0}, None
STARTED, ENGINE, PID, LOCK, NAMES = False, None, os.getpid(), threading.Lock(), {"a", "b", "c"}

def bonus():
    return 0

SCORES = []

class Other(gym.Env):
    made = 0

class Base(gym.Env):
    WAGE, metadata = 0, {}

class Shop(Base):
    observation_space, action_space, RENT = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2), 0

    def render(self):
        return COST, TABLE, SETTINGS, DEMAND, HERE, PID, LOCK, NAMES, bonus()

    def __init__(self):
        global STARTED, ENGINE, LOADED
        LOADED = np.ones(3) if LOADED is None else LOADED
        if not STARTED:
            STARTED, ENGINE = True, threading.Lock()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(1, np.float32), {}

    def step(self, action):
        with ENGINE:
            WORLD["steps"] += 1
            CACHE[os.urandom(4)] = 1
        return self.reset()[0], float(PRICE), True, False, {}
"""


@pytest.fixture
def files(tmp_path, monkeypatch):
    (tmp_path / "own_config.py").write_text("COST = 1")
    (tmp_path / "own_shop.py").write_text(SIMULATOR)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in ("own_shop", "own_config", "own_results"):
        sys.modules.pop(name, None)


@pytest.fixture
def shop(files):
    module = importlib.import_module("own_shop")
    module.Shop().step(0)  # as a user tries it out
    return module


def changed_in_shop():
    source = source_for(EnvConfig(factory="own_shop:Shop"))
    return [name.removeprefix("own_shop.") for name in source.changed_values(source.makers)]


def refusal(**env):
    config = load_config("ppo")
    config.env = EnvConfig(**env)
    with mock.patch.dict(os.environ, RAY_ADDRESS="auto"):
        try:
            return (changed := values_from_script(config.env, set(sys.modules))) and keep_off_ray(config, changed)
        except BadInput as error:
            return str(error)


def test_every_kind_of_changed_value_is_found_and_none_of_the_simulator_s_own_state(shop):
    shop.PRICE, shop.TABLE[1], shop.SETTINGS.tax, shop.WORLD["fee"], shop.Shop.RENT, shop.Shop.WAGE = 2, 2, 2, 2, 2, 2
    shop.bonus, shop.DEMAND, shop.LOADED = lambda: 10, pd.DataFrame({"units": [1]}), np.zeros(3)
    assert changed_in_shop() == [
        "DEMAND",
        "LOADED",
        "PRICE",
        "SETTINGS",
        "Shop.RENT",
        "Shop.WAGE",
        "TABLE",
        "WORLD",
        "bonus",
    ]


def test_an_attribute_that_only_the_script_sets_is_found_if_the_simulator_names_it(files, tmp_path):
    (tmp_path / "own_shop.py").write_text(SIMULATOR.replace("return COST,", "return getattr(self, 'fine', 0),"))
    shop = importlib.import_module("own_shop")
    shop.Shop.fine = shop.Shop.remark = 4
    assert changed_in_shop() == ["Shop.fine"]


def test_values_that_the_simulator_cannot_read_may_change(shop):
    shop.SCORES.append(1)
    shop.Other.made, shop.Shop.metadata["autoreset_mode"] = 3, "NextStep"
    assert changed_in_shop() == []


def test_a_simulator_that_looks_values_up_by_their_names_may_read_any(files, tmp_path):
    (tmp_path / "own_shop.py").write_text(SIMULATOR.replace("return COST,", "return globals()['SCO' + 'RES'],"))
    importlib.import_module("own_shop").SCORES.append(1)
    assert changed_in_shop() == ["SCORES"]


def test_a_run_with_a_changed_value_trains_on_that_value(shop, tmp_path, caplog):
    shop.PRICE = 5
    assert stampede.train("ppo", BRIEFLY | {"env.factory": shop.Shop, "run.dir": tmp_path / "run"}).eval_return == 5
    assert "own_shop.PRICE is not as its file sets it" in caplog.text
    assert stampede.resume(tmp_path / "run", {"run.steps": 200}).eval_return == 5
    shop.PRICE = 1
    with pytest.raises(BadInput, match=r"script had changed own_shop\.PRICE"):
        stampede.resume(tmp_path / "run", {"run.steps": 400})
    assert stampede.evaluate(tmp_path / "run", episodes=1).return_mean == 1
    assert "script had changed own_shop.PRICE" in caplog.text


def test_on_a_cluster_a_value_from_another_file_is_refused_unless_the_check_is_off(files):
    importlib.import_module("own_config").COST = 5
    assert refusal(factory="own_shop:Shop").startswith("own_config.COST is not as its file sets it")
    assert not refusal(factory="own_shop:Shop", check_values=False)


@pytest.mark.parametrize("body", [None, "gym.make('Acrobot-v1')", "AcrobotEnv()"])
def test_a_change_to_an_installed_simulator_is_found(monkeypatch, body):
    exec(f"def make(): return {body}", script := {"__name__": "__main__", "gym": gym, "AcrobotEnv": AcrobotEnv})
    monkeypatch.setattr(AcrobotEnv, "LINK_MASS_1", 3)
    env = {"factory": name_of(script["make"])} if body else {"id": "Acrobot-v1"}
    assert "AcrobotEnv.LINK_MASS_1 is not" in refusal(**env)


@pytest.mark.parametrize(
    "body",
    [
        "from own_shop import Shop; return Shop()",
        "gym.register('Shop-v0', 'own_shop:Shop'); return gym.make('Shop-v0')",
    ],
)
def test_what_a_factory_imports_is_compared_and_the_script_s_other_files_are_not_run(shop, tmp_path, monkeypatch, body):
    monkeypatch.setitem(gym.registry, "Shop-v0", gym.envs.registration.EnvSpec("Shop-v0", "own_shop:Shop"))
    (tmp_path / "own_results.py").write_text("open(__file__ + '.log', 'a').write('x')")
    script = {"__name__": "__main__"}
    exec(f"import own_results, gymnasium as gym\ndef make(): {body}", script)
    shop.PRICE = 5
    assert refusal(factory=name_of(script["make"])).startswith("own_shop.PRICE")
    assert (tmp_path / "own_results.py.log").read_text() == "x"


def test_large_deep_and_unreadable_data_is_compared_quickly(shop):
    shop.TABLE, shop.NAMES = np.zeros(10**9, np.uint8), [np.zeros(2000)] * 10**6
    shop.DEMAND, shop.PRICE = functools.reduce(lambda inner, _: [inner], range(5000), []), torch.eye(3).to_sparse()
    began = time.process_time()
    assert changed_in_shop() == ["DEMAND", "NAMES", "TABLE"] and time.process_time() - began < 2


@pytest.mark.thorough
def test_ray_s_processes_find_the_files_on_the_script_s_path(shop, tmp_path):
    assert stampede.train("ppo", BRIEFLY | {"env.factory": shop.Shop, "run.dir": tmp_path / "run"}).eval_return == 1
    assert "backend: ray" in (tmp_path / "run" / "config.yaml").read_text()


def test_a_child_finds_this_process_s_files_but_does_not_pass_its_path_on_to_other_programs(shop, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", False)
    assert in_children([shop.bonus, lambda: os.environ.get("PYTHONPATH", "")]) == [0, ""]


def test_a_simulator_that_the_script_has_not_imported_is_not_compared(shop):
    shop.PRICE = 5
    assert not values_from_script(EnvConfig(factory="own_shop:Shop"), imported=())

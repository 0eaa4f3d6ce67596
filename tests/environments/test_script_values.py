"""Values that a script changes in its simulator's file, which the run's other processes import anew."""

import functools
import importlib
import os
import subprocess
import sys
import time

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch

import stampede
from stampede.envs.batched.source import source_for
from stampede.envs.config import EnvConfig
from stampede.envs.trials.children import in_children
from stampede.envs.trials.module_values import changed_values
from stampede.errors import BadInput
from stampede.importing import name_of
from stampede.service.training.checks import check_script_values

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

class Shop(gym.Env):
    observation_space, action_space, RENT = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2), 0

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
    return [name.removeprefix("own_shop.") for name in changed_values(source.makers, source.probe)]


def test_every_kind_of_changed_value_is_found_and_none_of_the_simulator_s_own_state(shop):
    shop.PRICE, shop.TABLE[1], shop.SETTINGS.tax, shop.WORLD["fee"], shop.Shop.RENT = 2, 2, 2, 2, 2
    shop.bonus, shop.DEMAND, shop.LOADED = lambda: 10, pd.DataFrame({"units": [1]}), np.zeros(3)
    assert changed_in_shop() == ["DEMAND", "LOADED", "PRICE", "SETTINGS", "Shop.RENT", "TABLE", "WORLD", "bonus"]


def test_a_value_that_the_simulator_takes_from_another_file_is_refused_before_the_run(files, tmp_path):
    importlib.import_module("own_config").COST = 5
    with pytest.raises(BadInput, match=r"own_config\.COST is not as its file sets it"):
        stampede.train("ppo", {"env.factory": "own_shop:Shop", "run.dir": tmp_path / "run"})
    assert not (tmp_path / "run").exists()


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
    with pytest.raises(BadInput, match=r"own_shop\.PRICE"):
        check_script_values(EnvConfig(factory=name_of(script["make"])))
    assert (tmp_path / "own_results.py.log").read_text() == "x"


def test_large_deep_and_unreadable_data_is_compared_quickly(shop):
    shop.TABLE, shop.NAMES = np.zeros(10**9, np.uint8), [np.zeros(2000)] * 10**6
    shop.DEMAND, shop.PRICE = functools.reduce(lambda inner, _: [inner], range(5000), []), torch.eye(3).to_sparse()
    began = time.process_time()
    assert changed_in_shop() == ["DEMAND", "NAMES", "TABLE"] and time.process_time() - began < 2


def test_ray_s_processes_find_the_files_on_the_script_s_path(shop, tmp_path):
    settings = {"env.factory": shop.Shop, "run.steps": 100, "actors.total_chunk": 64, "actors.total_envs": 2}
    assert stampede.train("ppo", settings | {"run.dir": tmp_path / "run", "wandb.mode": "disabled"}).eval_return == 1


def test_a_child_finds_this_process_s_files_but_does_not_pass_its_path_on_to_other_programs(shop, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", False)
    assert in_children([shop.bonus, lambda: os.environ.get("PYTHONPATH", "")]) == [0, ""]


def test_the_command_has_no_files_to_compare():
    code = "import multiprocessing, torch, stampede.importing as own; print(own.has_imported_users_files())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"

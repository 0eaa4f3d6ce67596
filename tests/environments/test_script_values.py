"""Values that a script changes in its simulator's file, which the run's other processes import anew."""

import functools
import importlib
import json
import sys
import threading
import time

import numpy as np
import pandas as pd
import pytest
import torch

import stampede
from stampede.envs.batched.source import source_for
from stampede.envs.config import EnvConfig
from stampede.envs.trials.children import in_children
from stampede.envs.trials.module_values import digests_of
from stampede.service.training.script_values import values_to_send

SIMULATOR = """
import dataclasses, os, threading, gymnasium as gym, numpy as np

@dataclasses.dataclass
class Settings:
    tax: float = 0

PRICE, TABLE, SETTINGS, WORLD, DEMAND, DATABASE = 1, np.zeros(3), Settings(), {"fee": 0, "steps": 0}, None, None
STARTED, ENGINE, PID, LOCK, NAMES = False, None, os.getpid(), threading.Lock(), {"a", "b", "c"}

def bonus():
    return 0

class Shop(gym.Env):
    observation_space, action_space, RENT = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2), 0

    def __init__(self, settings=SETTINGS):
        global STARTED, ENGINE
        if not STARTED:
            STARTED, ENGINE = True, threading.Lock()
        self.settings = settings

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(1, np.float32), {}

    def step(self, action):
        with ENGINE:
            WORLD["steps"] += 1
        demand = 0 if DEMAND is None else DEMAND["units"].sum()
        reward = PRICE + TABLE.sum() + self.settings.tax + WORLD["fee"] + self.RENT + bonus() + demand
        return self.reset()[0], float(reward), True, False, {}
"""
ENV = EnvConfig(factory="own_shop:Shop")


@pytest.fixture
def shop(tmp_path, monkeypatch):
    (tmp_path / "own_shop.py").write_text(SIMULATOR)
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("own_shop")
    module.Shop().step(0)  # as a user tries it out
    yield module
    del sys.modules["own_shop"]


def test_a_new_process_plays_with_every_kind_of_changed_value_and_starts_its_own_engine(shop):
    shop.PRICE, shop.TABLE[1], shop.SETTINGS.tax, shop.WORLD["fee"], shop.Shop.RENT = 1e6, 1e5, 1e4, 1e3, 100
    shop.bonus, shop.DEMAND = lambda: 10, pd.DataFrame({"units": [1]})
    source = source_for(ENV)
    source.changed_values = values_to_send(ENV, sys.modules)
    assert in_children([functools.partial(lambda make: make().step(0)[1], source.make)]) == [1_111_111]
    assert len(source.changed_values.values) == 7


def test_neither_a_simulator_s_own_state_nor_what_cannot_be_pickled_is_sent(shop, caplog):
    shop.DATABASE = threading.Lock()
    assert not values_to_send(ENV, sys.modules).values
    assert caplog.messages == [
        "own_shop.DATABASE has changed since its import, but cannot be sent to the run's other processes."
    ]


def test_a_file_that_the_run_has_imported_itself_is_not_compared(shop):
    shop.PRICE = 5
    assert not values_to_send(ENV, sys.modules.keys() - {"own_shop"}).values


def test_large_and_deep_data_is_compared_quickly_and_a_change_to_all_of_it_shows(shop):
    shop.DEEP = functools.reduce(lambda inner, _: [inner], range(5000), [])
    shop.ARRAY, shop.TENSOR, shop.LIST = np.zeros(10**9, np.uint8), torch.zeros(10**6), [0.0] * 10**7
    began, before = time.process_time(), digests_of(["own_shop"])
    assert time.process_time() - began < 1
    shop.TENSOR += 1
    assert {place.name for (place, _), _ in digests_of(["own_shop"]).items() - before.items()} == {"TENSOR"}


def test_actors_and_the_evaluator_on_ray_find_the_script_s_files_and_play_with_its_value(shop, tmp_path):
    shop.PRICE = 5
    settings = {"env.factory": shop.Shop, "run.steps": 100, "actors.total_chunk": 64, "actors.total_envs": 2}
    summary = stampede.train("ppo", settings | {"run.dir": tmp_path / "run", "wandb.mode": "disabled"})
    rows = map(json.loads, (tmp_path / "run" / "metrics.jsonl").read_text().splitlines())
    assert summary.eval_return == 5 and {row["train/return"] for row in rows if "train/return" in row} == {5}

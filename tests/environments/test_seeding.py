"""Environments whose episodes do not follow from the seed that they are given."""

import importlib
import random
import runpy
import sys
import threading
from types import SimpleNamespace
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from numpy.random import default_rng

from stampede.envs.batched.classic import CartPole
from stampede.envs.config import EnvConfig
from stampede.envs.source import EnvSource
from stampede.envs.trials import hash_order
from stampede.envs.trials.modules import modules_of
from stampede.envs.trials.repeatable import check_hash_seed_of_older_run, check_seeding
from stampede.envs.trials.set_order import may_use_sets, ordered_by_set_in_script
from stampede.envs.vector import Envs
from stampede.errors import BadInput
from stampede.importing import name_of
from stampede.seeds import own_random_state
from tests.environments.test_as_people_write_them import ForMaskablePPO
from tests.harness import plan_for, train_briefly


class Coins(gym.Env):
    """Shows nothing. `start(env, seed)` begins an episode, and returns what draws its coins."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def __init__(self, start):
        self.start, self.rng = start, np.random.default_rng(7)
        self.map = self.rng.random(3)

    def seeded(self, seed):
        super().reset(seed=seed)
        return self.np_random.random

    def reset(self, *, seed=None, options=None):
        self.draw, self.time = self.start(self, seed), 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.zeros(1, np.float32), self.draw() if self.time == 9 else 0, self.time == 9, False, {}


def source_of(make, **config):
    source = EnvSource(EnvConfig(factory=name_of(make), **config))
    return source, source.probe()


@pytest.mark.parametrize(
    "start",
    [
        lambda env, seed: env.seeded(42),
        lambda env, seed: env.seeded(42 if seed is None else seed),
        lambda env, seed: env.seeded(None if seed is None else 42),
        lambda env, seed: np.random.seed(0) or np.random.rand,
        lambda env, seed: random.seed(0) or random.random,
        lambda env, seed: torch.manual_seed(0) and (lambda: torch.rand(()).item()),
        lambda env, seed: setattr(env, "rng", np.random.RandomState(0)) or env.rng.rand,
        lambda env, seed: np.random.default_rng(0).random(1).item,
        lambda env, seed: default_rng(0).random(1).item,
        lambda env, seed: np.random.RandomState(0).rand(1).item,
        lambda env, seed: random.Random(0).random().__float__,
    ],
)
def test_a_fixed_seed_is_refused(start):
    with pytest.raises(BadInput, match="sets a fixed seed"):
        check_seeding(*source_of(lambda: Coins(start)))


@pytest.mark.parametrize(
    ("start", "different"),
    [
        (lambda env, seed: env.seeded(seed), 3),
        (lambda env, seed: env.rng.random, 3),  # seeded in the constructor
        (lambda env, seed: np.random.default_rng(0).random() and env.seeded(seed), 3),  # one map, with luck in it
        (lambda env, seed: env.map.sum, 1),
        (lambda env, seed: np.random.seed(0) or (env.seeded(0) and env.map.sum), 1),  # seeds, but never draws
    ],
)
def test_an_honest_environment_passes_and_its_copies_differ_if_it_has_luck(start, different):
    source, spec = source_of(lambda: Coins(start))
    check_seeding(source, spec)
    envs = Envs(source, spec, 3, 0, "a test")
    assert len(np.unique([envs.step(np.zeros(3))["reward"] for _ in range(9)][-1])) == different


def test_the_check_opens_one_copy_at_a_time():
    class Licensed(Coins):
        def __init__(self):
            super().__init__(lambda env, seed: env.seeded(42))
            assert licence.acquire(blocking=False)

        def close(self):
            licence.release()

    licence = threading.Lock()
    with pytest.raises(BadInput, match="sets a fixed seed"):
        check_seeding(*source_of(Licensed))


@pytest.mark.thorough
def test_slow_resets_are_tried_in_other_processes_and_a_fixed_seed_is_still_refused():
    honest, fixed = (source_of(lambda fix=fix: Coins(lambda env, seed: env.seeded(fix or seed))) for fix in (None, 42))
    for source, _ in (honest, fixed):
        source.step_time = source.step_time._replace(reset=5)
    with mock.patch.object(Coins, "reset", autospec=True, side_effect=Coins.reset) as reset:
        check_seeding(*honest)
    assert not reset.called
    with pytest.raises(BadInput, match="sets a fixed seed"):
        check_seeding(*fixed)


def test_a_map_that_the_first_reset_draws_is_the_same_in_all_copies():
    def start(env, seed):
        env.late_map = getattr(env, "late_map", None) or env.rng.random()
        return lambda: env.late_map

    test_an_honest_environment_passes_and_its_copies_differ_if_it_has_luck(start, 1)


def test_a_run_with_a_fixed_seed_is_refused_unless_that_is_intended(tmp_path):
    settings = {"env__factory": lambda: Coins(lambda env, seed: env.seeded(42)), "run__steps": 100}
    with pytest.raises(BadInput, match=r"env\.check_seeding=false"):
        train_briefly(tmp_path / "refused", **settings)
    assert train_briefly(tmp_path / "run", **settings, env__check_seeding=False).status == "finished"


def test_a_fixed_seed_in_a_batch_is_refused(device):
    class Fixed(CartPole):
        def initial(self):
            torch.manual_seed(0)
            return super().initial()

    plan = plan_for("ppo", device=device, env__vector_factory=Fixed)
    with pytest.raises(BadInput, match="sets a fixed seed"):
        check_seeding(plan.source, plan.spec)


def test_the_environments_of_a_batch_do_not_share_the_seed_of_their_constructor():
    def batch(num_envs, device):
        return gym.vector.SyncVectorEnv([lambda: Coins(lambda env, seed: env.rng.random)] * num_envs)

    score = plan_for("ppo", env__vector_factory=batch, eval__episodes=2).make_evaluation()().score(0)
    assert score.return_std > 0


SHELF = """
import gymnasium as gym, numpy as np
from {name}_goods import ORDER

class Shelf(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (4,)), gym.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([name == "tea" for name in ORDER]), {{}}

    def step(self, action):
        return self.reset()[0], 0.0, True, False, {{}}
"""


def shelf(tmp_path, monkeypatch, name, order):
    (tmp_path / f"{name}.py").write_text(SHELF.format(name=name))
    (tmp_path / f"{name}_goods.py").write_text(f"ORDER = {order}('milk eggs tea jam'.split()))")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(hash_order, "_MORE_HASH_SEEDS", ())
    source = EnvSource(EnvConfig(factory=f"{name}:Shelf"))
    return source, source.probe()


def plays(monkeypatch, digests):
    monkeypatch.setattr(hash_order, "_play_under", lambda _, seeds: {seed: digests(seed) for seed in seeds})


def test_features_in_the_order_of_a_set_are_refused_and_sorted_ones_are_not(tmp_path, monkeypatch):
    check_seeding(*shelf(tmp_path, monkeypatch, "tidy", "(lambda goods: sorted(goods))(set"))
    with pytest.raises(BadInput, match="another PYTHONHASHSEED"):
        check_seeding(*shelf(tmp_path, monkeypatch, "untidy", "list(set"))


def test_no_process_is_started_for_a_set_that_is_sorted_at_once(tmp_path, monkeypatch):
    started = []
    monkeypatch.setattr(hash_order, "_play_under", lambda *arguments: started.append(arguments) or {})
    check_seeding(*shelf(tmp_path, monkeypatch, "plain", "sorted(set"))
    assert not started


def test_an_environment_that_differs_by_chance_is_not_blamed_on_the_hash_seed(tmp_path, monkeypatch):
    source, spec = shelf(tmp_path, monkeypatch, "lucky", "list(set")
    luck = {1: [["usual"], ["rare"]]}
    plays(monkeypatch, lambda seed: luck.get(seed, [["usual"]]).pop())
    check_seeding(source, spec)
    assert luck == {1: []}


def test_play_under_another_hash_seed_keeps_to_the_mask_of_a_method():
    source = EnvSource(EnvConfig(factory=name_of(ForMaskablePPO), kwargs={"multi": False}))
    with own_random_state():
        assert (
            len(hash_order._digests(source.small_batch_maker(spec := source.probe()), spec)) > 6
        )  # its step asserts that


def test_a_relative_import_that_fails_is_passed_over(tmp_path, monkeypatch):
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop" / "task.py").write_text(
        "try:\n    from ..goods import ORDER\nexcept ImportError:\n    ORDER = 1"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert not may_use_sets([(importlib.import_module("shop.task").__name__, "ORDER")])


def test_a_package_of_another_environment_on_the_path_is_not_taken_for_the_user_s_code(tmp_path, monkeypatch):
    (packages := tmp_path / "site-packages").mkdir()
    (packages / "borrowed.py").write_text("ORDER = list({'a', 'b'})")
    (tmp_path / "borrower.py").write_text("import borrowed")
    monkeypatch.syspath_prepend(packages)
    monkeypatch.syspath_prepend(tmp_path)
    assert not may_use_sets([(importlib.import_module("borrower").__name__, "borrowed")])
    assert modules_of(["borrower"]).own == ["borrower"]


def test_an_older_run_that_depends_on_the_hash_seed_is_not_played_under_a_random_one(tmp_path, monkeypatch):
    source, spec = shelf(tmp_path, monkeypatch, "older", "list(set")
    source.config.legacy = True
    plays(monkeypatch, lambda hash_seed: [hash_seed])
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    check_hash_seed_of_older_run(source, spec)
    monkeypatch.delenv("PYTHONHASHSEED")
    with pytest.raises(BadInput, match="start Python with PYTHONHASHSEED=0"):
        check_hash_seed_of_older_run(source, spec)


@pytest.mark.parametrize(
    ("order", "found"),
    [
        ("ORDER = list(set('abcd'))", "ORDER"),
        ("GOODS = {'a', 'b'}; ORDER: list = [name for name in GOODS]", "ORDER"),
        ("GOODS = list({'a', 'b'}); ORDER = {name: place for place, name in enumerate(GOODS)}", "ORDER"),
        ("ORDER = sorted(set('abcd'))", None),
        ("ORDER = list(set('abcd')); ORDER.sort()", None),
        ("ORDER = {'easy': {(1, 1)}, 'hard': {(1, 1), (2, 2)}}", None),
        ("ORDER = {name: len(name) for name in {'tea', 'milk'}}", None),
    ],
)
def test_a_script_s_constant_in_the_order_of_a_set_is_found(tmp_path, monkeypatch, order, found):
    code = SHELF.format(name="").replace("from _goods import ORDER", order)
    (file := tmp_path / "script.py").write_text(code + "UNUSED = list(set('abcd'))")
    monkeypatch.setitem(sys.modules, "__main__", SimpleNamespace(**runpy.run_path(str(file))))
    assert ordered_by_set_in_script([("__main__", "Shelf")]) == found

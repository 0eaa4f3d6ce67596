"""The example of docs/new-algorithm.md."""

import dataclasses
import functools
import importlib
import math
import re

import pytest
import torch

from stampede.algorithms import dqn
from stampede.algorithms.base import Update
from stampede.errors import BadInput
from stampede.service.api import evaluate
from tests.end_to_end.commands import ROOT
from tests.harness import LocalRun, plan_for, saved_run

QUICK = {"algorithm__gamma": 0.5, "algorithm__target_every": 10, "optimizer__lr": 0.01}


@pytest.fixture(autouse=True)
def in_its_folder(monkeypatch):
    monkeypatch.chdir(ROOT / "examples" / "munchausen")


def test_captured_it_learns_the_soft_value(device, capturing):
    """Two actions that both pay 1 are equally likely, so q = 1 + bonus * t * log(1/2) + gamma * (q + t * log 2)."""
    plan = plan_for("munchausen.yaml", "Constant", device=device, algorithm__temperature=1, **QUICK)
    policy = LocalRun(plan, capturing).run(25).learner.policy
    obs = {"observation": torch.ones(1, 1, device=device), "step": torch.zeros(1, device=device)}
    q, _ = policy.network(obs, None)
    assert q[0].tolist() == pytest.approx([2 * (1 + (0.5 - 0.9) * math.log(2))] * 2, abs=0.05)


def test_its_saved_run_opens_and_keeps_to_masks(tmp_path):
    run, _ = saved_run(tmp_path, "munchausen.yaml", "Masked", **QUICK)
    assert run.learner.updates > 0 == run.learner.skipped
    assert evaluate(tmp_path, episodes=3).return_mean == 6


def test_the_parts_are_where_the_page_says():
    rows = re.findall(r"^\| (`[A-Z].*?) \| `([\w.]+)` \|", (ROOT / "docs" / "new-algorithm.md").read_text(), re.M)
    parts = [(module, name) for names, module in rows for name in re.findall(r"\w+", names)]
    assert parts and all(hasattr(importlib.import_module(module), name) for module, name in parts)


def test_its_settings_are_checked():
    with pytest.raises(BadInput, match=r"algorithm\.bonus"):
        plan_for("munchausen.yaml", algorithm__bonus=2)


@pytest.mark.parametrize("standardises", [True, False])
def test_an_update_that_extends_dqn_gets_observations_as_its_actors_do(standardises, device, capturing):
    class Algorithm(torch.nn.Module):
        def __init__(self, policy):
            super().__init__()
            self.policy = policy

        def update(self, batch):
            seen = (self.policy.observations(batch) if standardises else batch)["observation"][:, 0]
            return Update({"mean": seen.mean().float(), "std": seen.std().float()}, batch["mask"].any())

    class Own(dqn.Config):
        def build(self, policy, tools):
            return Algorithm(policy)

    wide = {"learner__batch_size": 256, "actors__envs": 64}  # so that one batch gives good statistics
    plan = plan_for(device=device, env__factory="tests.learner.test_untuned:Gauge", **wide)
    make_policy = functools.partial(Own().policy, plan.spec, plan.config.model)
    learner = dataclasses.replace(plan.learner, algorithm=Own(), make_policy=make_policy)
    metrics = LocalRun(dataclasses.replace(plan, learner=learner), capturing).run(8).metrics
    assert [metrics["mean"], metrics["std"]] == pytest.approx([0, 1], abs=0.2)

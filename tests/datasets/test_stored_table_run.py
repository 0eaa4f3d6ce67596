"""A run that the last release trained from a table, which today's rules would read otherwise in nearly every column.

`released.json` holds the actions that the release itself gave.
"""

import json
import re
import shutil

import numpy as np
import pytest
import torch

import stampede
from tests.end_to_end.commands import ROOT


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(folder := shutil.copytree(ROOT / "tests" / "fixtures" / "table-run-2", tmp_path / "run"))
    return folder


def test_it_plays_and_exports_the_same_actions(run):
    released = json.loads((run / "released.json").read_text())
    np.testing.assert_allclose(stampede.load_policy(run).act(released["rows"]), released["actions"], rtol=1e-5)
    stampede.export(run, "policy.pt2")
    rows = torch.tensor([[1, 2, 7], [1, 0, 7], [8.5, 1, 120]])
    np.testing.assert_allclose(torch.export.load("policy.pt2").module()(rows), released["actions"], rtol=1e-5)


def test_it_resumes_on_the_same_steps(run):
    summary = stampede.resume(run, {"run.updates": 23})
    assert (summary.status, summary.updates) == ("finished", 23)


def test_it_is_estimated_from_other_logs(run, monkeypatch):
    monkeypatch.setattr("stampede.service.trained.estimate.UPDATES", 5)
    other = re.sub(r"(2024\.\d+),", r"\1,1", (run / "logs.csv").read_text())  # with ten more pieces in stock
    (run / "other.csv").write_text(other)
    assert stampede.estimate(run, overrides={"dataset.path": "other.csv"}).episodes == 12

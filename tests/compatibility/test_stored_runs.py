"""Run folders that earlier releases wrote. They are never rewritten: a new format adds its own beside them.

Each `released.json` holds what the release itself made of its folder.
"""

import shutil

import numpy as np
import pytest

from actors.envs.source import EnvSource
from service.api import evaluate, load_policy
from service.config.load import load_config
from service.files.folder import RunFolder
from tests.end_to_end.commands import ROOT
from tests.fixtures.tasks import play

FIXTURES = ROOT / "tests" / "fixtures"


@pytest.fixture(params=sorted(path.name for path in FIXTURES.glob("format-*")))
def folder(request, tmp_path):
    return RunFolder(shutil.copytree(FIXTURES / request.param, tmp_path / "run"))


def test_it_plays_the_same_actions(folder):
    released, env = folder.read_json("released.json"), EnvSource(load_config(folder.fetch("config.yaml")).env).make()
    np.testing.assert_allclose(play(load_policy(folder.name, "latest"), env), released["played"], atol=1e-4)
    assert evaluate(folder.name, 4, which="latest").return_mean == pytest.approx(released["return_mean"], rel=1e-3)

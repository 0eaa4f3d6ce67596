"""What the first release let people import and run."""

import importlib
import json
import shutil
import sys

import pytest

import stampede
from stampede.aliases import new_path
from tests.end_to_end.commands import ROOT, Commands

FIXTURES = ROOT / "tests" / "fixtures"
RELEASED = {line.split()[0]: line.split()[1:] for line in (FIXTURES / "released-names.txt").read_text().splitlines()}
GONE = {"actors.remote": ["pack"]}  # a helper that only worked inside a role's Ray process


@pytest.mark.parametrize("path", RELEASED)
def test_a_released_module_is_the_present_one_and_has_its_names(path):
    module = importlib.import_module(path)
    assert hasattr(module, "__path__") or module is importlib.import_module(new_path(path))
    assert [name for name in RELEASED[path] if not hasattr(module, name)] == GONE.get(path, [])


def test_the_released_api_is_that_of_the_package():
    from service import api

    assert all(getattr(api, name) is getattr(stampede, name) for name in RELEASED["service.api"])


def test_a_module_that_never_existed_is_not_found():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("actors.replay.nothing")


def test_the_released_munchausen_example_trains_with_python_m_service(tmp_path):
    shutil.copytree(FIXTURES / "released-examples", tmp_path, dirs_exist_ok=True)
    words = "train munchausen.yaml algorithm.bonus=0.5 run.updates=20 run.dir=run run.backend=local wandb.mode=disabled"
    Commands(tmp_path).run([sys.executable, "-m", "service", *words.split()])
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["updates"] == 20


def test_importing_the_package_loads_neither_torch_nor_ray(tmp_path):
    loaded = "print(*sorted({'torch', 'ray', 'numpy'} & set(sys.modules)))"
    script = f"import sys, stampede; {loaded}; [getattr(stampede, name) for name in stampede.__all__]; {loaded}"
    assert Commands(tmp_path).run([sys.executable, "-c", script]) == "\nnumpy torch\n"

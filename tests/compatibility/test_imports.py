"""What the first release let people import and run."""

import importlib

import pytest

from tests.end_to_end.commands import ROOT

FIXTURES = ROOT / "tests" / "fixtures"
RELEASED = {line.split()[0]: line.split()[1:] for line in (FIXTURES / "released-names.txt").read_text().splitlines()}


@pytest.mark.parametrize("path", RELEASED)
def test_a_released_module_has_its_names(path):
    module = importlib.import_module(path)
    assert [name for name in RELEASED[path] if not hasattr(module, name)] == []

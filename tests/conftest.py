import gc
import os
import random

import pytest
import torch
from hypothesis import settings

from stampede.capture.audit import Audit
from stampede.capture.graph import Speedups, record_cuda_graph
from tests.tape import record_tape

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", RAY_USAGE_STATS_ENABLED="0")
os.environ.pop("RAY_ADDRESS", None)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of some hundred processes compiles the source again
torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

AUDITED = {"algorithms", "capture", "test_learner.py", "test_spaces.py", "test_sets.py"}  # folders and files


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    random.seed(1)


@pytest.fixture(autouse=True, scope="module")
def slow_checks_only_where_they_are_tested(request):
    """The other tests start the same few algorithms and environments hundreds of times."""
    with pytest.MonkeyPatch.context() as patch:
        if not AUDITED & set(request.path.parts[-2:]):
            run = Audit.run
            patch.setattr(Audit, "run", lambda audit: audit.captured.speedups.has_cpu_graph or run(audit))
        if request.path.name != "test_seeding.py":  # this check starts three processes for a file that has a set
            patch.setattr("stampede.envs.trials.repeatable.depends_on_hash_seed", lambda *_: False)
        if request.path.name != "test_script_values.py":  # and this one, if an earlier test has imported the simulator
            patch.setattr("stampede.service.training.start.values_from_script", lambda *_: [])
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def capturing(device):
    """Capture without compile: a CUDA graph on a GPU, and the tape that stands in for one on a CPU."""
    return Speedups("actors", recorder=record_cuda_graph if device.type == "cuda" else record_tape)


@pytest.fixture
def speedups(device, capturing):
    """A run's own on a GPU, which compile too."""
    return None if device.type == "cuda" else capturing


def pytest_collection_modifyitems(items):
    """The longest test first, so that no core is left alone with it at the end."""
    items.sort(key=lambda item: "deploy" not in item.path.parts)


def pytest_collection_finish():
    """The libraries' millions of objects would otherwise be searched for garbage again and again."""
    gc.freeze()
    gc.set_threshold(20_000)

"""Torch's flags belong to the process, so most ways of setting them are tried in a fork."""

import multiprocessing

import pytest
import torch

import stampede
from stampede.networks.precision import consistent_tf32_flags, has_bf16, in_tf32
from tests.harness import LocalRun, plan_for, train_briefly

SETTINGS = [
    "pass",
    "torch.set_float32_matmul_precision('medium')",
    "backends.cuda.matmul.allow_tf32 = True; backends.cudnn.allow_tf32 = False",
    "backends.fp32_precision = 'tf32'",
    "backends.fp32_precision = 'ieee'",
    "backends.cuda.matmul.fp32_precision = 'tf32'",
    "backends.mkldnn.matmul.fp32_precision = 'bf16'",
    "backends.fp32_precision = 'tf32'; backends.cudnn.conv.fp32_precision = 'ieee'",
    "torch.set_float32_matmul_precision('high'); backends.cuda.matmul.fp32_precision = 'ieee'",
]
OLD = ["torch.get_float32_matmul_precision()", "backends.cuda.matmul.allow_tf32", "backends.cudnn.allow_tf32"]
NEW = [f"backends.{name}.fp32_precision" for name in ("cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul")]
NAMES = {"torch": torch, "backends": torch.backends}


def read(flag):
    try:
        return eval(flag, NAMES)
    except RuntimeError:
        return "unreadable"


def check_flags(setting):
    exec(setting, NAMES)
    before = [read(flag) for flag in NEW + OLD]
    products, convolutions = (precision == "tf32" for precision in before[:2])
    with in_tf32(False), consistent_tf32_flags():
        assert [read(flag) for flag in OLD] == ["high" if products else "highest", products, convolutions]
        with in_tf32(True):
            assert [read(flag) for flag in (NEW[0], *OLD)] == ["tf32", "high", True, convolutions]
    with in_tf32(True):
        assert read(NEW[0]) == "tf32"
    assert [read(flag) for flag in NEW + OLD] == before


@pytest.mark.parametrize("setting", SETTINGS)
def test_the_user_s_flags_are_readable_inside_and_unchanged_afterwards(setting):
    process = multiprocessing.get_context("fork").Process(target=check_flags, args=[setting])
    process.start()
    process.join()
    assert process.exitcode == 0


@pytest.mark.parametrize(("major", "native"), [(7, False), (8, True)])
def test_a_gpu_that_emulates_bfloat16_does_not_have_it(major, native, monkeypatch):
    monkeypatch.setattr(
        torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation or major > 7
    )
    assert has_bf16(torch.device("cuda")) == native and not has_bf16(torch.device("cpu"))


@pytest.mark.parametrize("tf32", [False, True])
def test_a_learner_works_once_a_library_has_set_the_new_flag(tf32, device, speedups, monkeypatch):
    """On a GPU it compiles and captures."""
    monkeypatch.setattr(torch.backends, "fp32_precision", "tf32")
    learner = LocalRun(plan_for(device=device, learner__tf32=tf32), speedups).run(40).learner
    assert learner.updates and torch.backends.cuda.matmul.fp32_precision == "tf32"


@pytest.mark.thorough
def test_a_policy_is_exported_once_a_library_has_set_the_new_flag(tmp_path, request):
    train_briefly(tmp_path / "run", run__steps=200)
    request.addfinalizer(lambda: setattr(torch.backends.cudnn, "allow_tf32", True))
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    stampede.export(tmp_path / "run", tmp_path / "policy.pt2")
    assert (tmp_path / "policy.pt2").exists() and torch.backends.cudnn.conv.fp32_precision == "ieee"


@pytest.mark.gpu
def test_products_on_a_gpu_are_rounded_only_in_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends, "fp32_precision", "ieee")
    x = torch.randn(512, 512, device="cuda")

    def error():
        return (x @ x - x.double() @ x.double()).abs().max().item()

    with in_tf32(True):
        assert (error() > 3e-3) == has_bf16(x.device)  # both came with Ampere
    assert error() < 3e-3

"""Each fault is planted in an otherwise sound function, and the audit must name it."""

import pytest
import torch
from torch import nn

from stampede.capture.audit import Audit
from stampede.capture.graph import Captured, Speedups
from stampede.errors import RunFailure
from tests.harness import assert_same_state, state_of


class Sound(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8), requires_grad=False)
        self.rate = nn.Buffer(torch.tensor(1.0))
        self.total = nn.Buffer(torch.zeros(8))

    def step(self, inputs):
        self.total.add_(self.read_rate() * inputs["x"])
        return {"y": inputs["x"] * self.weight + self.noise()}

    def noise(self):
        return torch.rand_like(self.weight)

    def read_rate(self):
        return self.rate

    def load_weights(self):
        self.weight.copy_(torch.randn_like(self.weight))

    def move_schedule(self):
        self.rate.fill_(0.25)


class FrozenNoise(Sound):
    def noise(self):
        return torch.rand(()).numpy().item()


class ReplacedWeights(Sound):
    def load_weights(self):
        self.retired = self.weight.data  # so that the graph's memory stays valid
        self.weight = nn.Parameter(torch.randn_like(self.weight), requires_grad=False)


class PythonSchedule(Sound):
    python_rate = 1.0

    def read_rate(self):
        return self.python_rate

    def move_schedule(self):
        self.python_rate = 0.25


class LeakingOutputs(Captured):
    def __call__(self, inputs):
        self.inputs["x"].copy_(inputs["x"])
        return self.replay()


class IgnoringInputs(Captured):
    def __call__(self, inputs):
        return super().__call__(self.inputs)


def audit_of(model, device, speedups, kind=Captured):
    model.to(device)

    def make_inputs():
        return {"x": torch.randn(8, device=device)}

    changes = {"new weights": model.load_weights, "new schedule values": model.move_schedule}
    return Audit(kind("policy", speedups.compile(model.step), make_inputs(), model, speedups), make_inputs, changes)


def test_a_sound_function_passes_and_is_left_untouched(device, capturing):
    model = Sound().to(device)
    before = state_of(model)
    audit = audit_of(model, device, capturing)
    torch.manual_seed(7)
    audit.run()
    drawn = torch.rand(3, device=device)
    torch.manual_seed(7)
    assert torch.equal(drawn, torch.rand(3, device=device))
    assert_same_state(state_of(model), before)


@pytest.mark.parametrize(
    ("model", "kind", "finding"),
    [
        (FrozenNoise, Captured, "random draws repeat"),
        (Sound, LeakingOutputs, "overwrote outputs that were kept: y"),
        (Sound, IgnoringInputs, "on new inputs, captured and uncaptured calls differ: y"),
        (ReplacedWeights, Captured, "after new weights, captured and uncaptured calls differ: y"),
        (PythonSchedule, Captured, "after new schedule values, .* differ: the change in total"),
    ],
)
def test_a_planted_fault_is_named(model, kind, finding, device, capturing):
    with pytest.raises(RunFailure, match=f"{finding}.*actors.capture=false"):
        audit_of(model(), device, capturing, kind).run()


def test_a_miscompiled_function_is_named():
    class Miscompiling(Speedups):
        def compile(self, function):
            def backend(graph, _):
                return lambda *inputs: [output * 1.5 for output in graph(*inputs)]

            return torch.compile(function, backend=backend)

    with pytest.raises(RunFailure, match=r"compiled and eager calls differ: y by 50.*actors.compile=false"):
        audit_of(Sound(), "cpu", Miscompiling("actors", compiled=True)).run()


@pytest.mark.parametrize("message", ["CUDA out of memory. Tried to allocate 2 MiB", "CUDA driver error: out of memory"])
def test_a_full_gpu_is_not_blamed_on_the_network(message):
    def recorder(_):
        raise RuntimeError(message)

    with pytest.raises(RuntimeError, match=message):
        Captured("policy", dict, {}, nn.Identity(), Speedups("actors", recorder=recorder))

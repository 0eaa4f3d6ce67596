"""A graph on the CPU gives the very bits of eager calls, but for the rounding of some large operations."""

import itertools
import operator
from unittest import mock

import pytest
import torch

from stampede.capture import cpu_kernels
from stampede.capture.cpu_graph import record_cpu_graph
from stampede.capture.graph import Speedups, preserved
from stampede.estimation import fqe
from stampede.estimation.logs import Logs
from tests.harness import LocalRun, assert_same_state, collector_for, plan_for, state_of
from tests.learner.test_colocated import worker_for
from tests.service.test_estimate import SPEC, sample_of, walks

OPERATORS = ["add", "sub", "mul", "truediv", "floordiv", "mod", "eq", "ne", "lt", "le", "gt", "ge", "and_", "or_"]


@pytest.mark.parametrize("name", OPERATORS)
def test_numpy_computes_in_the_types_that_torch_would(name):
    function, numbers = getattr(operator, name), torch.tensor([-7.3, -1.0, 0.1, 1.0, 3.0, 16_777_217.0]).double()
    tensors = [numbers.to(kind) for kind in (torch.bool, torch.int32, torch.int64, torch.float32, torch.float64)]
    tensors += [torch.tensor([1, 2, 3, 100, 200, 255], dtype=torch.uint8), numbers[2], torch.tensor(3)]
    pairs = []
    for one, other in itertools.product([*tensors, 0.1, 3, True], repeat=2):
        try:
            pairs += [(one, other)] * torch.is_tensor(function(one, other))
        except (RuntimeError, TypeError):  # torch has no such operation, or an integer is divided by 0
            continue

    def results():
        return {str(pair): function(*pair) for pair in pairs}

    replay = record_cpu_graph(results)
    for output in replay().values():
        output.zero_()
    assert len(pairs) > 20
    assert_same_state(replay(), results())


@pytest.mark.parametrize("kind", [torch.int64, torch.float32, torch.float64])
def test_numpy_selects_joins_and_clamps_as_torch_does(kind):
    x, rows = torch.zeros(4, 3, 2, dtype=kind), torch.zeros(5, dtype=torch.int64)

    def results():
        each = [x.clamp(-1, 0.5), x.clamp(max=1), x.clamp(x[0], x[1]), (x * 1).clamp_(-1, 2), x.relu()]
        each += [x.where(x > 0, 0.1), x.where(x[0] > 0, x[1].float()), x.isnan(), x.isinf(), x.logical_and(x[0])]
        each += [torch.cat([x, x[:, :1]], -2), torch.cat([x, x > 0]), torch.stack([x.mT, -x.mT], -1)]
        each += [x.index_select(1, rows), x.mT.index_select(2, rows), x[rows], x[:, rows], x[rows, :, rows % 2]]
        return dict(enumerate(each))

    replay = record_cpu_graph(results)
    torch.manual_seed(0)
    x.copy_(3 * torch.randn(x.shape))
    rows.random_(3)
    if kind.is_floating_point:
        x[0, 0], x[2, 1] = torch.nan, -torch.inf
    assert_same_state(replay(), results())


def test_a_tensor_that_begins_as_a_constant_begins_so_at_every_replay():
    given = torch.ones(3)

    def sums():
        made = {"zeros": torch.zeros(3), "literal": torch.tensor([0.0, 0, 0]), "like": torch.zeros_like(given * 2)}
        return {name: start.add_(given) * 1 for name, start in made.items()}

    replay = record_cpu_graph(sums)
    for value in (2, 3):
        given.fill_(value)
        assert all(output.tolist() == [value] * 3 for output in replay().values())


@pytest.mark.parametrize(("shape", "offset"), [((256, 128), 0), ((128, 2, 128), 30)])
def test_quicker_kernels_give_the_same_values_and_gradients(shape, offset, monkeypatch):
    monkeypatch.setattr(cpu_kernels, "has_amd_cpu", lambda: True)
    torch.manual_seed(0)
    first, second, x = torch.nn.Linear(128, 128), torch.nn.Linear(128, 128, bias=False), torch.randn(shape)

    def passes():
        y = second(torch.nn.functional.layer_norm(first(x) + offset, [128]).tanh())
        gradients = torch.autograd.grad(y.square().mean(), [first.weight, first.bias, second.weight])
        return {
            "y": y.detach().relu(),
            "narrow": x.flatten(0, -2) @ first.weight.detach()[:, :3],
            "batched": torch.stack([first.weight, second.weight]).detach() @ x.flatten(0, -2).T.expand(2, -1, -1),
            "strided": x.flatten(0, -2) @ second.weight.detach().flip(0)[:1].expand(128, -1),
        } | {str(place): 100 * gradient for place, gradient in enumerate(gradients)}

    replay = record_cpu_graph(passes)
    x.normal_()
    assert not torch.equal(replay()["y"], passes()["y"])
    assert_same_state(replay(), passes(), rtol=1e-4, atol=1e-4)


def test_what_nothing_reads_is_left_out_but_for_draws():
    index, given = torch.zeros(1, dtype=torch.int64), torch.ones(2)

    def function():
        given.index_select(0, index).add_(torch.rand(1))
        return {"drawn": torch.rand(1)}

    replay = record_cpu_graph(function)
    torch.manual_seed(0)
    expected = function()
    index.fill_(5)
    torch.manual_seed(0)
    assert_same_state(replay(), expected)


def test_memory_is_not_reused_while_a_view_or_an_owner_needs_it():
    given, kept = torch.ones(4), {}

    def chain():
        view = (given + 1)[:2]
        kept["result"] = given * 5
        others = (given * 3).square().neg().exp()
        return {"sum": view + others[:2]}

    replay = record_cpu_graph(chain)
    given.fill_(0.5)
    actual, owned = replay()["sum"].clone(), kept["result"]
    assert owned.tolist() == [2.5] * 4 and torch.equal(actual, chain()["sum"])


def test_copies_are_recorded_in_a_caller_s_inference_mode():
    def copies():
        return {"cast": given.double() + 1, "reshaped": given.T.reshape(-1) + 1, "dense": given.T.contiguous() + 1}

    with torch.inference_mode():
        given = torch.zeros(2, 3)
        replay = record_cpu_graph(copies)
        given.copy_(torch.arange(6).view(2, 3))
        assert_same_state(replay(), copies())


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_gradients_are_recorded_while_a_caller_detects_anomalies():
    weight = torch.ones(2, requires_grad=True)
    with torch.autograd.detect_anomaly():
        replay = record_cpu_graph(lambda: {"slope": torch.autograd.grad(weight.square().sum(), weight)[0]})
        assert torch.is_anomaly_enabled()
    weight.detach().fill_(3)
    assert replay()["slope"].tolist() == [6, 6]


@pytest.mark.parametrize("read", [torch.Tensor.item, bool, torch.nonzero, lambda x: x[x > 0]])
def test_a_value_that_decides_what_runs_is_refused(read):
    with pytest.raises(RuntimeError, match="synchronizing"):
        record_cpu_graph(lambda: read(torch.ones(1)))


@pytest.mark.parametrize(
    ("preset", "settings"),
    [
        ("dqn-cartpole", {"model__memory": "lstm"}),
        ("ppo-cartpole", {}),
        ("flash-sac", {"env__id": "Pendulum-v1", "learner__bf16": False}),
    ],
)
def test_a_run_is_captured_by_default_and_learns_what_it_would_eagerly(preset, settings, monkeypatch):
    monkeypatch.setattr(cpu_kernels, "_KERNELS", {})  # which round otherwise
    plan, states = plan_for(preset, **settings), []
    for speedups in (Speedups("learner"), None):
        run = LocalRun(plan, speedups)
        states.append(state_of(run.run(3).learner.state))
    assert run.learner.updates > 0
    assert_same_state(*states)
    run.learner.algorithm.update = None  # a replay calls no Python of the algorithm's
    with preserved(run.learner.state):
        run.learner.run_block(range(1))


def test_a_learner_that_plays_inserts_what_it_would_eagerly():
    settings = {"env__vector_factory": "tests.batches:Tensors", "replay__capacity": 200}  # so that the rings wrap
    states = []
    for speedups in (Speedups("learner"), None):
        buffer = worker_for(plan_for(**settings), speedups, chunks=5).buffer
        table = buffer.played.table
        states.append(state_of(buffer) | {"head": table.head} | {key: rows[:-1] for key, rows in table.columns.items()})
    assert buffer._insert.speedups.has_cpu_graph
    assert_same_state(*states, rtol=1e-4, atol=1e-5)


def test_the_fit_of_an_estimate_learns_what_it_would_eagerly(tmp_path, monkeypatch):
    logs, states = Logs(sample_of(tmp_path, walks()), SPEC, 0.9), []
    for recorder in (None, record_cpu_graph):
        monkeypatch.setattr(fqe, "record_cpu_graph", recorder)
        torch.manual_seed(0)
        fitted = fqe.FittedQ(logs)
        assert len(list(fitted.fit(torch.ones_like(logs.rows["action"]), 20))) == 20
        states.append(state_of(fitted))
    assert_same_state(*states, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("encoder", ["BranchingEncoder", "CountingEncoder", "RebindingEncoder", "RecurrentEncoder"])
def test_a_user_s_code_need_not_keep_to_the_rules_of_a_graph(encoder):
    assert LocalRun(plan_for(model__encoder=f"tests.envs:{encoder}")).run(2).learner.updates > 0


class Doubling(torch.nn.Module):
    """It changes its input in place, and what it returns depends on a Python value."""

    factor = 2.0

    def __init__(self, space):
        super().__init__()

    def forward(self, observation):
        return observation.mul_(self.factor)


@pytest.mark.parametrize(
    ("preset", "settings"), [("ppo-cartpole", {}), ("r2d2-memory", {}), ("sac", {"env__id": "Pendulum-v1"})]
)
def test_a_policy_s_graph_calls_the_user_s_encoder_at_every_step_and_plays_as_eager_code(preset, settings, monkeypatch):
    plan = plan_for(preset, model__encoder=f"{__name__}:Doubling", **settings)
    eager, captured = (collector_for(plan, speedups) for speedups in (Speedups("actors"), None))
    monkeypatch.setattr(captured.inference.policy, "sample", None)  # which a replay does not call
    chunks = []
    for collector in (eager, captured):
        torch.manual_seed(0)
        collector.load(plan.learner.initial)
        chunks.append([collector.collect().rows])
        with mock.patch.object(Doubling, "factor", 1000.0):
            chunks[-1].append(collector.collect().rows)
    torch.testing.assert_close(*chunks, rtol=1e-3, atol=1e-3)

"""Sound encoders train, and the others are refused by name. On a GPU they are compiled as well as captured."""

import pytest
import torch

from stampede.errors import BadInput, RunFailure
from stampede.networks.user_encoder import can_be_compiled
from tests.harness import LocalRun, collector_for, learner_for, plan_for, state_of

SOUND = ["NormalizedEncoder", "BatchNormEncoder", "AttentionEncoder", "RecurrentEncoder", "FrozenEncoder"]


def plan_with(encoder, preset="dqn-cartpole", device="cpu", **more):
    return plan_for(preset, device=device, model__encoder=f"tests.envs:{encoder}", **more)


@pytest.mark.parametrize("preset", ["dqn-cartpole", "ppo-cartpole"])
@pytest.mark.parametrize("encoder", SOUND)
def test_every_weight_that_should_learn_does(encoder, preset, device, speedups):
    on_tape = encoder != "RecurrentEncoder"  # whose CPU kernel keeps memory that the tape cannot see
    run = LocalRun(plan_with(encoder, preset, device), speedups if on_tape else None)
    before = state_of(run.learner.policy)
    policy = run.run(2).learner.policy
    for name, parameter in policy.named_parameters():
        if name.rpartition(".")[2].startswith("weight"):
            assert torch.equal(parameter, before[name]) != parameter.requires_grad, name
    frozen = [name for name in before if "module.0.1.running_mean" in name]
    assert bool(frozen) == (encoder == "FrozenEncoder")
    assert not any(policy.state_dict()[name].any() for name in frozen)


@pytest.mark.parametrize("preset", ["dqn-cartpole", "ppo-cartpole"])
@pytest.mark.parametrize("build", [collector_for, learner_for])
class TestRefusals:
    @pytest.mark.parametrize("encoder", ["PythonNoiseEncoder", "CountingEncoder"])
    def test_python_state(self, encoder, preset, build, device, capturing):
        with pytest.raises(
            RunFailure, match=rf"encoder\.module \({encoder}\) draws or counts in Python.*capture=false"
        ):
            build(plan_with(encoder, preset, device), capturing)

    def test_a_buffer_that_is_rebound(self, preset, build, device, capturing):
        with pytest.raises(RunFailure, match=r"encoder\.module\.level is replaced.*self\.level\.copy_.*capture=false"):
            build(plan_with("RebindingEncoder", preset, device), capturing)

    @pytest.mark.parametrize("encoder", ["HostReadingEncoder", "BranchingEncoder"])
    def test_a_host_read(self, encoder, preset, build, device, capturing):
        section = "actors" if build is collector_for else "learner"
        with pytest.raises(BadInput, match=rf"values in Python.*\.py:\d+.*set {section}\.capture=false"):
            build(plan_with(encoder, preset, device), capturing)


@pytest.mark.gpu
@pytest.mark.parametrize("encoder", ["PythonNoiseEncoder", "RebindingEncoder", "BranchingEncoder"])
def test_compiling_hides_no_fault(encoder):
    with pytest.raises((BadInput, RunFailure), match=r"capture=false|compile=false"):
        learner_for(plan_with(encoder, device="cuda"))


def test_a_weight_that_leaves_the_optimizers_buffer_is_refused():
    with pytest.raises(BadInput, match=r"encoder\.module\.weight is moved to new memory"):
        learner_for(plan_with("MovingEncoder"))


@pytest.mark.parametrize(
    ("encoder", "in_training", "in_play"),
    [("NormalizedEncoder", False, True), ("FrozenEncoder", True, True), ("RecurrentEncoder", False, False)],
)
def test_only_what_draws_or_recurs_is_left_uncompiled(encoder, in_training, in_play):
    policy = plan_with(encoder).policy
    assert (can_be_compiled(policy, training=True), can_be_compiled(policy, training=False)) == (in_training, in_play)


def test_an_encoder_takes_arguments_from_the_config():
    policy = plan_with("NormalizedEncoder", model__encoder_kwargs__width=5).policy
    assert policy.network.torso.encoder.module[0].out_features == 5
    with pytest.raises(BadInput, match=r"unexpected keyword argument 'depth'. It takes: space, width"):
        plan_with("NormalizedEncoder", model__encoder_kwargs__depth=5)

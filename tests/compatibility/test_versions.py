"""Rules of earlier releases that none of the stored runs happens to use."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from stampede.envs.spec import Spec
from stampede.errors import BadInput
from stampede.networks.encoders import Convolutions
from stampede.networks.inputs import input_for
from stampede.service.config.load import load_config

PICTURE, NUMBER = spaces.Box(0, 255, (40, 41, 3), np.uint8), spaces.Box(0, np.inf, (1,), np.float64)


def policy_of(version, observations, actions=NUMBER):
    config = load_config("ppo", {"model.input_version": version})
    return config.algorithm.policy(Spec(observations, actions), config.model)


def test_a_timestamp_is_rounded_to_float32():
    normalizer, clock = policy_of(2, NUMBER).observations, 1.7e9 + torch.arange(60).double()[:, None]
    normalizer.add({"observation": clock}, torch.ones(60, dtype=torch.bool))
    assert not normalizer({"observation": clock})["observation"].any()


@pytest.mark.parametrize(
    ("space", "kind", "scale"), [(PICTURE, "image", 1 / 255), (spaces.Box(-np.inf, np.inf, (20, 20)), "grid", 1)]
)
def test_arrays_are_taken_for_what_they_were(space, kind, scale):
    policy = policy_of(2, space)
    how = input_for(policy.spec.parts[0], policy.model)
    assert (how.kind, how.scale, how.standardised) == (kind, scale, kind == "grid")


@pytest.mark.parametrize("version", [1, 2, 3])
def test_only_new_runs_pad_their_pictures(version):
    layers = [layer for layer in policy_of(version, PICTURE).modules() if isinstance(layer, Convolutions)]
    assert {layer.padding for layer in layers} == {(0, 3, 0, 4) if version == 3 else (0, 0, 0, 0)}


@pytest.mark.parametrize(("version", "middle"), [(1, 2**30), (2, 0)])
def test_the_first_release_took_an_integer_type_s_last_value_for_a_bound(version, middle):
    policy = policy_of(version, NUMBER, spaces.Box(0, 2**31 - 1, (1,), np.int32))
    assert policy.command(torch.zeros(1, 1)).item() == middle


@pytest.mark.parametrize("version", [1, 2])
def test_an_amount_without_a_bound_was_decoded_linearly(version):
    assert policy_of(version, NUMBER).command(torch.tensor([[9.0]])).item() == 9


@pytest.mark.parametrize(
    ("preset", "settings", "message"),
    [
        ("sac", ["model.input_version=1"], "SAC needs"),
        ("dqn", ["model.input_version=1", "algorithm.normalize_observations=true"], "DQN standardises"),
        ("cql-cartpole", ["algorithm.burn_in=4"], "no setting algorithm.burn_in"),
    ],
)
def test_what_no_stored_run_needs_is_refused(preset, settings, message):
    with pytest.raises(BadInput, match=message):
        load_config(preset, settings)

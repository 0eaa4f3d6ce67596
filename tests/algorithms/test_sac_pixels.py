"""The parts that SAC has for pictures."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import stampede
from stampede.capture.graph import Speedups
from stampede.envs.spec import Spec
from stampede.errors import BadInput
from stampede.networks.config import ModelConfig
from stampede.networks.prediction import SelfPrediction
from stampede.networks.shifts import RandomShifts
from tests.harness import LocalRun, learner_for, plan_for, train_briefly

TASK = {"env__factory": "tests.algorithms.test_sac_pixels:Halves", "env__frame_stack": 2, "model__bottleneck": 8}


class Halves(gym.Env):
    """Pays for pushing toward the bright half."""

    observation_space, action_space = spaces.Box(0, 255, (36, 36, 1), np.uint8), spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = self.np_random.choice([-1, 1])
        picture = self.np_random.integers(0, 60, (36, 36, 1), np.uint8)
        picture[:, :18] += 150
        return picture[:, :: -self.side].copy(), {}

    def step(self, action):
        reward = float(action[0] * self.side)
        return self.reset()[0], reward, True, False, {}


def shifts_for(shape, most, frames=1):
    observations = spaces.Dict(camera=spaces.Box(0, 255, shape, np.uint8), joints=spaces.Box(0, 1, (40,)))
    return RandomShifts(
        Spec(observations, Halves.action_space, False, frames), ModelConfig(), most, Speedups("learner")
    )


@pytest.mark.parametrize(("shape", "sides"), [((40, 36, 3), (1, 2)), ((3, 40, 36), (2, 3)), ((64, 70), (1, 2))])
def test_a_shift_is_a_crop_of_the_picture_with_its_edge_repeated(shape, sides):
    pictures, offsets = torch.randint(256, (3, 2, 2, *shape), dtype=torch.uint8), torch.randint(-4, 5, (2, 3, 2))
    shifted = shifts_for(shape, 4, frames=2).shift({"observation.camera": pictures}, offsets)["observation.camera"]
    for row, time in itertools.product(range(3), range(2)):
        expected = np.pad(
            pictures[row, time], [(4, 4) if a in sides else (0, 0) for a in range(1 + len(shape))], "edge"
        )
        for axis, offset in zip(sides, offsets[:, row, time].tolist(), strict=True):
            expected = expected.take(4 + offset + np.arange(shape[axis - 1]), axis)
        np.testing.assert_array_equal(shifted[row, time], expected)


def test_every_shift_occurs_and_other_parts_stay():
    pictures, joints = torch.zeros(200, 2, 36, 36, 1), torch.rand(200, 2, 40)
    pictures[:, :, 10, 10] = 1
    batch = {"observation.camera": pictures, "observation.joints": joints, "step": torch.zeros(200, 2)}
    shifted = shifts_for((36, 36, 1), 1)(batch)
    places = shifted["observation.camera"].nonzero()[:, 2:4]
    assert set(map(tuple, places.tolist())) == set(itertools.product([9, 10, 11], repeat=2))
    assert not torch.equal(places[::2], places[1::2]) and shifted["observation.joints"] is joints


def test_the_prediction_s_loss_matches_a_plain_loop_and_gains_nothing_from_smaller_features():
    prediction, features, actions = SelfPrediction(4, 6), 3 + torch.randn(8, 2, 4), torch.randn(8, 3, 2)
    steps = [1, 2, 3, 3, 3, 1, 2, 3]
    mask = torch.arange(3) < torch.tensor(steps)[:, None]
    standard = torch.nn.functional.batch_norm(features.flatten(0, 1), None, None, training=True).view(8, 2, 4)
    expected = []
    for (now, after), taken, count in zip(standard, actions, steps, strict=True):
        inputs = torch.cat([now, *taken[:count], torch.zeros(6 - 2 * count)])
        expected.append(torch.nn.functional.mse_loss(prediction.layers(inputs), after))
    for scale in (1, 0.2):
        torch.testing.assert_close(
            prediction(scale * features, actions, mask), torch.stack(expected), atol=1e-3, rtol=0
        )


@pytest.mark.parametrize("blocks", [0, 1])
def test_the_critics_and_the_prediction_train_the_encoder_that_the_policy_acts_with(blocks):
    learner = learner_for(plan_for("sac-pixels", **TASK, model__blocks=blocks))
    sac, batch = learner.algorithm, learner.iterator.draw()
    encoded, encoder = sac.encode(batch), [*sac.policy.torso.encoder.parameters()]
    acted = sac.act(encoded, torch.randn(16, 2, 1))[0]
    terms = sac.losses(acted, sac.policy_values(acted), sac.critic_outputs(acted), sac.critic_target(acted))[0]
    gradients = (
        torch.autograd.grad(x.sum(), encoder, retain_graph=True, materialize_grads=True) for x in terms.values()
    )
    assert [name for name, each in zip(terms, gradients, strict=True) if each[0].any()] == ["critic", "prediction"]
    torch.testing.assert_close(sac.policy.after_encoder(encoded["features"]), sac.policy(batch))


@pytest.mark.parametrize("cut_traces", [None, 0.5])
def test_it_passes_its_audits(cut_traces, device, speedups):
    plan = plan_for("sac-pixels", device=device, algorithm__cut_traces=cut_traces, **TASK)
    learner = LocalRun(plan, speedups).run(2).learner
    assert learner.algorithm.prediction_optimizer.steps == learner.updates > 0


def test_it_learns_resumes_and_exports(tmp_path):
    settings = {"env": None, "optimizer__lr": 0.003, "algorithm__atoms": 11, "actors__processes": False}
    settings |= {"learner__batch_size": 32, "replay__samples_per_insert": 16}
    run = train_briefly(tmp_path / "run", "sac-pixels", run__steps=250, **TASK | settings).run_dir
    assert stampede.resume(run, {"run.steps": 500, "eval.episodes": 30}).eval_return > 0.7
    stampede.export(run, tmp_path / "policy.pt2", "latest")
    env = Halves()
    stacked = torch.tensor(env.reset()[0]).expand(1, 2, 36, 36, 1).contiguous()
    assert torch.export.load(tmp_path / "policy.pt2").module()(stacked).item() * env.side > 0.5


def test_prediction_needs_the_shared_encoder():
    with pytest.raises(BadInput, match=r"needs algorithm\.share_encoder"):
        plan_for("sac-pixels", **TASK, algorithm__share_encoder=False)

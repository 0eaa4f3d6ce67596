"""What a network sees of observations and rewards depends on no unit, offset or glitch."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from stampede.envs.spec import Spec
from stampede.networks.moments import Moments
from stampede.networks.normalizer import ObservationNormalizer
from stampede.networks.rewards import ReturnScaler, RewardScaler
from stampede.networks.rewards.steps import Steps
from stampede.networks.rewards.team import for_agents


def normalizer_of(batches):
    space = spaces.Box(-np.inf, np.inf, batches[0].shape[1:], np.float64)
    normalizer = ObservationNormalizer(Spec(space, spaces.Discrete(2)), True)
    for batch in batches:
        normalizer.add({"observation": batch}, torch.ones(len(batch), dtype=torch.bool))
    return normalizer


def seen(normalizer, values):
    return normalizer({"observation": values})["observation"]


def test_each_part_of_a_dict_is_standardised_as_it_would_be_alone():
    shapes = {"scalar": (), "pair": (2,), "triple": (3,), "precise": (2,), "whole": (1,)}
    types = dict.fromkeys(shapes, np.float32) | {"precise": np.float64, "whole": np.int64}
    parts = {name: spaces.Box(0, 10**9, shape, types[name]) for name, shape in shapes.items()}
    rng, counted = np.random.default_rng(0), torch.ones(50, dtype=torch.bool)
    values = {
        name: torch.from_numpy(rng.normal(100**place, 3 + place, (50, 2, *part.shape)).astype(part.dtype))
        for place, (name, part) in enumerate(parts.items())
    }

    def standardised(names):
        space = spaces.Dict({name: parts[name] for name in names})
        normalizer = ObservationNormalizer(Spec(space, spaces.Discrete(2)), True)
        normalizer.add({f"observation.{name}": values[name][:, 0] for name in names}, counted)
        return normalizer({f"observation.{name}": values[name] for name in names})

    for name in parts:
        ((key, alone),) = standardised([name]).items()
        assert torch.allclose(standardised(parts)[key], alone, atol=1e-6) and 0.5 < alone.std() < 2


@pytest.mark.parametrize("shape", [(40, 40, 3), (3, 40, 40), (40, 40), (2,), ()])
def test_a_large_batch_of_bytes_is_standardised_as_each_of_its_observations_is(shape):
    normalizer = ObservationNormalizer(Spec(spaces.Box(0, 255, shape, np.uint8), spaces.Discrete(2)), True)
    generator, count = torch.Generator().manual_seed(0), 20 if len(shape) > 1 else 5000
    values = torch.randint(256, (count, *shape), dtype=torch.uint8, generator=generator)
    (moments,) = normalizer.moments
    moments.mean.uniform_(0, 255, generator=generator), moments.variance.uniform_(1, 900, generator=generator)
    alone = torch.cat([seen(normalizer, each[None]) for each in values[:20]])
    assert torch.allclose(seen(normalizer, values)[:20], alone, atol=1e-6)


def test_moments_are_those_of_all_counted_samples():
    moments, samples, counted = Moments((2,)), 1000 + 3 * torch.randn(90, 2), torch.rand(90) < 0.7
    moments.add(samples[:5], torch.zeros(5, dtype=torch.bool))
    for part, mask in zip(samples.split(40), counted.split(40), strict=True):
        moments.add(part, mask)
    torch.testing.assert_close(moments.mean, samples[counted].double().mean(0))
    torch.testing.assert_close(moments.variance, samples[counted].double().var(0, correction=0))


@given(st.sampled_from([1e-12, 1e-3, 1, 1e9]), st.sampled_from([0, -3, 1e8]))
def test_observations_come_out_alike_in_any_unit_and_at_any_level(unit, level):
    samples = torch.randn(3, 400, 3, dtype=torch.float64)
    samples[..., 1], samples[..., 2] = samples[..., 1] > 2.4, 0.1  # a rare flag, and a constant
    changed = unit * (samples + level)
    expected = seen(normalizer_of(samples), samples)
    torch.testing.assert_close(seen(normalizer_of(changed), changed), expected, atol=1e-4, rtol=0)
    assert expected[..., 1].max() > 5


def test_a_column_that_never_varied_is_not_shown_until_it_does():
    still, moved = torch.tensor([[7.1, 0.0], [7.1, 2.0]]), torch.tensor([[9.0, 2.0]])
    assert seen(normalizer_of([still]), moved).tolist() == [[0, 1]]
    assert seen(normalizer_of([still, moved]), moved)[0, 0] > 1


@given(st.integers(0, 3), st.sampled_from([1e3, -1e9, 1e300]), st.integers(0, 199), st.booleans())
def test_one_outlier_leaves_the_statistics_sound(batch, value, row, sparse):
    samples = 5 + 2 * torch.randn(4, 200, 1, dtype=torch.float64)
    if sparse:
        samples[:, 20:] = 5
    std = samples.std().item()
    samples[batch, row] = value
    normalizer = normalizer_of(samples)
    assert normalizer.moments[0].std.item() == pytest.approx(std, rel=0.6 if sparse else 0.15)
    assert seen(normalizer, samples).abs().max() < 20


@given(st.integers(0, 3), st.sampled_from([1e4, -1e9]), st.integers(3, 30))
def test_so_does_a_burst_of_them(batch, value, length):
    samples = 5 + 2 * torch.randn(4, 200, 1)
    samples[batch, :length] = value
    assert normalizer_of(samples).moments[0].std < 8


@pytest.mark.parametrize("share", [0.003, 0.5])
@pytest.mark.parametrize("batch", [1, 30])
def test_a_flag_outlives_a_glitch_that_comes_before_or_after_it_was_first_set(share, batch):
    samples = (torch.rand(40, 256, 1) < share).double()
    samples[:3] = samples[batch] = 0
    std = samples.std().item()
    samples[batch, 5] = 1e9
    assert std / 2 < normalizer_of(samples).moments[0].std.item() < 3 * std


def test_a_lasting_change_of_scale_is_followed():
    normalizer = normalizer_of([scale * torch.randn(500, 17) for scale in (1, 1000)])
    assert normalizer.moments[0].std.tolist() == pytest.approx([707] * 17, rel=0.15)


def test_a_tenth_of_a_dataset_that_lies_far_from_the_rest_is_no_glitch():
    values = torch.randn(8000, 1) + 1000 * (torch.rand(8000, 1) < 0.1)
    normalizer = ObservationNormalizer(Spec(spaces.Box(-np.inf, np.inf, (1,)), spaces.Discrete(2)), True)
    normalizer.calibrate({"observation": values, "final": torch.zeros(8000, dtype=torch.bool)})
    assert normalizer.moments[0].std.item() == pytest.approx(300, rel=0.3)


def test_rare_large_values_keep_their_differences():
    assert seen(normalizer_of([torch.randn(500, 1)]), torch.tensor([[20.0], [30.0]])).diff(dim=0) > 0.3


def scaled(rewards, passes=1, early_end=False, agents=1):
    """The rewards as the learner gets them, after it has drawn each `passes` times from episodes of ten steps."""
    scaler, ids = for_agents(RewardScaler, agents), torch.arange(len(rewards))
    length = 1 + ids % 10
    terminated = (length == 10) | ((ids == 3) & early_end)
    steps = Steps(rewards, ids >= 0, ids, length, terminated, ids < 0, ids % agents)
    for drawn in ids.repeat(passes).split(100):
        scaler.add(Steps(*(values[drawn] for values in steps)))
    return scaler.scaled(steps)["reward"]


@given(st.sampled_from([1e-9, 1, 1e9]), st.sampled_from([200, -1000]))
def test_rewards_come_out_alike_in_any_unit_and_with_any_large_constant(unit, constant):
    rewards = torch.randint(5, (300,)).float()
    expected = (rewards - rewards.mean()) / rewards.std(correction=0)
    torch.testing.assert_close(scaled(unit * (rewards + constant)), expected, atol=1e-3, rtol=0)


def test_sparse_rewards_keep_their_zero():
    assert scaled((torch.arange(300) % 30 == 29).float())[0].abs() < 1e-4


def test_a_constant_stays_where_an_episode_can_end_early():
    rewards = 3 + torch.randint(2, (300,)).float()
    torch.testing.assert_close(scaled(rewards, early_end=True), rewards / rewards.square().mean().sqrt())


@given(st.sampled_from([1e4, -1e9]), st.integers(0, 299), st.sampled_from([1, 0.5, 0.05]), st.booleans())
def test_one_glitch_leaves_the_other_rewards_as_they_were_however_often_it_is_drawn(value, place, paid, early_end):
    rewards = torch.zeros(600)
    rewards[-int(600 * paid) :] = 1  # where few are paid, the glitch is the first reward that is not 0
    glitched, others = rewards.index_fill(0, torch.tensor(place), value), torch.arange(600) != place
    actual, expected = (scaled(each, 5, early_end or paid == 1) for each in (glitched, rewards))
    # The statistics may begin anew when the glitch is found out, and then lack the first steps.
    torch.testing.assert_close(actual[others], expected[others], atol=0.15, rtol=0.15)
    assert actual[place].abs() < 12 * expected.abs().max()


def test_a_glitch_that_every_agent_gets_is_one_glitch():
    rewards = torch.ones(600).index_fill(0, torch.arange(8, 12), 1e6)
    assert scaled(rewards, early_end=True, agents=4)[0] == 1


def test_a_large_reward_counts_in_full_once_it_has_recurred():
    rewards = torch.ones(3000)
    rewards[::1000] = -5000
    result = scaled(rewards, early_end=True)
    assert result[:2].tolist() == pytest.approx([-10, 0.002])


def test_the_prize_for_a_first_success_counts_in_full():
    scaler, ids, rewards = RewardScaler(), torch.arange(2000), -0.1 * torch.rand(2000)
    rewards[500] = 100
    scaler.add(steps := Steps(rewards, ids >= 0, ids, ids % 999, ids == 500, ids < 0))
    torch.testing.assert_close(scaler.scaled(steps)["reward"], rewards / 10)


@pytest.mark.parametrize("prize", [1e-6, 1e6])
def test_a_first_reward_is_ten_whether_or_not_the_statistics_have_seen_it(prize):
    assert scaled(prize * torch.eye(300)[7])[7] == pytest.approx(10)
    scaler, ids = RewardScaler(), torch.arange(9)
    scaler.add(steps := Steps(torch.zeros(9), ids >= 0, ids, ids, ids < 0, ids < 0))
    assert scaler.scaled(steps._replace(reward=prize * (ids == 1)))["reward"][:2].tolist() == [0, 10]


@pytest.mark.parametrize("terminates", [True, False])
def test_a_glitch_that_was_the_first_of_its_kind_is_forgotten(terminates):
    scaler, rows = ReturnScaler(0.9), torch.arange(100)[:, None]
    for batch in range(4):
        reward = (rows < 5) * float(batch > 0) + (rows == 0) * (batch == 0) * -1e9
        columns = {"reward": reward, "later_reward": reward, "mask": rows >= 0, "row": rows + 100 * batch}
        columns["later_truncated"] = rows[:, 0] < 0
        scaler.add_slices(columns | {"step": rows % 9, "terminated": (rows == 0) & terminates})
    assert [scaler.offset.item(), scaler.scale.item()] == pytest.approx([0, 1 / 4], abs=0.001)


def learnt(rewards, terminated, timed_out=None):
    """The rewards and the ends that are learnt from, for whole episodes [episode, step]."""
    scaler, ids = RewardScaler(), torch.arange(rewards.numel())
    ends = 1 + ids % rewards.shape[1], terminated.flatten(), ids < 0 if timed_out is None else timed_out.flatten()
    scaler.add(steps := Steps(rewards.flatten(), ids >= 0, ids, *ends))
    return [each.view_as(rewards) for each in scaler.scaled(steps).values()]


LAST = (torch.arange(5) == 4).expand(40, 5)
LUCK = (torch.arange(40.0) % 4)[:, None]


@pytest.mark.parametrize("terminates", [True, False])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_last_step_s_payoff_ends_the_task_and_loses_its_constant(terminates, sign):
    reward, ends = learnt(sign * LAST * (1000 + LUCK), LAST & terminates)
    torch.testing.assert_close(reward, learnt(sign * LAST * LUCK, LAST)[0])
    assert torch.equal(ends, LAST)


def test_a_time_limit_that_pays_like_any_step_ends_nothing():
    assert not learnt(LUCK + torch.arange(5.0), LAST & False)[1].any()  # rewards that grow as the episode goes on


@pytest.mark.parametrize(("payoff", "ends"), [(10, True), (-10, False)])
def test_an_early_truncation_ends_the_task_if_it_brings_a_gain(payoff, ends):
    cut = (torch.arange(5) == LUCK) & (LUCK > 0)
    assert torch.equal(learnt(payoff * cut - 1.0, LAST & False, cut)[1], cut & ends)


@pytest.mark.parametrize("others", ["end early", "are truncated"])
def test_a_payoff_stays_whole_if_some_episodes_end_without_it(others):
    paid = LAST & (LUCK > 0)
    reward, _ = learnt(1000.0 * paid, paid | ((LUCK == 0) & LAST.roll(-1, 1) & (others == "end early")))
    assert reward[paid].min() > reward[~paid].max() + 1

import pytest
import torch
from torch import nn

from stampede import losses
from stampede.tensors import to_device
from tests.envs import Lookup
from tests.harness import LocalRun, by_time, learner_for, plan_for


def dqn_with_tables(**config):
    overrides = {f"algorithm__{key}": value for key, value in config.items()}
    dqn = learner_for(plan_for(algorithm__gamma=0.5, algorithm__n_step=2, **overrides)).algorithm
    dqn.policy.network, dqn.target.network = Lookup([[1.0, 2.0], [7.0, 3.0]]), Lookup([[0.0, 0.0], [4.0, 8.0]])
    return dqn


BATCH = {
    "observation": torch.tensor([[[0.0], [1.0]]] * 3),
    "action": torch.tensor([[1, 0], [0, 0], [0, 0]]),
    "reward": torch.tensor([[1.0, 1.0], [1.5, 9.0], [2.0, 9.0]]),
    "terminated": torch.tensor([[False, False], [True, False], [False, False]]),
    "mask": torch.tensor([[True, True], [True, False], [True, False]]),  # full; terminated; truncated
    "weight": torch.tensor([1.0, 0.5, 0.25]),
}


def test_loss_by_hand():
    # Targets: 1.5 + 4 / 4, 1.5, and 2 + 4 / 2, against values of 2, 1 and 1.
    loss, errors, _ = dqn_with_tables().loss(BATCH)
    assert errors.tolist() == pytest.approx([0.5, 0.5, 3])
    assert float(loss) == pytest.approx((0.125 + 0.5 * 0.125 + 0.25 * 2.5) / 3)


def test_without_double_the_target_network_chooses():
    assert dqn_with_tables(double=False).loss(BATCH)[1].tolist() == pytest.approx([1.5, 0.5, 5])


def test_a_masked_action_is_not_bootstrapped_from():
    batch = BATCH | {"action_mask": torch.tensor([[[True, True], [False, True]]] * 3)}
    assert dqn_with_tables().loss(batch)[1].tolist() == pytest.approx([1.5, 0.5, 5])


@pytest.mark.parametrize(
    ("tolerance", "allowed", "targets"),
    [(3.9, True, [1 + 4 / 2, 1.5, 2 + 4 / 2]), (4, True, [1.5, 1.5, 4]), (0, False, [1.5, 1.5, 4])],
)
def test_a_return_ends_before_an_action_that_is_clearly_not_the_best(tolerance, allowed, targets):
    """The first slice's second action is worth 4 where the other, if it is allowed, is worth 8."""
    dqn = dqn_with_tables(cut_traces=tolerance, normalize_rewards=False, normalize_observations=False)
    seen = torch.tensor([[0.0, 1, 0], [0, 1, 1], [0, 1, 1]])[..., None]
    batch = BATCH | {"observation": seen, "action_mask": torch.tensor([True, allowed]).expand(3, 3, 2)}
    errors = dqn.loss(dqn.normalize(batch)[0])[1]
    assert errors.tolist() == pytest.approx((torch.tensor(targets) - torch.tensor([2, 1, 1])).abs().tolist())


def test_several_choices_have_the_mean_of_their_heads_values():
    plan = plan_for(env="Masked", kwargs={"where": "info", "multi": True}, algorithm__gamma=0.5, algorithm__n_step=2)
    dqn, (first, second) = learner_for(plan).algorithm, plan.spec.choices
    rising = [float(value) for value in range(first + second)]
    dqn.policy.network, dqn.target.network = Lookup([rising, rising]), Lookup([rising, [-4 * each for each in rising]])
    allowed = torch.arange(first + second) != first - 1  # all but the first choice's best value
    batch = BATCH | {"action": torch.tensor([1, 0]).expand(3, 2, 2), "action_mask": allowed.expand(3, 2, -1)}
    value, after = (1 + first) / 2, -4 * (first - 2 + first + second - 1) / 2
    assert dqn.loss(batch)[1].tolist() == pytest.approx([abs(value - x) for x in (1.5 + after / 4, 1.5, 2 + after / 2)])


def test_rescaled_targets_by_hand():
    target = losses.squash(1.5 + 0.25 * losses.unsquash(torch.tensor(4.0)))
    assert dqn_with_tables(rescale_values=True).loss(BATCH)[1][0] == pytest.approx(float(abs(2 - target)))


@pytest.mark.parametrize("double", [True, False])
def test_loss_and_gradients_match_torchrl(double):
    objectives = pytest.importorskip("torchrl.objectives")
    from tensordict import TensorDict
    from torchrl.data import Categorical
    from torchrl.modules import QValueActor

    run = LocalRun(plan_for(algorithm__double=double, learner__batch_size=256, replay__samples_per_insert=16)).run(6)
    dqn, batch = run.learner.algorithm, run.learner.iterator.draw()
    batch["weight"] = torch.ones(256)

    class Values(nn.Module):
        def __init__(self):
            super().__init__()
            self.network = dqn.policy.network

        def forward(self, observation):
            return self.network({"observation": observation, "step": observation[:, 0]}, None)[0]

    actor = QValueActor(Values(), in_keys=["observation"], spec=Categorical(2))
    theirs = objectives.DQNLoss(actor, loss_function="smooth_l1", double_dqn=double, action_space="categorical")
    theirs.make_value_estimator(gamma=0.99)
    objectives.SoftUpdate(theirs, eps=0.5)
    for name, value in dqn.target.network.named_parameters():
        theirs.target_value_network_params["module", "0", "module", "network", *name.split(".")].data.copy_(value)
    terminated = batch["terminated"].any(1, keepdim=True)
    after = {
        "observation": batch["observation"][:, 1],
        "reward": (batch["reward"] * batch["mask"] * 0.99 ** torch.arange(dqn.config.n_step)).sum(1, keepdim=True),
        "terminated": terminated,
        "done": terminated,
    }
    data = {"observation": batch["observation"][:, 0], "action": batch["action"][:, 0], "next": after}
    expected = theirs(TensorDict(data | {"steps_to_next_obs": batch["mask"].sum(1, keepdim=True)}, [256]))["loss"]

    loss, parameters = dqn.loss(batch)[0], list(dqn.policy.parameters())
    assert terminated.any() and not batch["mask"].all()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(torch.autograd.grad(loss, parameters), torch.autograd.grad(expected, parameters))


def test_targets_do_not_depend_on_the_chunk_length():
    def errors(chunk):
        run = LocalRun(plan_for(env="Constant", kwargs={"length": 7}, actors__chunk=chunk, replay__warmup=1999))
        run.run(24 // chunk)
        batch = run.learner.iterator.sampler.draw(4000)
        batch |= {"weight": torch.ones(4000), "action": 0 * batch["action"]}
        return dict(zip(batch["id"].tolist(), run.learner.algorithm.loss(batch)[1].tolist(), strict=True))

    assert errors(1) == pytest.approx(errors(3)) == errors(24)


@pytest.mark.parametrize(("terminates", "value"), [(False, 5), (True, 1)])
@pytest.mark.parametrize("mirror", [True, False])
def test_values_bootstrap_through_time_limits_but_not_through_terminations(terminates, value, mirror):
    kwargs = {"length": 1 if terminates else 3, "terminates": terminates}
    settings = {"algorithm__gamma": 0.8, "algorithm__target_every": 20, "optimizer__lr": 0.02}
    settings["algorithm__normalize_rewards"] = False
    run = LocalRun(plan_for(env="Constant", kwargs=kwargs, replay__mirror=mirror, **settings)).run(35)
    policy = run.learner.policy
    q, _ = policy.network(policy.observations({"observation": torch.ones(1, 1), "step": torch.ones(1)}), None)
    assert q[0].tolist() == pytest.approx([value, value], abs=0.1)


@pytest.mark.parametrize("memory", ["lstm", "gru"])
@pytest.mark.parametrize("burn_in", [0, 3])
def test_recurrent_errors_match_a_step_by_step_replay_of_each_episode(memory, burn_in):
    """The weights never change, so stored state plus burn-in must equal playing from the episode's start."""
    settings = {"algorithm__burn_in": burn_in, "algorithm__sequence": 4, "algorithm__rescale_values": False}
    settings["algorithm__normalize_observations"] = False
    plan = plan_for("r2d2-memory", "Echo", {"length": 9, "ending": "truncated"}, model__memory=memory, **settings)
    run = LocalRun(plan)
    run.collectors[0].load(run.weights)
    chunks = [to_device(by_time(run.collectors[0].collect()), "cpu") for _ in range(2)]
    rows = {key: torch.cat([chunk[key] for chunk in chunks]) for key in chunks[0]}
    dqn, sampler = run.learner.algorithm, run.learner.iterator.sampler
    sampler.insert(torch.arange(4).repeat(32).numpy(), {key: value.flatten(0, 1) for key, value in rows.items()})

    q, state = [], dqn.policy.blank_memory(4)
    for t in range(32):
        values, state = dqn.policy.network({key: rows[key][t] for key in ("observation", "step")}, state)
        q.append(values.detach())

    def expected(anchor):
        first, lane = divmod(anchor, 4)
        end = first - first % 10 + 9  # the row of the final observation
        errors = []
        for t in range(first, min(first + 4, end)):
            n = min(3, end - t)
            target = sum(0.99**k for k in range(n)) + 0.99**n * q[t + n][lane].max()
            errors.append(float(abs(q[t][lane, rows["action"][t, lane]] - target)))
        return 0.9 * max(errors) + 0.1 * sum(errors) / len(errors)

    batch = sampler.draw(200) | {"weight": torch.ones(200)}
    assert dqn.loss(batch)[1].tolist() == pytest.approx([expected(anchor) for anchor in batch["id"].tolist()], abs=1e-4)

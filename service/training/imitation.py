"""Teaching a policy the decisions of one from another algorithm, whose weights it cannot simply take."""

from collections.abc import Collection

import torch
from torch import Tensor

from stampede.networks.modes import evaluating
from stampede.networks.residual import ResidualLayers
from stampede.policies.base import ModelPolicy, Policy
from stampede.replay.table import inputs_of_rows
from stampede.seeds import own_random_state, seed_globals
from stampede.service.training.watchdog import feed_watchdogs
from stampede.tensors import Tensors

_UPDATES, _BATCH = 1000, 128
_FOR_NEW, _FOR_COPIED = 1e-2, 1e-3  # the first learning rates
_CHECKED = 1000  # the two policies' agreement is measured on so many states
_NEAR = 0.1  # encoded amounts agree within this distance, a twentieth of their range


def copy_parts(policy: Policy, teacher: Policy, prefixes: tuple[str, ...]) -> Collection[str]:
    """Copies the weights under these `prefixes` that fit, and returns their names. DQN's begin with `network.`."""
    own, theirs = policy.state_dict(), {k.removeprefix("network."): v for k, v in teacher.state_dict().items()}
    wanted = {name: plain for name in own if (plain := name.removeprefix("network.")).startswith(prefixes)}
    found = {name: theirs[plain] for name, plain in wanted.items() if plain in theirs}
    copied = {name: tensor for name, tensor in found.items() if tensor.shape == own[name].shape}
    policy.load_state_dict(own | copied)
    return copied


def imitate(policy: ModelPolicy, teacher: Policy, rows: Tensors, copied: Collection[str]) -> float:
    """Returns the share of states in which the two then agree. `rows` [row, ...] hold whole episodes, and `copied`
    names the parameters that `policy` already has from `teacher`.
    """
    steps, tree = (~rows["final"]).nonzero()[:, 0], policy.action_tree

    def draw(count: int) -> Tensors:
        return inputs_of_rows(rows, steps[torch.randint(len(steps), (count,))], policy.spec.frames)

    @torch.no_grad()
    def best_of(one: Policy, obs: Tensors) -> Tensor:
        """By way of the environment's units, since each kind of policy stores its actions in its own."""
        with evaluating(one):
            return torch.tensor(tree.encode(one.command(one.mode(obs, None)[0]).numpy()))

    parameters = dict(policy.named_parameters())
    groups = [
        {"params": [each for name, each in parameters.items() if (name in copied) == is_copied], "lr": rate}
        for is_copied, rate in ((False, _FOR_NEW), (True, _FOR_COPIED))
    ]
    optimizer = torch.optim.Adam(groups)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, _UPDATES)
    residual = [each for each in policy.modules() if isinstance(each, ResidualLayers)]
    with own_random_state():
        seed_globals(0)
        for _ in range(_UPDATES):
            obs = draw(_BATCH)
            policy.cloning_loss(obs, best_of(teacher, obs)).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            for layers in residual:
                layers.settle(torch.tensor(True))
            feed_watchdogs()
        obs = draw(_CHECKED)
    distance = (best_of(policy, obs) - best_of(teacher, obs)).reshape(_CHECKED, -1).abs().amax(1)
    return float((distance < _NEAR).float().mean())

"""A learner's whole state, as plain arrays."""

import itertools
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from stampede.arrays import Arrays
from stampede.errors import BadInput
from stampede.optim import Adam
from stampede.policies.base import Policy
from stampede.policies.weights import Weights
from stampede.tensors import Tensors, to_device, to_host

_CPU_RANDOM, _CUDA_RANDOM = "random/cpu", "random/cuda"


class Counters(NamedTuple):
    env_steps: int = 0
    updates: int = 0
    skipped: int = 0
    seconds: float = 0  # of training

    @property
    def steps_and_updates(self) -> tuple[int, int]:
        return self.env_steps, self.updates


@dataclass(frozen=True)
class Saved:
    counters: Counters
    weights: Weights  # the policy, with its normalisers and the clock that schedules read
    state: Arrays  # critics, targets, optimizers and random generators


def state_of(algorithm: nn.Module, policy: Policy) -> Arrays:
    random = {_CPU_RANDOM: torch.get_rng_state()}
    if policy.clock.progress.is_cuda:
        random[_CUDA_RANDOM] = torch.cuda.get_rng_state()
    return to_host(_outside_policy(algorithm, policy) | random)


@torch.no_grad()
def load_state(algorithm: nn.Module, policy: Policy, state: Arrays) -> None:
    own, saved = _outside_policy(algorithm, policy), to_device(state, "cpu")
    cpu_random, cuda_random = saved.pop(_CPU_RANDOM), saved.pop(_CUDA_RANDOM, None)
    _name_flat_moments(algorithm, policy, saved)
    misfits = {(name, t.shape) for name, t in own.items()} ^ {(name, t.shape) for name, t in saved.items()}
    if misfits:
        raise BadInput(f"The checkpoint does not fit the algorithm's code, which has changed in {min(misfits)[0]}.")
    for name, tensor in own.items():
        tensor.copy_(saved[name])
    torch.set_rng_state(cpu_random)
    if cuda_random is not None and policy.clock.progress.is_cuda:
        torch.cuda.set_rng_state(cuda_random)


@torch.no_grad()
def load_what_fits(algorithm: nn.Module, policy: Policy, state: Arrays) -> bool:
    """Loads each part of the algorithm that another run's `state` has with the same shapes, but no optimizer.

    Returns whether a target network was loaded, which means that the critics were too.
    """
    own, taken = _outside_policy(algorithm, policy), set()
    optimizers = {path.partition(".")[0] for path, module in algorithm.named_modules() if isinstance(module, Adam)}
    for part in {name.partition(".")[0] for name in own} - optimizers:
        mine, theirs = ({k: v for k, v in each.items() if k.partition(".")[0] == part} for each in (own, state))
        if {name: tuple(t.shape) for name, t in mine.items()} == {name: t.shape for name, t in theirs.items()}:
            taken.add(part)
            for name in mine:
                own[name].copy_(torch.tensor(state[name]))
    return "target" in taken


def _outside_policy(algorithm: nn.Module, policy: Policy) -> Tensors:
    """The algorithm's tensors that are not the policy's, each under the first of its names.

    Adam's flat moments are cut up and named after their parameters, as in `optimizer.mean/policy.head.bias`.
    """
    listed, own = {id(tensor) for tensor in policy.state_dict(keep_vars=True).values()}, {}
    for name, tensor in algorithm.state_dict(keep_vars=True).items():
        if id(tensor) not in listed:
            listed.add(id(tensor))
            own[name] = tensor
    for flat, parts in _moments(algorithm, policy).items():
        del own[flat]
        own |= parts
    return own


def _moments(algorithm: nn.Module, policy: Policy) -> dict[str, Tensors]:
    """For each of Adam's flat moments, the views that belong to each parameter, in order."""
    named = itertools.chain(algorithm.named_parameters(), policy.named_parameters("policy"))
    names = {id(parameter): name for name, parameter in named}
    moments: dict[str, Tensors] = defaultdict(dict)
    for path, module in algorithm.named_modules():
        for moment, parameter, part in module.moments() if isinstance(module, Adam) else ():
            moments[f"{path}.{moment}"][f"{path}.{moment}/{names[id(parameter)]}"] = part
    return moments


def _name_flat_moments(algorithm: nn.Module, policy: Policy, saved: Tensors) -> None:
    """Migrates format 1, which holds each of Adam's moments as one flat array in the order of the parameters."""
    for flat, parts in _moments(algorithm, policy).items():
        sizes = [part.numel() for part in parts.values()]
        if flat in saved and len(saved[flat]) == sum(sizes):
            for (name, part), values in zip(parts.items(), saved.pop(flat).split(sizes), strict=True):
                saved[name] = values.view(part.shape)

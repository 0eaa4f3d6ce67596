"""Adam for captured updates: one flat buffer, a schedule and a skip that are both decided on the device."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from stampede.capture.graph import Speedups
from stampede.errors import BadInput
from stampede.policies.base import Clock
from stampede.settings import setting

_BETAS = (0.9, 0.999)


@dataclass
class OptimizerConfig:
    """Adam."""

    lr: float = setting(3e-4, "Learning rate at the start.", above=0)
    lr_end: float | None = setting(None, "Learning rate when the budget is spent; `null` keeps `lr`.", low=0)
    eps: float = setting(1e-8, "Added to the denominator.", above=0)
    max_grad_norm: float | None = setting(10.0, "Longer gradients are scaled down; `null` never.", above=0)

    def at(self, lr: float) -> "OptimizerConfig":
        """These settings with a schedule that starts at `lr` and falls in the same proportion."""
        return dataclasses.replace(self, lr=lr, lr_end=self.lr_end and self.lr_end * (lr / self.lr))


class Descent(NamedTuple):
    finite: Tensor
    grad_norm: Tensor
    lr: Tensor


class Adam(nn.Module):
    """Matches `torch.optim.Adam` after `clip_grad_norm_`, in a handful of kernels however many layers."""

    def __init__(
        self, parameters: Iterable[nn.Parameter], config: OptimizerConfig, clock: Clock, speedups: Speedups
    ) -> None:
        super().__init__()
        self.config, self.clock = config, clock
        self.trained = flat_order(parameter for parameter in parameters if parameter.requires_grad)
        self.weights = nn.Buffer(share_one_buffer(self.trained), persistent=False)  # the parameters are views of it
        self.mean = nn.Buffer(torch.zeros_like(self.weights))
        self.square = nn.Buffer(torch.zeros_like(self.weights))
        self.steps = nn.Buffer(torch.zeros((), dtype=torch.int64, device=self.weights.device))
        self.differentiate: Callable[..., Sequence[Tensor]] = torch.autograd.grad  # several ranks average theirs
        self._descend = speedups.compile(self.descend)

    def moments(self) -> Iterator[tuple[str, nn.Parameter, Tensor]]:
        """Each moment's name, a parameter, and that parameter's part of the moment, as a view."""
        sizes = [parameter.numel() for parameter in self.trained]
        for name, moment in (("mean", self.mean), ("square", self.square)):
            for parameter, part in zip(self.trained, moment.split(sizes), strict=True):
                yield name, parameter, part.view(parameter.shape)

    def step(self, loss: Tensor, wanted: Tensor | None = None, lr: Tensor | None = None) -> Descent:
        """Moves this optimizer's parameters, and no others, down `loss`, unless `wanted` is False.

        `lr` takes the place of the schedule.
        """
        gradients = self.differentiate(loss, self.trained, materialize_grads=True)
        return self._descend(loss.detach(), gradients, wanted, lr)

    def descend(
        self, loss: Tensor, gradients: Sequence[Tensor], wanted: Tensor | None, lr: Tensor | None = None
    ) -> Descent:
        config = self.config
        gradient = torch.cat([part.flatten() for part in gradients])
        norm = torch.linalg.vector_norm(gradient)
        finite = (norm + loss).isfinite()
        taken = finite if wanted is None else finite & wanted
        if config.max_grad_norm is not None:
            gradient = gradient * (config.max_grad_norm / (norm + 1e-6)).clamp(max=1)
        gradient = torch.where(taken, gradient, 0)

        self.steps.add_(taken)
        self.mean.lerp_(gradient, taken * (1 - _BETAS[0]))
        self.square.lerp_(gradient.square(), taken * (1 - _BETAS[1]))
        mean_bias, square_bias = (1 - beta ** self.steps.clamp(min=1) for beta in _BETAS)
        lr = self.clock.anneal(config.lr, config.lr_end) if lr is None else lr
        self.weights.addcdiv_(self.mean * (-lr * taken / mean_bias), (self.square / square_bias).sqrt() + config.eps)
        return Descent(finite, norm, lr)


def step_together(
    optimizers: Sequence[Adam], speedups: Speedups, then: Callable[[Tensor], None] = lambda stepped: None
) -> Callable[[Tensor], Descent]:
    """One step of several optimizers down one loss: a single backward pass, and either all move or none.

    The result describes the first optimizer's step. `then` is told whether they moved, and is compiled with the step.
    """

    @speedups.compile
    def descend(loss: Tensor, gradients: Sequence[Tensor]) -> Descent:
        flats = []
        for optimizer in optimizers:
            own, gradients = gradients[: len(optimizer.trained)], gradients[len(optimizer.trained) :]
            flats.append(torch.cat([part.flatten() for part in own]))
        guard = sum((torch.linalg.vector_norm(flat) for flat in flats), loss)
        first, *_ = [each.descend(guard, [flat], None) for each, flat in zip(optimizers, flats, strict=True)]
        then(first.finite)
        return first

    trained = [parameter for optimizer in optimizers for parameter in optimizer.trained]
    return lambda loss: descend(loss.detach(), optimizers[0].differentiate(loss, trained, materialize_grads=True))


def check_still_trained(algorithm: nn.Module) -> None:
    """Refuses a parameter that has been given new storage. Adam changes only its own buffer, and would miss it."""
    names = {id(parameter): name for name, parameter in algorithm.named_parameters()}
    for adam in (module for module in algorithm.modules() if isinstance(module, Adam)):
        for parameter in adam.trained:
            if parameter.untyped_storage().data_ptr() != adam.weights.untyped_storage().data_ptr():
                raise BadInput(
                    f"{names[id(parameter)]} is moved to new memory in a forward pass, where the optimizer would not "
                    "reach it. Change it in place, as with `.data.copy_()` or `.data.clamp_()`, not with `.data = `."
                )


def flat_order(parameters: Iterable[nn.Parameter]) -> list[nn.Parameter]:
    """Puts first the sizes that a high power of two divides, so that their views stay aligned for fast kernels."""
    return sorted(parameters, key=lambda parameter: -math.gcd(parameter.numel(), 64))


def share_one_buffer(parameters: Sequence[nn.Parameter]) -> Tensor:
    """Moves the parameters' values into one new flat tensor, of which they become views."""
    flat = torch.cat([parameter.detach().flatten() for parameter in parameters])
    for parameter, view in zip(parameters, flat.split([p.numel() for p in parameters]), strict=True):
        parameter.data = view.view(parameter.shape)
    return flat

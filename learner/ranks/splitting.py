"""Data parallelism, applied from outside to an algorithm that does not know of it.

In a pass through a network, each rank takes its own rows of the batch, and the ranks then join their outputs. So on
every rank the loss sees the whole batch, and its means, masks, weights and noise are those of a single learner. The
mean of the ranks' gradients is that learner's gradient.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

from stampede.learner.ranks import group
from stampede.networks.critics import ResidualCritics, TwinCritics
from stampede.networks.quantiles import QuantileLayer
from stampede.networks.residual import ResidualLayers
from stampede.networks.torso import Torso
from stampede.optim import Adam


@dataclass
class _Mode:
    splitting: bool = False  # only in an update, since rank 0 alone plays and prepares rollouts
    in_split_pass: bool = False  # inside a network that has been given only this rank's rows


_mode = _Mode()


@contextlib.contextmanager
def splitting(wanted: bool) -> Iterator[None]:
    _mode.splitting = wanted
    try:
        yield
    finally:
        _mode.splitting = _mode.in_split_pass = False


def parallelize(algorithm: nn.Module) -> bool:
    """Changes the algorithm's networks and optimizers in place. Returns whether it has a network that can be split."""
    can_split = False
    for module in algorithm.modules():
        has_weights = next(module.parameters(), None) is not None
        if isinstance(module, Torso | QuantileLayer | nn.Sequential) and has_weights:
            _wrap(module, "forward", _split_pass, 0)
            can_split = True
        elif isinstance(module, TwinCritics | ResidualCritics):
            _wrap(module, "outputs", _split_pass, 1)
            can_split = True
        elif isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d):
            _wrap(module, "forward", _batch_norm, module)
        elif isinstance(module, ResidualLayers):
            _wrap(module, "moments", _residual_moments)
        elif isinstance(module, Adam):
            module.differentiate = _mean_gradients
    return can_split


def _wrap(module: nn.Module, method: str, wrapper: Callable[..., Any], *args: Any) -> None:
    setattr(module, method, functools.partial(wrapper, getattr(module, method), *args))


def _split_pass(whole_pass: Callable[..., Any], axis: int, *args: Any, **kwargs: Any) -> Any:
    """The rows are the first axis of the inputs, and the `axis` of the outputs. Only the outermost network splits."""
    if _mode.in_split_pass or not _mode.splitting:
        return whole_pass(*args, **kwargs)
    rank, count = group.current.rank, group.current.count
    batched = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor) and leaf.ndim > 1]
    rows = len(batched[0]) if batched else 0
    if rows < count:
        return whole_pass(*args, **kwargs)
    start, stop = rows * rank // count, rows * (rank + 1) // count

    def own_rows(whole: Tensor) -> Tensor:
        return whole[start:stop] if whole.shape[:1] == (rows,) else whole

    def joined(own: Tensor) -> Tensor:
        """A sum of parts that are padded with zeros, since the parts may differ in length."""
        return group.all_sum(functional.pad(own, (0, 0) * (own.ndim - 1 - axis) + (start, rows - stop)))

    args, kwargs = tree_map_only(Tensor, own_rows, (args, kwargs))
    _mode.in_split_pass = True
    outputs = whole_pass(*args, **kwargs)
    _mode.in_split_pass = False
    return tree_map_only(Tensor, joined, outputs)


def _mean_gradients(loss: Tensor, parameters: Sequence[Tensor], **options: Any) -> Sequence[Tensor]:
    """In an update, the mean of all ranks' gradients, which travel as one flat tensor."""
    gradients = torch.autograd.grad(loss, parameters, **options)
    if not _mode.splitting:
        return gradients
    total = group.all_sum(torch.cat([part.flatten() for part in gradients]))
    return total.div_(group.current.count).split([part.numel() for part in gradients])


def _joint_moments(x: Tensor, axes: list[int]) -> tuple[Tensor, Tensor, Tensor]:
    """The mean and the variance along `axes` of all ranks' rows, and the number of values in each."""
    variance, mean = (moment.double() for moment in torch.var_mean(x.float(), axes, correction=0, keepdim=True))
    own = torch.stack([mean, variance + mean.square(), torch.ones_like(mean)]) * (x.numel() // mean.numel())
    total, squares, count = group.all_sum(own)
    return (total / count).float(), (squares / count - (total / count).square()).float(), count.detach().float()


def _residual_moments(own_moments: Callable[[Tensor], tuple[Tensor, Tensor]], x: Tensor) -> tuple[Tensor, Tensor]:
    return _joint_moments(x, [2])[:2] if _mode.in_split_pass else own_moments(x)


def _batch_norm(forward: Callable[[Tensor], Tensor], norm: Any, x: Tensor) -> Tensor:
    """Torch's batch norm with the statistics of the whole batch. Its `SyncBatchNorm` does not run on a CPU."""
    if not (_mode.in_split_pass and (norm.training or not norm.track_running_stats)):
        return forward(x)
    mean, variance, count = _joint_moments(x, [0, *range(2, x.ndim)])
    if norm.track_running_stats:
        batches = norm.num_batches_tracked.add_(1)
        momentum = 1 / batches if norm.momentum is None else norm.momentum
        norm.running_mean.lerp_(mean.detach().flatten(), momentum)
        norm.running_var.lerp_((variance.detach() * count / (count - 1)).flatten(), momentum)
    y = (x - mean) * (variance + norm.eps).rsqrt()
    return (y * norm.weight.view(mean.shape) + norm.bias.view(mean.shape) if norm.affine else y).to(x.dtype)

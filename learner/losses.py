"""Returns and losses as pure functions. B is the batch, L a slice's length, T time, A the actions."""

import torch
from torch import Tensor
from torch.nn import functional

_RESCALING_SLOPE = 1e-3


def n_step_returns(
    reward: Tensor, terminated: Tensor, mask: Tensor, gamma: float, n: int
) -> tuple[Tensor, Tensor, Tensor]:
    """For each window of `n` positions: its discounted reward, the discount of the value after it, and
    how many real steps it has. [B, L] each -> [B, L - n + 1] each.

    A window that the episode's end cuts to k steps is discounted by gamma ** k. Only termination stops
    bootstrapping: a time limit does not.
    """
    reward, terminated, mask = (x.unfold(1, n, 1) for x in (reward, terminated, mask))
    powers = gamma ** torch.arange(n, device=reward.device)
    steps = mask.sum(-1)
    returns = (torch.where(mask, reward, 0) * powers).sum(-1)
    return returns, torch.where((terminated & mask).any(-1), 0, gamma**steps), steps


def double_q(selector: Tensor, evaluator: Tensor) -> Tensor:
    """`evaluator`'s value of `selector`'s best action (van Hasselt et al. 2016). [..., A] -> [...]."""
    return pick(evaluator, selector.argmax(-1))


def pick(values: Tensor, index: Tensor) -> Tensor:
    """[..., A], [...] -> [...]."""
    return values.gather(-1, index[..., None]).squeeze(-1)


def td_loss(error: Tensor, mask: Tensor, weight: Tensor, huber: float | None) -> Tensor:
    """Half the squared error, linear past `huber`, averaged over each slice's real steps and then over the
    slices with their importance weights. error, mask [B, L], weight [B] -> scalar.
    """
    error = torch.where(mask, error, 0)
    if huber is None:
        loss = error.square() / 2
    else:
        loss = functional.huber_loss(error, torch.zeros_like(error), reduction="none", delta=huber)
    return (weight * loss.sum(-1) / mask.sum(-1)).mean()


def squash(value: Tensor) -> Tensor:
    """The value rescaling h(x) = sign(x) (sqrt(|x| + 1) - 1) + 0.001 x of Pohlen et al. 2018."""
    return value.sign() * ((value.abs() + 1).sqrt() - 1) + _RESCALING_SLOPE * value


def unsquash(value: Tensor) -> Tensor:
    """The inverse of `squash`, arranged so that float32 loses no digits to a difference of near equals."""
    shifted = value.abs() + 1 + _RESCALING_SLOPE
    root = 2 * shifted / ((1 + 4 * _RESCALING_SLOPE * shifted).sqrt() + 1)
    return value.sign() * (root.square() - 1)

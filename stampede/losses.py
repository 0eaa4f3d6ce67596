"""Returns and losses as pure functions.

B is the batch, L a slice's length, T time, N the quantiles, C an action's choices, and A the values of a choice.
"""

from collections.abc import Mapping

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
    bootstrapping: a time limit does not. Steps may follow a termination, as after a lost life, and do not count.
    """
    reward, terminated, mask = (x.unfold(1, n, 1) for x in (reward, terminated, mask))
    mask = mask & (terminated.cumsum(-1) == terminated)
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


def quantile_loss(quantiles: Tensor, targets: Tensor, fractions: Tensor, huber: float | None) -> Tensor:
    """Quantile regression toward each of `targets` (Dabney et al. 2018). [B, N], [B, M], [B, N] -> [B].

    The errors are squared up to `huber`, and their loss is divided by it. With None they count by their size.
    """
    error = targets[:, None, :] - quantiles[:, :, None]
    size = functional.smooth_l1_loss(error, torch.zeros_like(error), reduction="none", beta=huber or 0)
    return ((fractions[:, :, None] - (error < 0).float()).abs() * size).mean(2).sum(1)


def project_onto_atoms(values: Tensor, probabilities: Tensor, atoms: Tensor) -> Tensor:
    """Shares each value's probability between the two `atoms` around it, which are evenly spaced.

    [B, N], [B, N], [A] -> [B, A].
    """
    place, count = (values.clamp(atoms[0], atoms[-1]) - atoms[0]) / (atoms[1] - atoms[0]), len(atoms)
    if values.is_cuda:  # which would scatter in no fixed order, and is quick to compare all pairs
        distance = (place[:, None] - torch.arange(count, device=place.device)[:, None]).abs()
        return ((1 - distance).relu() * probabilities[:, None]).sum(-1)
    below = place.nan_to_num().long().clamp(max=count - 2)
    to_above = (place - below).clamp(max=1) * probabilities
    shared = probabilities.new_zeros(len(values), count)
    return shared.scatter_add_(1, below, probabilities - to_above).scatter_add_(1, below + 1, to_above)


def soft_value(quantiles: Tensor, temperature: float) -> Tensor:
    """The value, entropy included, of the softmax over mean values. [B, N, C, A] -> [B, N, C]."""
    log_probs = scaled_log_policy(quantiles.mean(1, keepdim=True), temperature)
    return ((log_probs / temperature).exp() * (quantiles - log_probs)).sum(-1)


def munchausen_bonus(values: Tensor, action: Tensor, temperature: float) -> Tensor:
    """temperature * log pi(action), at least -1 (Vieillard et al. 2020). [..., A], [...] -> [...]."""
    return pick(scaled_log_policy(values, temperature), action).clamp(min=-1)


def scaled_log_policy(values: Tensor, temperature: float) -> Tensor:
    """temperature * log softmax(values / temperature). Forbidden actions must have very low, but finite, values."""
    return temperature * (values / temperature).log_softmax(-1)


def squash(value: Tensor) -> Tensor:
    """The value rescaling h(x) = sign(x) (sqrt(|x| + 1) - 1) + 0.001 x of Pohlen et al. 2018."""
    return value.sign() * ((value.abs() + 1).sqrt() - 1) + _RESCALING_SLOPE * value


def unsquash(value: Tensor) -> Tensor:
    """The inverse of `squash`, arranged so that float32 loses no digits to a difference of near equals."""
    shifted = value.abs() + 1 + _RESCALING_SLOPE
    root = 2 * shifted / ((1 + 4 * _RESCALING_SLOPE * shifted).sqrt() + 1)
    return value.sign() * (root.square() - 1)


def discounted_sums(values: Tensor, carry: Tensor) -> Tensor:
    """x[t] = values[t] + carry[t] * x[t + 1], with nothing after the end. [T, ...] each -> [T, ...].

    The reach of the sums doubles in each pass, so a graph holds log2(T) passes instead of T steps.
    """
    for reach in (2**power for power in range((len(values) - 1).bit_length())):
        nothing = torch.zeros_like(values[:reach])
        values = values + carry * torch.cat([values[reach:], nothing])
        carry = carry * torch.cat([carry[reach:], nothing])
    return values


def advantages(
    reward: Tensor, value: Tensor, terminated: Tensor, ended: Tensor, trust: Tensor, gamma: float, lam: float
) -> tuple[Tensor, Tensor]:
    """Generalised advantages (Schulman et al. 2016) and value targets. value [T + 1, B], all else [T, B].

    Wherever play has `ended` the trace is cut, but a truncated episode still bootstraps, from the next row: its
    true final observation. `trust` is the truncated importance weight min(1, pi / mu) of steps that an older policy mu
    played, which makes this V-trace (Espeholt et al. 2018); at 1 it is plain GAE.
    """
    td_error = reward + gamma * torch.where(terminated, 0, value[1:]) - value[:-1]
    carry = torch.where(ended, 0, gamma * lam * trust.roll(-1, 0))
    advantage = discounted_sums(td_error, carry)
    return advantage, value[:-1] + trust * advantage


def clipped_surrogate(log_ratio: Tensor, advantage: Tensor, clip: Tensor) -> Tensor:
    """PPO's loss for each step (Schulman et al. 2017)."""
    ratio = log_ratio.exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)


def value_loss(value: Tensor, old_value: Tensor, target: Tensor, clip: float | None) -> Tensor:
    """Half the squared error of each step; with `clip`, moving further than that from `old_value` gains nothing."""
    loss = (value - target).square()
    if clip is not None:
        loss = torch.maximum(loss, (old_value + (value - old_value).clamp(-clip, clip) - target).square())
    return loss / 2


def conservative_gap(values: Tensor, data_value: Tensor, temperature: float = 1.0) -> Tensor:
    """How far a soft maximum over actions exceeds the data's action (Kumar et al. 2020). [..., A], [...] -> [...].

    For drawn actions, `values` are their values less their log-densities.
    """
    return temperature * (values / temperature).logsumexp(-1) - data_value


def expectile_loss(error: Tensor, expectile: float) -> Tensor:
    """The squared error, which counts `expectile` above 0 and the rest below (Kostrikov et al. 2022)."""
    return torch.where(error > 0, expectile, 1 - expectile) * error.square()


def soft_target(
    batch: Mapping[str, Tensor], next_q: Tensor, entropy_bonus: Tensor | float, gamma: float, n: int
) -> Tensor:
    """What twin critics learn (Haarnoja et al. 2018): n rewards, then the lesser of `next_q` [2, B] with a bonus."""
    returns, discount, _ = n_step_returns(batch["reward"], batch["terminated"], batch["mask"], gamma, n)
    return returns[:, 0] + discount[:, 0] * (next_q.amin(0) + entropy_bonus)


def alpha_loss(log_alpha: Tensor, entropy: Tensor, target_entropy: float | Tensor) -> Tensor:
    """Lowers the entropy's weight while the entropy is above its target, and raises it otherwise. [1], [B] -> [B]."""
    return log_alpha * (entropy.detach() - target_entropy)


def weighted_total(
    terms: Mapping[str, Tensor], diagnostics: Mapping[str, Tensor], weight: Tensor
) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """The sum of per-sample losses [B] under their importance weights, each `td_error`, and the means of all."""
    loss = (weight * sum(terms.values())).mean()
    metrics = {f"{name}_loss": term for name, term in terms.items()} | dict(diagnostics) | {"loss": loss}
    return loss, diagnostics["td_error"].detach(), {name: value.detach().mean() for name, value in metrics.items()}

"""What PPO works out for each step of an iteration before it learns from them.

That includes each step's log-prob, which must agree with the actor's wherever both have had the same weights.
"""

import torch
from torch import Tensor, nn

from stampede import losses
from stampede.envs.spec import MASK
from stampede.errors import RunFailure
from stampede.policies.actor_critic import ActorCritic
from stampede.replay.rollout import RolloutBuffer
from stampede.tensors import Tensors, masked_mean

COLUMNS = ("advantage", "value_target", "old_value", "old_log_prob", "importance")

_LARGEST_IMPORTANCE = 2.0
# Rounding between devices changes a log-prob by far less than this, and one iteration's learning by more.
_LOG_PROB_TOLERANCE = 0.02
_TOLERATED_SHARE = 0.01  # of the steps, whose log-probs may differ by more
_LARGE_ITERATION = 2**15  # rows; preparing so many takes long enough to be worth compiling


def is_large(rollout: RolloutBuffer) -> bool:
    return rollout.length * rollout.lanes >= _LARGE_ITERATION


def assess(policy: ActorCritic, rollout: RolloutBuffer) -> Tensors:
    """`value` [T + 1, lanes], `log_prob` and any `final_value`. It takes a chunk at a time, to bound memory."""
    by_chunk = [_assess_chunk(policy, rollout, place) for place in range(rollout.lanes // rollout.width)]
    assessed = {key: torch.cat([each[key] for each in by_chunk], 1) for key in by_chunk[0]}
    if rollout.final_observations:
        final = rollout.final_steps()
        assessed["final_value"] = policy.value(final, final.get("memory")).view(rollout.length, -1)
    return assessed


def _assess_chunk(policy: ActorCritic, rollout: RolloutBuffer, place: int) -> Tensors:
    """Without lag, the stored log-probs hold. A large iteration then redoes only its first step's, as a check."""
    steps, width = rollout.single_steps(place), rollout.width
    if is_large(rollout) and not rollout.max_lag:
        log_prob, _ = _log_prob_and_value(policy, {key: value[:width] for key, value in steps.items()})
        value = policy.value(steps, steps.get("memory"))
    else:
        log_prob, value = _log_prob_and_value(policy, steps)
    return {"log_prob": log_prob.view(-1, width)[: rollout.length], "value": value.view(-1, width)}


def _log_prob_and_value(policy: ActorCritic, steps: Tensors) -> tuple[Tensor, Tensor]:
    outputs, value, _ = policy(steps, steps.get("memory"))
    return policy.distribution.log_prob(outputs, steps.get(MASK), steps["action"]), value


def columns_and_notes(
    rollout: RolloutBuffer, assessed: Tensors, scaled: Tensors, gamma: float, gae_lambda: float
) -> tuple[Tensors, Tensors]:
    """The `COLUMNS`, [T, lanes] each, and scalars for `review`. `scaled` replaces columns of the rollout."""
    rows, value = rollout.rows | scaled, assessed["value"]
    reward, real, terminated = rows["reward"], ~rows["final"], rows["terminated"]
    difference = assessed["log_prob"] - rows["log_prob"][: len(assessed["log_prob"])]
    checked = (real & rollout.fresh)[: len(difference)]
    # Where the versions match, the actor's log-prob is the old policy's by definition.
    log_importance = torch.where(rollout.fresh[: len(difference)], 0, difference)
    log_importance = nn.functional.pad(log_importance, (0, 0, 0, rollout.length - len(difference)))
    importance = log_importance.exp().clamp(max=_LARGEST_IMPORTANCE)
    if "final_value" in assessed:  # the next row is another episode's, so the bootstrap joins the reward
        reward = reward + gamma * torch.where(rows["truncated"] & ~terminated, assessed["final_value"], 0)
        terminated = terminated | rows["truncated"]
    advantage, target = losses.advantages(
        reward, value, terminated, _ended(rows), importance.clamp(max=1), gamma, gae_lambda
    )
    columns = {
        "advantage": _centred(advantage, real) / (_variance(advantage, real).sqrt() + 1e-8),
        "value_target": target,
        "old_value": value[:-1],
        "old_log_prob": rows["log_prob"] + log_importance,
        "importance": importance,
    }
    return columns, {
        "explained_variance": 1 - _variance(advantage, real) / (_variance(target, real) + 1e-8),
        "checked": checked.any().float(),
        "log_prob_error": masked_mean(difference.abs(), checked),
        "log_prob_mismatches": masked_mean((difference.abs() > _LOG_PROB_TOLERANCE).float(), checked),
    }


def review(notes: dict[str, float]) -> dict[str, float]:
    """The notes as metrics. Raises if the learner's log-probs differ from the actors'."""
    if not notes.pop("checked"):
        return {name: value for name, value in notes.items() if not name.startswith("log_prob")}
    if (share := notes["log_prob_mismatches"]) > _TOLERATED_SHARE:
        raise RunFailure(
            f"With the same weights, learner and actors disagree on the log-prob of {share:.0%} of the steps, "
            f"by {notes['log_prob_error']:.3f} on average, so PPO would train wrong. An encoder "
            "must give the same features for the same observation: no noise, nothing taken from the rest "
            "of the batch, and no state outside its parameters and buffers."
        )
    return notes


def _ended(rows: Tensors) -> Tensor:
    return rows["terminated"] | rows["truncated"] | rows["final"]


def _centred(x: Tensor, mask: Tensor) -> Tensor:
    return x - masked_mean(x, mask)


def _variance(x: Tensor, mask: Tensor) -> Tensor:
    return masked_mean(_centred(x, mask).square(), mask)

"""Whether the logs hold the decisions that a policy would make."""

import torch
from torch import Tensor

from stampede.estimation.logs import Logs

_STATES = 1000  # that are looked at
_NEIGHBOURS = (10, 200)  # the fewest and the most; between these, a hundredth of the steps
_NEAR = 0.2  # a tenth of an amount's range


def uncovered_share(logs: Logs, chosen: Tensor) -> float:
    """Of the logged states: those where no similar step has taken the `chosen` action, or one near it.

    With many amounts, logged actions are far from each other too. What is usual among them counts as near.
    """
    steps, actions = logs.steps, logs.rows["action"]
    count = min(len(steps), max(_NEIGHBOURS[0], min(len(steps) // 100, _NEIGHBOURS[1])))
    asked, known = steps[torch.randperm(len(steps))[:_STATES]], logs.inputs[steps]
    ties = 1e-3 * torch.rand(len(steps))  # or the first of many equal states would always stand for them all
    nearest = [
        (torch.cdist(states, known) + ties).topk(count, largest=False).indices
        for states in logs.inputs[asked].split(100)
    ]
    neighbours = steps[torch.cat(nearest)]
    gap = logs.distance(actions[neighbours], chosen[asked, None]).amin(1)
    among_logged = logs.distance(actions[neighbours], actions[asked, None])
    usual = among_logged.masked_fill(neighbours == asked[:, None], 2).amin(1).quantile(0.9)
    return float((gap > (_NEAR if logs.spec.choices else max(_NEAR, float(usual)))).float().mean())

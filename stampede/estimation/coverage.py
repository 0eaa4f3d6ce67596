"""Whether the logs hold the decisions that a policy would make."""

import math

import torch
from torch import Tensor

from stampede.estimation.logs import Logs

_STATES = 2000  # the size of the sample of states that is checked
_NEIGHBOURS = (20, 200)  # the fewest and the most similar steps to look at; between these, a hundredth of all steps
_MOST_NEIGHBOURS = 6000  # however many choices there are
_FOR_EACH_CHOICE = 6  # with fewer neighbours for each choice, a well-logged action could be missed by chance
_NEAR = 0.2  # a distance between encoded amounts, which is a tenth of their logged range
_OTHER_CHOICE = 0.9  # an action with another choice lies further away than this


def uncovered_states(logs: Logs, judged: Logs, chosen: Tensor) -> tuple[Tensor, Tensor]:
    """Some of the `judged` rows, and for each whether no similar step took the `chosen` action or one near it.

    If an action has many elements, even the logged ones lie far apart. Their usual distance then counts as near.
    """
    steps, actions, choices = logs.acted, logs.rows["action"], logs.spec.choices
    count = max(_NEIGHBOURS[0], _FOR_EACH_CHOICE * math.prod(choices), min(len(steps) // 100, _NEIGHBOURS[1]))
    asked, places = judged.acted[torch.randperm(len(judged.acted))[:_STATES]], _places(logs)
    known, count = places[steps], min(count, _MOST_NEIGHBOURS, 1 + len(steps) // 4)
    ties = 1e-2 * torch.rand(len(steps))  # breaks ties, so that equal states take turns as neighbours
    nearest = [
        (torch.cdist(states, known) + ties).topk(count, largest=False, sorted=False).indices
        for states in places[asked].split(100)
    ]
    neighbours = steps[torch.cat(nearest)]

    def distances(own: Tensor) -> Tensor:
        """To each neighbour's action, for a few states at a time, since each has thousands of neighbours."""
        pieces = zip(neighbours.split(10), own[asked, None].split(10), strict=True)
        return torch.cat([logs.distance(actions[rows], piece) for rows, piece in pieces])

    gap = distances(chosen).amin(1)
    usual = distances(actions).masked_fill(neighbours == asked[:, None], 2).amin(1).quantile(0.9)
    near = max(_NEAR, float(usual))
    return asked, gap > (min(near, _OTHER_CHOICE) if choices else near)


def _places(logs: Logs) -> Tensor:
    """Coordinates in which similar rows lie close together: the inputs, and a linear prediction of the action.

    The prediction counts as much as all inputs together, so that irrelevant inputs cannot hide the decisive one.
    """
    inputs, actions = logs.inputs - logs.inputs[logs.acted].mean(0), logs.encoded(logs.rows["action"][logs.acted])
    known, size = inputs[logs.acted], inputs.shape[1]
    gram = known.T @ known + (size + 1e-3 * len(known)) * torch.eye(size)
    predicted = inputs @ torch.linalg.solve(gram, known.T @ (actions - actions.mean(0)))
    weight = known.var(0, correction=0).sum() / (actions.var(0, correction=0).sum() + 1e-6)
    return torch.cat([inputs, predicted * weight.sqrt()], 1)

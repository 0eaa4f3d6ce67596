"""Corrections for episodes that the logs cut off. Without them, episodes that terminate early would count too much."""

import numpy as np

from stampede.arrays import Array, Arrays


def horizons(lengths: Array, terminated: Array) -> Array:
    """For how many steps each episode would have been logged.

    That is the length of one that was cut. For one that terminated, it is drawn from the lengths at which longer ones
    were cut (Kaplan and Meier 1958).
    """
    cuts = np.bincount(lengths, ~terminated)
    longer = len(lengths) - np.bincount(lengths).cumsum()
    uncut = np.cumprod(1 - cuts / np.maximum(cuts + longer, 1))  # the chance of being logged beyond each length
    drawn = np.searchsorted(-uncut, -uncut[lengths - 1] * np.random.default_rng(0).random(len(lengths)))
    return np.where(terminated, drawn.clip(lengths, lengths.max()), lengths)


def transition_weights(rows: Arrays) -> Array:
    """How much each row counts in a fit of what follows it.

    A cut episode's last row may lack its next observation, and then has the weight 0. A terminating row has the mean
    weight of the other rows with the same step number, or terminations would seem more likely than they are.
    """
    step, known = rows["step"], ~rows["final"]
    went_on = (known | rows["truncated"]) & ~rows["terminated"]
    share = np.bincount(step, went_on & known) / np.maximum(np.bincount(step, went_on), 1)
    return np.where(rows["terminated"], share[step], known)

"""A scaler's statistics in the saved `state` of a learner, whose algorithm holds the scaler as `rewards`."""

from typing import Any

import numpy as np

from stampede.arrays import Array, Arrays


def reward_statistics(state: Arrays) -> dict[str, Any]:
    """How rewards were scaled, and so the units of the policy's values.

    Each entry is a number, or a list of them if each agent was scaled on its own.
    """
    scaler = _scaler_in_use(state)
    if f"{scaler}ends.earliest" not in state:
        return {}
    keys = {"scale": "scale", "offset": "offset", "prize": "prize", "end_offset": "ends.offset"}
    found = {name: state[scaler + key] for name, key in keys.items() if scaler + key in state}
    found["earliest_end"] = np.where(*(state[f"{scaler}ends.{key}"] for key in ("at_limit", "longest", "earliest")))
    return {name: values.squeeze().tolist() for name, values in found.items()}


def reward_moments(state: Arrays) -> tuple[Array, Array]:
    """The means and variances of the rewards, of all lanes together or of each agent."""
    scaler = _scaler_in_use(state)
    return state[f"{scaler}moments.mean"], state[f"{scaler}moments.variance"]


def without_scaler(state: Arrays) -> Arrays:
    return {name: value for name, value in state.items() if not name.startswith("rewards.")}


def without_fixed_length(state: Arrays) -> Arrays:
    """Forgets the length of episodes if all had the same one."""
    for ends in [name.removesuffix("earliest") for name in state if name.endswith(".ends.earliest")]:
        earliest, longest = state[f"{ends}earliest"], state[f"{ends}longest"]
        fixed = earliest >= longest
        forgotten = {"earliest": np.where(fixed, np.inf, earliest), "longest": np.where(fixed, 0, longest)}
        state = state | {ends + name: lengths for name, lengths in forgotten.items()}
    return state


def _scaler_in_use(state: Arrays) -> str:
    """The prefix of its names."""
    if "rewards.apart" not in state:
        return "rewards."
    return "rewards.own." if state["rewards.apart"] else "rewards.team."

"""Finding and seeding the random generators that an environment keeps. This module does not import torch."""

import pickle
import random
import sys
import types
from collections import deque
from random import Random
from typing import Any

import numpy as np
from gymnasium import Space
from numpy.random import RandomState

_MOST_OBJECTS = 2000  # the search for generators looks at no more objects than this
_LONGEST = 100  # it does not look into a longer list or dictionary
_NOT_STATE = (type, types.ModuleType, types.FunctionType, Space)  # spaces are seeded by their own method
_WORDS = 624  # a Mersenne Twister's state has so many words, and its position is at their end after seeding


def global_generators() -> list[Any]:
    torch = sys.modules.get("torch")
    return [vars(random)["_inst"], vars(np.random.mtrand)["_rand"], *([torch.default_generator] if torch else [])]


def own_generators(env: Any) -> list[Any]:
    """The generators that the environment holds, in an order that is the same in each copy of it."""
    shared = global_generators()
    found = held_by(env, (np.random.Generator, *map(type, shared)))
    return [each for each in found if each not in shared and not isinstance(each, random.SystemRandom)]


def held_by(env: Any, kinds: tuple[type, ...]) -> list[Any]:
    """The objects of these kinds among its attributes and theirs."""
    waiting, seen, found = deque([env]), set[int](), []
    while waiting and len(seen) < _MOST_OBJECTS:
        kind = type(value := waiting.popleft())
        if id(value) in seen or issubclass(kind, _NOT_STATE):
            continue
        seen.add(id(value))
        if issubclass(kind, kinds):
            found.append(value)
        elif issubclass(kind, list | tuple | dict):
            waiting += () if len(value) > _LONGEST else value.values() if issubclass(kind, dict) else value
        elif kind.__dictoffset__:
            waiting += vars(value).values()
    return found


def seed_generators(generators: list[Any], seed: int) -> None:
    """Seeds the generators in place, since other objects may hold them too."""
    for generator, own in zip(generators, np.random.SeedSequence(seed).generate_state(len(generators)), strict=True):
        if isinstance(generator, np.random.Generator):
            type(generator.bit_generator).__init__(generator.bit_generator, int(own))
        elif isinstance(generator, RandomState | Random):
            generator.seed(int(own))
        else:
            generator.manual_seed(int(own))


def state_of(generator: Any) -> tuple[bytes, bool]:
    """The generator's state, and whether it has been drawn from since it was seeded."""
    state: Any
    if isinstance(generator, np.random.Generator):
        bits: Any = generator.bit_generator
        state, fresh = (repr(each.state).encode() for each in (bits, type(bits)(bits.seed_seq)))
        return state, state != fresh
    if isinstance(generator, RandomState):
        state = generator.get_state(legacy=False)["state"]
        return pickle.dumps(state), state.get("pos") != _WORDS
    if isinstance(generator, Random):
        return pickle.dumps(state := generator.getstate()[1]), state[-1] != _WORDS
    state, fresh = generator.get_state(), type(generator)(generator.device).manual_seed(generator.initial_seed())
    return state.numpy().tobytes(), not state.equal(fresh.get_state())  # of torch

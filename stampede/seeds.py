"""Independent random streams from the run's one seed."""

import zlib

import numpy as np


def derive_seed(seed: int, purpose: str, index: int = 0) -> int:
    """A seed for one purpose, far from every other.

    Vector environments give environment i the seed + i, so neighbouring seeds would share episodes.
    The result leaves room for that sum in the int32 that some simulators take.
    """
    entropy = [seed, zlib.crc32(purpose.encode()), index]
    return int(np.random.SeedSequence(entropy).generate_state(1)[0]) >> 2

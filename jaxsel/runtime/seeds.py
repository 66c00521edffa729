"""Independent random streams derived from a user's seed."""

from __future__ import annotations

import zlib

import numpy as np


def create_generator(seed: int, purpose: str, stream_index: int = 0) -> np.random.Generator:
    """Return the generator for `seed` that `purpose` and `stream_index` identify.

    It is independent of `default_rng(seed)`. Users generate data from that stream, so noise drawn from it would
    duplicate their predictors.
    """
    spawn_key = (zlib.crc32(purpose.encode()), stream_index)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=spawn_key))

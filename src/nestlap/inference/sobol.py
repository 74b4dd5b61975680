"""Evenly spread points that are the same in every run."""

from functools import lru_cache

import numpy as np
from scipy import special

from nestlap.arrays import Floats


@lru_cache(maxsize=256)
def normal_points(count: int, dimension: int, seed: int = 0) -> Floats:
    """Quasi-random standard normal points in mirrored pairs, for a count that is a power of two."""
    from scipy.stats import qmc  # slow to import, and not every fit needs it

    half = count // 2
    uniform = qmc.Sobol(dimension, rng=seed).random(half) + 2.0**-31
    uniform[:, 0] = 0.5 + (np.floor(uniform[:, 0] * half) + 0.5) / count  # a midpoint rule in the first coordinate
    points = special.ndtri(uniform)
    points = np.vstack([points, -points])
    points.flags.writeable = False
    return points

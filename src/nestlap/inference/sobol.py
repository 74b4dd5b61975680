"""Evenly spread points that are the same in every run."""

from functools import lru_cache

import numpy as np
from scipy import special

from nestlap.arrays import Floats, Ints


@lru_cache(maxsize=64)
def _digits(count: int, dimension: int) -> Ints:
    """A scrambled Sobol sequence, as 30-bit integers."""
    from scipy.stats import qmc  # slow to import, and not every fit needs it

    return (qmc.Sobol(dimension, rng=0).random(count) * 2**30).astype(np.int32)


@lru_cache(maxsize=256)
def normal_points(count: int, dimension: int, seed: int = 0) -> Floats:
    """Quasi-random standard normal points in mirrored pairs, for a count that is a power of two.

    A seed shifts the sequence digit by digit, which keeps it as even and costs far less than a new scramble.
    """
    half, shift = count // 2, np.random.default_rng(seed).integers(2**30, size=dimension)
    uniform = ((_digits(half, -(-dimension // 16) * 16)[:, :dimension] ^ shift) + 0.5) / 2**30
    uniform[:, 0] = 0.5 + (np.floor(uniform[:, 0] * half) + 0.5) / count  # a midpoint rule in the first coordinate
    points = special.ndtri(uniform)
    points = np.vstack([points, -points])
    points.flags.writeable = False
    return points


def stretched(normal: Floats, stretch: Floats) -> tuple[Floats, Floats]:
    """Rows of standard normals with longer tails, and the log weights, summing to 1, that undo the change."""
    z = np.sinh(stretch * normal) / stretch
    log_weights = (0.5 * (normal**2 - z**2) + np.log(np.cosh(stretch * normal))).sum(axis=1)
    return z, log_weights - np.log(np.exp(log_weights).sum())

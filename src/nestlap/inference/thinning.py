"""Weights for a few design points, so that they stand for a whole posterior."""

import numpy as np

from nestlap.arrays import Floats, Ints
from nestlap.inference.surrogate import squared_distances


def _low_moments(w: Floats) -> Floats:
    """The first two moments of each row, and with less say the third and fourth."""
    row, column = np.triu_indices(w.shape[1])
    return np.hstack([w, w[:, row] * w[:, column], 0.05 * w * w * w, 0.01 * (w * w) ** 2])


def tilted(shares: Floats, misses: Floats) -> Floats:
    """The weights nearest to the shares, in relative entropy, under which the misses all but average zero."""
    tilt, ridge = np.zeros(misses.shape[1]), 0.003
    for _ in range(30):  # Newton's method on the dual
        exponents = misses @ tilt
        weights = shares * np.exp(exponents - exponents.max())
        weights /= weights.sum()
        centred = misses - weights @ misses
        step = np.linalg.solve(
            (centred.T * weights) @ centred + ridge * np.eye(len(tilt)), weights @ misses + ridge * tilt
        )
        change = np.abs(centred @ step).max()
        if change < 1e-3:
            break
        tilt -= step / max(1.0, change / 2)
    return weights


def thinned(w: Floats, draws: Floats, masses: Floats, most: int) -> tuple[Ints, Floats]:
    """At most so many of the points, weighted by the sample around each and then to match its moments."""
    misses, kept = _low_moments(w) - masses @ _low_moments(draws), np.arange(len(w))
    shares = np.bincount(squared_distances(draws, w).argmin(axis=1), masses, len(w)) + 1e-12
    reach = 1 + (w * w).sum(axis=1)  # a point far out carries more of the variance
    while True:
        shares = tilted(shares, misses[kept])
        count = min(max(most, 3 * len(kept) // 4), int(np.sum(shares * reach[kept] > 1e-3)))
        if count == len(kept):
            return kept, shares
        chosen = np.sort(np.argsort(-shares * reach[kept])[:count])
        shares = np.bincount(squared_distances(w[kept], w[kept[chosen]]).argmin(axis=1), shares, count) + 1e-12
        kept = kept[chosen]

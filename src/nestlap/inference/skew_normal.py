"""An extended skew-normal with mean 0 and variance 1, as a bent standard normal, and the quantiles of its mixtures."""

import math
from functools import cache

import numpy as np
from scipy import special

from nestlap.arrays import Floats
from nestlap.compiled import kernel

_POINTS, _REACH = 641, 8.0


@cache
def _table() -> tuple[Floats, Floats]:
    """Skews in increasing order, and for each the values x at normal scores from −8 to 8.

    The density is φ(t) Φ((δt − cut) / edge) with edge² = 1 − δ²: a Gaussian with one side cut off
    softly. The edge sharpens until the skew passes the half-normal's 1, as under a level of zeros with
    a wide prior. Greater skews come from narrower priors, so the cut moves out and the edge softens.
    """
    beyond = np.linspace([0.04, 0.12], [0.1, 0.4], 4), np.linspace([0.14, 0.65], [0.12, 1.9], 8)
    edges = np.append(np.cos(np.arcsin(np.linspace(0, 0.96**3, 24) ** (1 / 3))), np.geomspace(0.25, 0.04, 12))
    scores, skews, table = np.linspace(-_REACH, _REACH, _POINTS), [], []
    for edge, cut in np.vstack([np.column_stack([edges, 0 * edges]), *beyond]):
        t = cut + edge * np.sinh(np.linspace(-np.arcsinh(9.0), np.arcsinh(9.0 / edge), 1501))
        middle = 0.5 * (t[1:] + t[:-1])
        mass = np.exp(-0.5 * middle**2) * special.ndtr((np.sqrt(1 - edge**2) * middle - cut) / edge) * np.diff(t)
        mass /= mass.sum()
        mean = mass @ middle
        sd = np.sqrt(mass @ (middle - mean) ** 2)
        below, above = np.cumsum(mass)[:-1], np.cumsum(mass[::-1])[-2::-1]
        found = np.where(below < above, 1, -1) * special.ndtri(np.minimum(below, above))
        table.append(np.interp(scores, found, (t[1:-1] - mean) / sd))
        skews.append(mass @ ((middle - mean) / sd) ** 3)
    table[0], skews[0] = scores, 0.0
    return np.append(-np.array(skews)[:0:-1], skews), np.vstack([-np.array(table)[:0:-1, ::-1], table])


def _shapes(skew: Floats) -> tuple[Floats, Floats]:
    """The table, and its fractional row for each skewness."""
    skews, table = _table()
    return table, np.minimum(np.interp(np.nan_to_num(skew), skews, np.arange(len(skews))), len(skews) - 1 - 1e-9)


@kernel
def _bent(table: Floats, shape: float, score: float) -> tuple[float, float]:
    """x and dx/dz at a normal score z."""
    step = 2 * _REACH / (_POINTS - 1)
    place = (score + _REACH) / step
    row, column = int(shape), int(min(max(place, 0.0), _POINTS - 2.0))
    up = shape - row
    left = (1 - up) * table[row, column] + up * table[row + 1, column]
    right = (1 - up) * table[row, column + 1] + up * table[row + 1, column + 1]
    return left + (place - column) * (right - left), (right - left) / step


@kernel
def _bend(table: Floats, shapes: Floats, scores: Floats) -> None:
    for k in range(scores.shape[0]):
        for i in range(scores.shape[1]):
            scores[k, i] = _bent(table, shapes[i], scores[k, i])[0]


def bend(scores: Floats, skew: Floats) -> Floats:
    """Turn standard normal scores of shape (k, n) into standard skew-normal values, with a skewness for each column."""
    bent = np.array(np.broadcast_to(scores, (len(scores), len(skew))), order="C")
    if skew.any():
        _bend(*_shapes(skew), bent)
    return bent


@kernel
def _quantiles(
    table: Floats, shapes: Floats, weights: Floats, means: Floats, sds: Floats, score: float, out: Floats
) -> None:
    """Newton's method on the mixture's distribution function, kept within the components' own quantiles."""
    probability, scores = 0.5 * math.erfc(-score / math.sqrt(2.0)), np.empty(len(weights))
    for i in range(len(out)):
        standard = _bent(table, shapes[i], score)[0]
        low, high, x, scale = math.inf, -math.inf, 0.0, 0.0
        for k in range(len(weights)):
            own = means[k, i] + sds[k, i] * standard
            low, high, x, scale = min(low, own), max(high, own), x + weights[k] * own, scale + weights[k] * sds[k, i]
            scores[k] = score
        for _ in range(100):
            if not high - low > 1e-6 * scale:
                break
            miss, density = -probability, 1e-300
            for k in range(len(weights)):
                sd = max(sds[k, i], 1e-9 * (high - low))
                wanted, z, slope = (x - means[k, i]) / sd, scores[k], 1.0
                for _ in range(20):  # undo the bend
                    found, slope = _bent(table, shapes[i], z)
                    moved = min(max(z + (wanted - found) / slope, -7.0), 7.0)
                    settled, z = abs(moved - z) < 1e-4, moved
                    if settled:
                        break
                scores[k] = z
                miss += weights[k] * 0.5 * math.erfc(-z / math.sqrt(2.0))
                density += weights[k] * math.exp(-0.5 * z * z) / (math.sqrt(2 * math.pi) * sd * slope)
            if miss > 0:
                high = x
            else:
                low = x
            x -= miss / density
            if not low <= x <= high:
                x = 0.5 * (low + high)
            elif abs(miss) < 1e-3 * min(probability, 1 - probability):
                break
        out[i] = x


def mixture_quantile(probability: float, weights: Floats, means: Floats, sds: Floats, skew: Floats) -> Floats:
    """A quantile for each of n mixtures, whose components have means and sds of shape (M, n) and share a skewness."""
    out = np.empty(len(skew))
    means, sds = np.ascontiguousarray(means), np.ascontiguousarray(sds)
    _quantiles(*_shapes(skew), weights, means, sds, float(special.ndtri(probability)), out)
    return out

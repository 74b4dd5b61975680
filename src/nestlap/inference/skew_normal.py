"""The skew-normal with mean 0 and variance 1, as a bent standard normal, and the quantiles of its mixtures."""

import math
from functools import cache

import numpy as np
from scipy import special

from nestlap.arrays import Floats
from nestlap.compiled import kernel

_MOST_SKEW = 0.99  # the half-normal's is 0.9953
_SHAPES, _POINTS, _REACH = 41, 641, 8.0


@cache
def _table() -> Floats:
    """x at normal scores from −8 to 8, for skews that crowd towards the limit, where the shape changes fastest."""
    skew = _MOST_SKEW * np.sin(np.linspace(0, np.pi / 2, _SHAPES))
    mean = np.cbrt(2 * skew / (4 - np.pi))  # over the sd, for a skew-normal at location 0 and scale 1
    sd = 1 / np.sqrt(1 + mean**2)
    delta = mean * sd * np.sqrt(np.pi / 2)
    scores, table = np.linspace(-_REACH, _REACH, _POINTS), []
    for edge, shape, centre, scale in zip(
        np.sqrt(1 - delta**2), delta / np.sqrt(1 - delta**2), mean * sd, sd, strict=True
    ):
        t = edge * np.sinh(np.linspace(-np.arcsinh(9.0), np.arcsinh(9.0 / edge), 2001))
        middle = 0.5 * (t[1:] + t[:-1])
        mass = np.exp(-0.5 * middle**2) * special.ndtr(shape * middle) * np.diff(t)
        below, above = np.cumsum(mass)[:-1] / mass.sum(), np.cumsum(mass[::-1])[-2::-1] / mass.sum()
        found = np.where(below < above, 1, -1) * special.ndtri(np.minimum(below, above))
        table.append(np.interp(scores, found, (t[1:-1] - centre) / scale))
    table[0] = scores
    return np.vstack([-np.array(table)[:0:-1, ::-1], table])


def _shape(skew: Floats) -> Floats:
    """The fractional row of the table for each skewness."""
    return (_SHAPES - 1) * (1 + np.arcsin(np.clip(skew / _MOST_SKEW, -1, 1 - 1e-12)) * 2 / np.pi)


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
        _bend(_table(), _shape(skew), bent)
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
    _quantiles(_table(), _shape(skew), weights, means, sds, float(special.ndtri(probability)), out)
    return out

"""Skewed distributions with mean 0 and variance 1, as bent standard normals, and the quantiles of their mixtures.

A shape is two numbers: the skewness, and the span, which is the sd in widths of the likelihood that causes the skew.
A likelihood cuts a wide Gaussian off sharply, as under a level of zeros. A narrow posterior, as after one event,
is nearly log-gamma. The span sets the blend of these two.
"""

import math
from functools import cache, partial

import numpy as np
from scipy import special

from nestlap.arrays import Floats
from nestlap.compiled import kernel
from nestlap.workers import halves

_POINTS, _REACH = 641, 8.0
_SCORES = np.linspace(-_REACH, _REACH, _POINTS)


def symmetric(count: int) -> Floats:
    """The shapes of so many Gaussians."""
    return np.zeros((count, 2))


def normal_scores(mass: Floats) -> Floats:
    """Φ⁻¹ of the distribution function between each two of some masses, accurate in both tails."""
    below, above = np.cumsum(mass)[:-1], np.cumsum(mass[::-1])[-2::-1]
    return np.where(below < above, 1, -1) * special.ndtri(np.clip(np.minimum(below, above), 1e-300, 0.5))


def _tabulated(edges: Floats, density: Floats) -> tuple[float, Floats]:
    """The skewness of a density, given between the edges of a grid, and its standardised values at `_SCORES`."""
    middle, mass = 0.5 * (edges[1:] + edges[:-1]), density * np.diff(edges)
    mass /= mass.sum()
    mean = mass @ middle
    sd = np.sqrt(mass @ (middle - mean) ** 2)
    values = np.interp(_SCORES, normal_scores(mass), (edges[1:-1] - mean) / sd)
    return float(mass @ (middle - mean) ** 3 / sd**3), values


def _cut_gaussian(edge: float, cut: float) -> tuple[float, Floats]:
    """φ(t) Φ((δt − cut) / edge) with δ² = 1 − edge², which for a cut of 0 is the skew-normal."""
    t = cut + edge * np.sinh(np.linspace(-np.arcsinh(9.0), np.arcsinh(9.0 / edge), 1501))
    middle = 0.5 * (t[1:] + t[:-1])
    return _tabulated(t, np.exp(-0.5 * middle**2) * special.ndtr((np.sqrt(1 - edge**2) * middle - cut) / edge))


def _log_gamma(events: float) -> Floats:
    """The negative log of a gamma variable."""
    t = np.sinh(np.linspace(-np.arcsinh(9.0), np.arcsinh(40.0), 1501)) * np.hypot(events**-0.5, 1 / events)
    middle = 0.5 * (t[1:] + t[:-1])
    return _tabulated(t, np.exp(-events * (middle + np.expm1(-middle))))[1]


@cache
def _table() -> tuple[Floats, Floats, Floats]:
    """Skews in increasing order, the log-gamma's span at each, and both families' values at `_SCORES`."""
    edges = np.append(np.sqrt(1 - np.linspace(0, 0.96**3, 24)[1:] ** (2 / 3)), np.geomspace(0.25, 0.04, 8))
    cuts = np.linspace(0.15, 2.0, 10)
    skews, sharp = zip(*map(_cut_gaussian, np.r_[edges, 0.04 / (1 + cuts)], np.r_[0 * edges, cuts]), strict=True)
    counts = np.geomspace(1e4, 0.1, 200)
    events = np.exp(np.interp(skews, 2 * special.zeta(3, counts) / special.zeta(2, counts) ** 1.5, np.log(counts)))
    right, spans = np.stack([sharp, list(map(_log_gamma, events))], axis=2), np.sqrt(special.zeta(2, events))
    table = np.concatenate([-right[::-1, ::-1], np.tile(_SCORES[:, None], (1, 1, 2)), right])
    return np.r_[-np.array(skews)[::-1], 0.0, skews], np.r_[spans[::-1], 0.0, spans], table


def _placed(shapes: Floats) -> tuple[Floats, Floats]:
    """The table, and for each shape its fractional row there and the log-gamma's share."""
    (skews, spans, table), (skew, span) = _table(), np.nan_to_num(shapes).T
    row = np.minimum(np.interp(skew, skews, np.arange(len(skews))), len(skews) - 1 - 1e-9)
    share = np.minimum(np.interp(skew, skews, spans) / (span + 1e-100), 1.0)
    return table, np.column_stack([row, share**0.8])  # the power that matches exact posteriors of rare events


@kernel
def _bent(table: Floats, shape: float, share: float, score: float) -> tuple[float, float]:
    """x and dx/dz at a normal score z."""
    step = 2 * _REACH / (_POINTS - 1)
    place = (score + _REACH) / step
    row, column = int(shape), int(min(max(place, 0.0), _POINTS - 2.0))
    up, left, right = shape - row, 0.0, 0.0
    for family, weight in enumerate((1 - share, share)):
        left += weight * ((1 - up) * table[row, column, family] + up * table[row + 1, column, family])
        right += weight * ((1 - up) * table[row, column + 1, family] + up * table[row + 1, column + 1, family])
    return left + (place - column) * (right - left), (right - left) / step


@kernel
def _bend(table: Floats, shapes: Floats, scores: Floats) -> None:
    for k in range(scores.shape[0]):
        for i in range(scores.shape[1]):
            scores[k, i] = _bent(table, shapes[i, 0], shapes[i, 1], scores[k, i])[0]


def bend(scores: Floats, shapes: Floats) -> Floats:
    """Turn standard normal scores of shape (k, n) into standardised values, with one shape for each column."""
    bent = np.array(np.broadcast_to(scores, (len(scores), len(shapes))), order="C")
    if shapes[:, 0].any():
        _bend(*_placed(shapes), bent)
    return bent


@kernel
def _quantiles(
    table: Floats,
    shapes: Floats,
    weights: Floats,
    means: Floats,
    sds: Floats,
    score: float,
    out: Floats,
    first: int,
    stop: int,
) -> None:
    """Newton's method on the mixture's distribution function, kept within the components' own quantiles."""
    probability, scores = 0.5 * math.erfc(-score / math.sqrt(2.0)), np.empty(len(weights))
    for i in range(first, stop):
        standard = _bent(table, shapes[i, 0], shapes[i, 1], score)[0]
        low, high, mean, variance = math.inf, -math.inf, 0.0, 0.0
        for k in range(len(weights)):
            own = means[k, i] + sds[k, i] * standard
            low, high, mean, scores[k] = min(low, own), max(high, own), mean + weights[k] * means[k, i], score
        for k in range(len(weights)):
            variance += weights[k] * (sds[k, i] ** 2 + (means[k, i] - mean) ** 2)
        scale = math.sqrt(variance)
        x = min(max(mean + scale * standard, low), high)
        for _ in range(100):
            if not high - low > 1e-6 * scale:
                break
            miss, density = -probability, 1e-300
            for k in range(len(weights)):
                sd = max(sds[k, i], 1e-9 * (high - low))
                wanted, z, slope = (x - means[k, i]) / sd, scores[k], 1.0
                for _ in range(20):  # undo the bend
                    found, slope = _bent(table, shapes[i, 0], shapes[i, 1], z)
                    moved = min(max(z + (wanted - found) / slope, -7.0), 7.0)
                    settled, z = abs(moved - z) < 1e-3, moved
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
            elif abs(miss) < 1e-2 * min(probability, 1 - probability):
                break
        out[i] = x


def mixture_quantile(probability: float, weights: Floats, means: Floats, sds: Floats, shapes: Floats) -> Floats:
    """A quantile for each of n mixtures, whose components have means and sds of shape (M, n) and share a shape."""
    out = np.empty(len(shapes))
    means, sds = np.ascontiguousarray(means), np.ascontiguousarray(sds)
    of_rows = partial(_quantiles, *_placed(shapes), weights, means, sds, float(special.ndtri(probability)), out)
    halves(of_rows, len(out), 500.0 * means.size)
    return out

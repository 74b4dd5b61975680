"""The Matérn correlation, its spectrum, and kriging from a few neighbours, all at unit variance."""

from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from scipy import special
from scipy.spatial.distance import cdist

from nestlap.arrays import Floats, Ints
from nestlap.compiled import kernel
from nestlap.workers import halves

# White noise of 3e-5 sd at each site, without which a smooth field's correlations are singular in doubles.
NUGGET = 1e-9
_CELLS = 8192
_REACH = 50.0  # κ·distance, beyond which every correlation is below 1e-18


class Conditionals(NamedTuple):
    """Each target given its neighbours, with derivatives by log κ."""

    weights: Floats
    variance: Floats
    d_weights: Floats
    d_variance: Floats


@dataclass(frozen=True)
class Matern:
    """The Matérn correlation of smoothness ν, with κ = √(8ν) / range."""

    nu: float

    def kappa(self, range_: float) -> float:
        return float(np.sqrt(8 * self.nu) / range_)

    def correlation(self, distances: Floats, range_: float) -> tuple[Floats, Floats]:
        """The correlations at these distances, and their derivatives by log κ."""
        values, slopes = _look_up_all(_table(self.nu), self.kappa(range_) * distances.ravel())
        return values.reshape(distances.shape), slopes.reshape(distances.shape)

    def matrix(self, points: Floats, range_: float) -> tuple[Floats, Floats]:
        """The correlation matrix of distinct points, and its derivative by log κ."""
        values, slopes = self.correlation(cdist(points, points), range_)
        np.fill_diagonal(values, 1 + NUGGET)
        return values, slopes

    def conditionals(
        self, targets: Floats, points: Floats, neighbours: Ints, range_: float, *, derivatives: bool
    ) -> Conditionals:
        """Krige each target from its row of `neighbours`, which index `points` and are padded with −1."""
        kappa, (count, width) = self.kappa(range_), neighbours.shape
        scaled = [np.ascontiguousarray(kappa * each) for each in (targets, points)]
        sloped = count * derivatives
        found = Conditionals(np.zeros((count, width)), np.zeros(count), np.zeros((sloped, width)), np.zeros(sloped))
        halves(partial(_condition, _table(self.nu), *scaled, neighbours, *found), count, 30.0 * count * width**2)
        return found

    def spectrum(self, squared_frequency: Floats, dimensions: int, range_: float) -> tuple[Floats, Floats]:
        """The spectral density S, for which ∫ S dω = (2π)^dimensions, and the derivative of log S by log κ."""
        alpha, kappa = self.nu + dimensions / 2, self.kappa(range_)
        share = kappa**2 / (kappa**2 + squared_frequency)
        peak = (4 * np.pi / kappa**2) ** (dimensions / 2) * special.poch(self.nu, dimensions / 2)
        return peak * share**alpha, 2 * self.nu - 2 * alpha * share


@cache
def _table(nu: float) -> Floats:
    """Cubic pieces in √(κ·distance), where the correlation is smooth. They are within 1e-12 of the Bessel function."""
    root = np.linspace(0, np.sqrt(_REACH), _CELLS + 1)[1:]
    factor = 2 ** (1 - nu) / special.gamma(nu) * root ** (2 * nu)
    values = factor * special.kv(nu, root**2)
    slopes = -2 * root * root[0] * factor * special.kv(nu - 1, root**2)
    from scipy.interpolate import CubicHermiteSpline  # slow to import

    return CubicHermiteSpline(np.arange(_CELLS + 1), np.r_[1, values], np.r_[0, slopes]).c.T.copy()


@kernel
def _look_up(table: Floats, scaled_distance: float) -> tuple[float, float]:
    place = np.sqrt(scaled_distance * (_CELLS**2 / _REACH))
    if not place < _CELLS:
        return 0.0, 0.0
    cell = np.uint32(place)
    t = place - cell
    a, b, c = table[cell, 0], table[cell, 1], table[cell, 2]
    return ((a * t + b) * t + c) * t + table[cell, 3], 0.5 * place * ((3 * a * t + 2 * b) * t + c)


@kernel
def _look_up_all(table: Floats, scaled_distances: Floats) -> tuple[Floats, Floats]:
    values, slopes = np.empty(len(scaled_distances)), np.empty(len(scaled_distances))
    for i in range(len(scaled_distances)):
        values[i], slopes[i] = _look_up(table, scaled_distances[i])
    return values, slopes


@kernel
def _substitute_back(factor: Floats, vector: Floats, size: int) -> None:
    for i in range(size - 1, -1, -1):
        solved = vector[i] = vector[i] * factor[i, i]
        for j in range(i):
            vector[j] -= factor[i, j] * solved


@kernel
def _condition(
    table: Floats,
    targets: Floats,
    points: Floats,
    neighbours: Ints,
    weights: Floats,
    variance: Floats,
    d_weights: Floats,
    d_variance: Floats,
    first: int,
    stop: int,
) -> None:
    """One Cholesky factor a target, of its neighbours followed by itself, with reciprocals on the diagonal."""
    width = neighbours.shape[1]
    local = np.zeros((width + 1, 3))
    factor, slopes = np.zeros((width + 1, width + 1)), np.zeros((width + 1, width + 1))
    for target in range(first, stop):
        size = 0
        while size < width and neighbours[target, size] >= 0:
            for axis in range(points.shape[1]):
                local[size, axis] = points[neighbours[target, size], axis]
            size += 1
        for axis in range(points.shape[1]):
            local[size, axis] = targets[target, axis]

        for i in range(size + 1):
            for j in range(i):
                x, y, z = local[i, 0] - local[j, 0], local[i, 1] - local[j, 1], local[i, 2] - local[j, 2]
                factor[j, i], slopes[i, j] = _look_up(table, np.sqrt(x * x + y * y + z * z))
            factor[i, i] = 1 + NUGGET
        # The upper triangle holds what is left to eliminate, and the lower receives the factor.
        for j in range(size):
            pivot = factor[j, j] = 1 / np.sqrt(factor[j, j])
            for i in range(size, j, -1):
                multiplier = factor[i, j] = factor[j, i] = factor[j, i] * pivot
                for k in range(np.uint64(i), np.uint64(size + 1)):
                    factor[i, k] -= multiplier * factor[j, k]
        variance[target] = factor[size, size]
        b = weights[target]
        for i in range(size):
            b[i] = factor[size, i]
        _substitute_back(factor, b, size)
        if not len(d_variance):
            continue

        # With r = k′ − K′b, the derivatives are b′ = K⁻¹r and v′ = −bᵀ(k′ + r).
        r = d_weights[target]
        for i in range(size):
            total = slopes[size, i]
            for j in range(i):
                total -= slopes[i, j] * b[j]
                r[j] -= slopes[i, j] * b[i]
            r[i] = total
        for i in range(size):
            d_variance[target] -= b[i] * (slopes[size, i] + r[i])
        for i in range(size):
            total = r[i]
            for j in range(i):
                total -= factor[i, j] * r[j]
            r[i] = total * factor[i, i]
        _substitute_back(factor, r, size)

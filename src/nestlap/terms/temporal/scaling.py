"""The variances of random walks at unit precision, in linear time.

A walk tied to zero at its first node has a covariance K whose diagonal, and whose product with a
vector, are cumulative sums. Projecting out what the constraints remove gives the marginal variances
whose geometric mean scales the walk (Sørbye and Rue 2014).
"""

from collections.abc import Callable

import numpy as np

from nestlap.arrays import Floats


def first_order_variances(times: Floats, period: float | None) -> Floats:
    """Marginal variances of an RW1 that sums to zero, at times that start from zero."""
    gaps, closure = np.diff(times, prepend=0.0), 1 / (period or np.inf)

    def covariance_times(v: Floats) -> Floats:
        return np.cumsum(gaps * _sum_onwards(v)) - closure * (times @ v) * times

    return _projected(times - closure * times**2, covariance_times, [np.ones(len(times))])


def second_order_variances(times: Floats, masses: Floats, period: float | None) -> Floats:
    """Marginal variances of a constrained RW2, whose change of slope at each node has the variance `masses`."""
    gaps = np.diff(times)

    def integrate(bends: Floats) -> Floats:  # Σ_j bends_j (t_i − t_j)₊
        return np.append(0.0, np.cumsum(gaps * np.cumsum(bends)[:-1]))

    def integrate_back(v: Floats) -> Floats:  # its transpose
        return np.append(_sum_onwards(gaps * _sum_onwards(v)[1:]), 0.0)

    ones, first_moment = np.ones(len(times)), integrate(masses)
    diagonal = np.append(0.0, np.cumsum(gaps * (first_moment[:-1] + first_moment[1:])))
    if period is None:
        return _projected(diagonal, lambda v: integrate(masses * integrate_back(v)), [ones, times - times.mean()])

    # On a ring, the first slope brings the walk back to zero, and the changes of slope add up to zero.
    share, remaining = times / period, period - times

    def closed(bends: Floats) -> Floats:
        return integrate(bends) - share * (remaining @ bends)

    with_total = closed(masses)
    diagonal += share * (share * (masses @ remaining**2) - 2 * integrate(masses * remaining)) - with_total**2 / period

    def covariance_times(v: Floats) -> Floats:
        return closed(masses * (integrate_back(v) - remaining * (share @ v))) - with_total * (with_total @ v) / period

    return _projected(diagonal, covariance_times, [ones])


def _sum_onwards(v: Floats) -> Floats:
    return np.cumsum(v[::-1])[::-1]


def _projected(diagonal: Floats, covariance_times: Callable[[Floats], Floats], removed: list[Floats]) -> Floats:
    """diag(P K P), where P projects out some orthogonal directions."""
    basis = np.array([direction / np.linalg.norm(direction) for direction in removed])
    images = np.array([covariance_times(direction) for direction in basis])
    return diagonal + (basis * (basis @ images.T @ basis - 2 * images)).sum(axis=0)

"""The posterior variance of the field, given the coefficients.

A knot whose prior keeps the share ρ (`local_shrinkage`) inherits the variance v of the broader layers as
ρ²v, and adds ρ times its own prior variance. That is exact on a tree. Splines overlap, so a window's
information counts for less than it would there, by one factor that simulated errors determine.
"""

from typing import NamedTuple

import numpy as np

from nestlap.arrays import Floats
from nestlap.multiscale.lattice import Lattice
from nestlap.multiscale.smoother import Smoother, local_shrinkage

_SQUARES = 11 / 20  # the mean, along one axis, of the sum of the squared splines at a point


class FieldVariance(NamedTuple):
    """The variance at the sites, and the splines of how far the data reduce it below the prior's anywhere."""

    at_sites: Floats
    reduction: Floats


def point_variances(knot_variances: Floats, dimensions: int) -> Floats:
    """The prior variance of each layer at a point."""
    return knot_variances * _SQUARES**dimensions


def field_variance(smoother: Smoother, errors: Floats, dimensions: int) -> FieldVariance:
    """The variance under which simulated errors of the field, a column for each draw, have a mean square of one."""
    lattice, observed = smoother.lattice, smoother.weights > 0
    squares = np.einsum("ij,ij->i", errors, errors)[observed] / errors.shape[1]
    prior = point_variances(smoother.variances, dimensions)

    odds = [
        variance * information
        for variance, information in zip(
            smoother.variances, local_shrinkage(lattice, smoother.variances, smoother.weights)[0], strict=True
        )
    ]

    def variance_at(log_factor: float) -> FieldVariance:
        return _inherit(lattice, prior, [1 / (1 + np.exp(log_factor) * each) for each in odds])

    def excess(log_factor: float) -> float:
        return float(np.log(np.mean(squares / variance_at(log_factor).at_sites[observed])))

    # The excess is close to linear in the log of the factor, so two secant steps find its root.
    factors = [-2.0, 0.0]
    excesses = [excess(factor) for factor in factors]
    for _ in range(1):
        slope = max((excesses[-1] - excesses[-2]) / (factors[-1] - factors[-2]), 0.05)
        factors.append(float(np.clip(factors[-1] - excesses[-1] / slope, -4, 2)))
    return variance_at(factors[-1])


def _inherit(lattice: Lattice, prior: Floats, kept: list[Floats]) -> FieldVariance:
    variance, reductions = np.zeros(len(kept[0])), []
    for level, share in enumerate(kept):
        after = share * (share * variance + prior[level])
        reductions.append(variance + prior[level] - after)
        variance = lattice.down(level, after)
    return FieldVariance(variance, np.concatenate(reductions))

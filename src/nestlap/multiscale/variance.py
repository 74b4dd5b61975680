"""The posterior variance of the layers' sum, given the coefficients.

A knot whose prior keeps the share ρ of its precision inherits the variance v of the broader layers as
ρ²v, and adds ρ times its own prior variance. That is exact on a tree. Splines overlap, so here it gives
only the variance's shape. Its size comes from draws of the error under the fitted model.
"""

from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from nestlap.arrays import Floats
from nestlap.multiscale.lattice import MEAN_SQUARES, basis, sum_of_squares
from nestlap.multiscale.smoother import Smoother

_TRIAL_POINTS = 4000


class Shape(NamedTuple):
    """The variance at the sites, and the knots of a spline for how far it lies below the prior's anywhere."""

    at_sites: Floats
    reduction: Floats


def mean_squares(draws: Floats) -> Floats:
    """The mean square of each row."""
    return np.einsum("ij,ij->i", draws, draws) / draws.shape[1]


def variance_shape(smoother: Smoother, errors: Floats) -> Shape:
    """The recursion, with the information discounted so that it matches draws of the error at the sites."""
    squares = mean_squares(errors)

    def excess(log_discount: float) -> float:
        variance = _inherit(smoother, np.exp(log_discount)).at_sites
        weights = smoother.weights / (1 + smoother.weights * variance)  # so that a site counts once at most
        return float(np.log(weights @ squares / (weights @ variance)))

    # The excess is close to linear in the log of the discount, so one secant step finds its root.
    low, high = excess(-2.0), excess(0.0)
    return _inherit(smoother, np.exp(np.clip(-2 * high / max(high - low, 0.1), -4, 2)))


def calibration(smoother: Smoother, shape: Shape, errors: Floats, rng: np.random.Generator) -> Floats:
    """The curve for `calibrated` that best matches draws of the knots' errors, between the sites and beyond them."""
    lattice, prior = smoother.lattice, MEAN_SQUARES * smoother.variances.sum()
    # Steps from the sites are of every length that the layers have, and mostly short.
    lengths = 2.0 ** (-len(lattice.layers) * np.sqrt(rng.random((_TRIAL_POINTS, 1))))
    points = rng.choice(lattice.sites, _TRIAL_POINTS) + lengths * rng.standard_normal((_TRIAL_POINTS, 2))
    columns = np.column_stack([shape.reduction, errors])
    total, untouched = np.zeros((_TRIAL_POINTS, columns.shape[1])), np.zeros(_TRIAL_POINTS)
    for level, (knots, layer) in enumerate(zip(lattice.knots, lattice.layers, strict=True)):
        splines = basis(points, level, knots)
        total += splines @ columns[layer]
        # Knots that no site meets keep their prior.
        untouched += smoother.variances[level] * (sum_of_squares(points, level) - splines.power(2).sum(axis=1))
    shares, squares = 1 - total[:, 0] / prior, (mean_squares(total[:, 1:]) + untouched) / prior

    def loss(curve: Floats) -> float:
        fitted = calibrated(shares, curve)
        return float(np.mean(np.log(fitted) + squares / fitted))

    return optimize.minimize(loss, [0.0, 1.0], method="L-BFGS-B", bounds=[(-5, 5), (0.3, 2)]).x


def calibrated(shares: Floats, curve: Floats) -> Floats:
    """Shares of the prior variance, moved by a straight line on the logit scale."""
    return special.expit(curve[0] + curve[1] * special.logit(np.clip(shares, 1e-15, 1)))


def _inherit(smoother: Smoother, discount: float) -> Shape:
    variance: Floats | float = 0.0
    reductions = []
    for level, (prior, information) in enumerate(zip(smoother.variances, smoother.information, strict=True)):
        kept = 1 / (1 + discount * prior * information)
        after = kept * (kept * variance + MEAN_SQUARES * prior)
        reductions.append(variance + MEAN_SQUARES * prior - after)
        variance = smoother.lattice.down(level, after)
    return Shape(np.asarray(variance), np.concatenate(reductions))

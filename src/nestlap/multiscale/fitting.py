"""The fit from end to end: choose the layers on a hold-out, refit on everything, and work out the uncertainty."""

from typing import TYPE_CHECKING

import numpy as np

from nestlap.arrays import Floats
from nestlap.errors import ModelError
from nestlap.likelihood import Likelihood
from nestlap.limits import require_memory
from nestlap.multiscale.estimation import Estimate
from nestlap.multiscale.field import MultiscaleFit
from nestlap.multiscale.lattice import Lattice, bounding_square, site_keys, site_points
from nestlap.multiscale.spectrum import next_variance
from nestlap.multiscale.variance import calibrated, calibration, variance_shape
from nestlap.multiscale.working import Data

if TYPE_CHECKING:
    from nestlap.linalg import Design

_FEWEST_SITES = 8
_WORTHWHILE = 0.05  # the share of the squared error in η that a further layer must promise to remove


def fit_multiscale(
    points: Floats,
    design: "Design | Floats",
    offset: Floats,
    likelihood: Likelihood,
    *,
    precision: Floats | None = None,
    scale: float = 1.0,
    seed: int | np.random.Generator = 0,
) -> MultiscaleFit:
    """Fit η = offset + Xβ + f(s), where f is a sum of layers from broad to narrow.

    Parameters
    ----------
    points : ndarray of shape (n, 2)
        Each row's site, in planar coordinates.
    design : Design or ndarray of shape (n, p)
        The fixed effects' columns X.
    offset : ndarray of shape (n,)
    likelihood : Likelihood
        Its parameters must be positive, as dispersions are. Those that are not fixed are estimated.
    precision : ndarray of shape (p, p), optional
        Of a normal prior on β with mean zero. The default is a flat prior.
    scale : float
        The scale of the predictor, which is the prior mean of the field's sd.
    seed : int or Generator
        Chooses the hold-out and the simulated data behind the variances.

    Returns
    -------
    MultiscaleFit
    """
    rows, p = design.shape
    corner, side = bounding_square(points)
    sites, site = np.unique(site_keys((points - corner) / side), return_inverse=True)
    if len(sites) < _FEWEST_SITES:
        raise ModelError(
            f"cf needs at least {_FEWEST_SITES} distinct sites to choose its scales, and these data have "
            f"{len(sites)}. Use gp, or a grouped term such as (1 | site)."
        )
    require_memory(
        8 * (rows * (5 * p + 20) + len(sites) * (15 * p + 150)),
        f"A coarse-to-fine fit with {len(sites):,} sites and {p:,} coefficients",
        "Use fewer fixed effects, or merge sites that lie close together.",
    )
    data = Data(len(sites), site, design @ np.eye(p), offset, likelihood).take(np.argsort(site, kind="stable"))
    rng = np.random.default_rng(seed)
    held_out = (rng.permutation(len(sites)) < len(sites) // 4)[data.site]
    # The search starts at a knot for every site or two in a small problem, and for every 25 in a million.
    lattice = Lattice(site_points(sites), least_knots=40 * np.sqrt(len(sites)))
    estimate = Estimate(lattice, data, np.zeros((p, p)) if precision is None else precision, scale, rng)
    validation = _choose_layers(estimate, data.take(np.flatnonzero(~held_out)), data.take(np.flatnonzero(held_out)))
    converged = estimate.converge(data, tolerance=0.05)

    covariance, slopes = _coefficient_uncertainty(estimate)
    errors = estimate.errors()
    errors = errors[p:] - slopes @ errors[:p]  # given the coefficients
    shape = variance_shape(estimate.smoother, lattice.field(errors))
    curve = calibration(estimate.smoother, shape, errors, rng)

    # A site's effect is the share 1 − kept of the residual that the coefficients and the layers leave there.
    kept, prior, local = estimate.working.kept, estimate.spectrum.sum(), _local_variance(estimate)
    site_slopes = (kept - 1)[:, None] * (estimate.working.design + lattice.field(slopes))
    site_reduction = prior * calibrated(shape.at_sites / prior, curve) - kept**2 * shape.at_sites + (1 - kept) * local
    knots = estimate.effects[p:]
    return MultiscaleFit(
        coefficients=estimate.effects[:p].copy(),
        covariance=covariance,
        family_values=estimate.values,
        bandwidths=side / 2.0 ** np.arange(len(lattice.layers)),
        variances=np.r_[estimate.spectrum, local],
        spreads=np.var(lattice.separately(knots), axis=1),
        validation=validation,
        converged=converged,
        corner=corner,
        starts=np.cumsum([0, *map(len, lattice.knots), len(sites)]),
        keys=np.concatenate([*lattice.knots, sites]),
        values=np.concatenate(
            [
                np.column_stack([knots, shape.reduction, slopes]),
                np.column_stack([estimate.site_effects, site_reduction, site_slopes]),
            ]
        ),
        calibration=curve,
    )


def _choose_layers(estimate: Estimate, training: Data, validation: Data) -> Floats:
    """Add layers while the validation deviance falls clearly and at a rate that promises more, and return its curve."""
    while True:
        estimate.converge(training, tolerance=1.0)
        values, likelihood = estimate.values, validation.likelihood
        eta = validation.offset + validation.design @ estimate.effects[: estimate.p]
        kernels = [likelihood.kernel(eta, values)]
        for layer in estimate.lattice.separately(estimate.effects[estimate.p :]):
            eta = eta + layer[validation.site]
            kernels.append(likelihood.kernel(eta, values))
        curve = -2 * (np.sum(kernels, axis=1) + likelihood.constant(values).sum())
        before, last = -np.diff(curve)[-2:]
        error = 2 * np.linalg.norm(np.bincount(validation.site, kernels[-1] - kernels[-2]))
        # Errors in η cost the hold-out about a third of the fit's degrees of freedom in deviance.
        worthwhile = _WORTHWHILE * estimate.freedom / 3
        if last <= 2 * error or last**2 / max(before, last) < worthwhile or not estimate.lattice.can_deepen:
            return curve
        estimate.deepen()


def _coefficient_uncertainty(estimate: Estimate) -> tuple[Floats, Floats]:
    """The covariance of β, and the derivatives by β of the knots' conditional means."""
    p, smoother = estimate.p, estimate.smoother
    unit = np.eye(len(estimate.effects), p)
    start = smoother.approximate(unit)
    columns = smoother.solve(unit, start, 1e-6 * start.diagonal())
    return (columns[:p] + columns[:p].T) / 2, columns[p:] @ np.linalg.inv(columns[:p])


def _local_variance(estimate: Estimate) -> float:
    """The field's variance below the narrowest layer.

    Without site effects it lies hidden in the family's noise. It is then extrapolated from the layers,
    and held below that noise.
    """
    if estimate.site_variance:
        return estimate.site_variance
    return 1 / (1 / next_variance(estimate.spectrum) + float(np.median(estimate.working.weights)))

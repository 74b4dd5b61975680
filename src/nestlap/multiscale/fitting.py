"""The fit from end to end: choose the layers on a hold-out, refit on everything, and work out the uncertainty."""

import numpy as np

from nestlap.arrays import Floats
from nestlap.errors import ModelError
from nestlap.likelihood import Likelihood
from nestlap.limits import require_memory
from nestlap.multiscale.estimation import Data, Estimate
from nestlap.multiscale.field import MultiscaleFit
from nestlap.multiscale.lattice import Lattice, bounding_cube, site_keys, site_points
from nestlap.multiscale.variance import field_variance, point_variances

_FEWEST_SITES = 8


def fit_multiscale(
    points: Floats,
    design: Floats,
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
    points : ndarray of shape (n, 2) or (n, 3)
        Each row's site. Three dimensions are for points on a sphere.
    design : ndarray of shape (n, p)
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
    corner, side = bounding_cube(points)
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
    data = Data(site, design, offset, likelihood).take(np.argsort(site, kind="stable"))
    rng = np.random.default_rng(seed)
    held_out = (rng.permutation(len(sites)) < len(sites) // 4)[data.site]
    lattice = Lattice(site_points(sites, points.shape[1]), max(len(sites) / DIV, min(len(sites), 256)))
    estimate = Estimate(lattice, data, np.zeros((p, p)) if precision is None else precision, scale, rng)
    validation = _choose_layers(estimate, data.take(np.flatnonzero(~held_out)), data.take(np.flatnonzero(held_out)))
    converged = estimate.converge(data, tolerance=0.05)

    covariance, at_knots, at_sites = _uncertainty(estimate)
    layers = point_variances(estimate.variances, points.shape[1])
    knots = estimate.effects[p:]
    return MultiscaleFit(
        coefficients=estimate.effects[:p].copy(),
        covariance=covariance,
        family_values=estimate.values,
        bandwidths=side / 2.0 ** np.arange(len(layers)),
        variances=np.r_[layers, estimate.site_variance],
        spreads=np.array([*(layer.var() for layer in _layers(lattice, knots)), estimate.site_effects.var()]),
        validation=validation,
        converged=converged,
        corner=corner,
        starts=np.cumsum([0, *map(len, lattice.knots), len(sites)]),
        keys=np.concatenate([*lattice.knots, sites]),
        values=np.concatenate([np.column_stack([knots, at_knots]), np.column_stack([estimate.site_effects, at_sites])]),
    )


DIV = 16


def _choose_layers(estimate: Estimate, training: Data, validation: Data) -> Floats:
    """Add layers while the last one clearly lowers the validation deviance, and return the curve of that."""
    while True:
        estimate.converge(training, tolerance=1.0)
        values, likelihood = estimate.values, validation.likelihood
        eta = validation.offset + validation.design @ estimate.effects[: estimate.p]
        kernels = [likelihood.kernel(eta, values)]
        for layer in _layers(estimate.lattice, estimate.effects[estimate.p :]):
            eta = eta + layer[validation.site]
            kernels.append(likelihood.kernel(eta, values))
        gains = np.bincount(validation.site, kernels[-1] - kernels[-2])
        if gains.sum() <= 2 * np.linalg.norm(gains) or not estimate.lattice.can_deepen:
            return -2 * (np.sum(kernels, axis=1) + likelihood.constant(values).sum())
        estimate.deepen()


def _layers(lattice: Lattice, knots: Floats) -> list[Floats]:
    """Each layer at the sites."""
    return [lattice.field(knots * lattice.per_knot(chosen)) for chosen in np.eye(len(lattice.layers))]


def _uncertainty(estimate: Estimate) -> tuple[Floats, Floats, Floats]:
    """The covariance of β, and for knots and for sites the reduction in variance and the derivatives by β."""
    p, (smoother, kept, *_) = estimate.p, estimate.working
    unit = np.eye(len(estimate.effects), p)
    start = smoother.approximate(unit)
    columns = smoother.solve(unit, start, 1e-6 * start.diagonal())
    covariance = (columns[:p] + columns[:p].T) / 2
    slopes = np.linalg.solve(columns[:p].T, columns[p:].T).T

    errors, lattice = estimate.errors(), estimate.lattice
    variance = field_variance(smoother, lattice.field(errors[p:] - slopes @ errors[:p]), lattice.sites.shape[1])
    # A site's effect is the share 1 − kept of the residual that the coefficients and the layers leave there.
    site_reduction = (1 - kept**2) * variance.at_sites + (1 - kept) * estimate.site_variance
    site_slopes = (kept - 1)[:, None] * (smoother.design + lattice.field(slopes))
    return covariance, np.column_stack([variance.reduction, slopes]), np.column_stack([site_reduction, site_slopes])

"""Newton's method for the mode of the nodes, and Laplace's approximation there with its exact gradient."""

from typing import NamedTuple

import numpy as np

from nestlap.arrays import Floats
from nestlap.inference.approximation import Approximation, Sites, Unsettled
from nestlap.inference.covariance import Covariance
from nestlap.inference.problem import Prior
from nestlap.linalg import NotPositiveDefinite

_MOST_STEPS = 200


class _Iterate(NamedTuple):
    x: Floats
    eta: Floats
    height: float  # ℓ − ½ xᵀQx + tiltᵀx
    slope: Floats
    second: Floats
    gradient: Floats


def _iterate(prior: Prior, x: Floats, tilt: Floats) -> _Iterate:
    problem = prior.problem
    eta, pull = problem.predictor(x), prior.times(x)
    kernel, slope, second = problem.derivatives(eta, prior.family_values, 2)
    height = kernel.sum() + x @ (tilt - 0.5 * pull)
    return _Iterate(x, eta, height, slope, second, problem.design.transpose_times(slope) + tilt - pull)


def _factorise(prior: Prior, second: Floats) -> tuple[Floats, Covariance]:
    """W and (Q + AᵀWA)⁻¹. Where the likelihood is not concave enough for that, |W| still gives a step uphill."""
    try:
        return -second, prior.covariance(-second)
    except NotPositiveDefinite:
        return np.abs(second), prior.covariance(np.abs(second))


def _climb(prior: Prior, here: _Iterate, step: Floats, tilt: Floats) -> _Iterate:
    """The first of the step, its half, its quarter and so on that does not descend."""
    for _ in range(60):
        there = _iterate(prior, here.x + step, tilt)
        if there.height >= here.height - 1e-9 * (1 + abs(here.height)):
            return there
        step = 0.5 * step
    raise Unsettled


def _newton(
    prior: Prior, here: _Iterate, tilt: Floats, stale: Covariance | None, tolerance: float
) -> tuple[_Iterate, Floats, Covariance, Floats]:
    """The last iterate, W and the covariance there, and the small step that is left."""
    problem, gain = prior.problem, np.inf
    # An old factor serves while it shrinks the gain quickly, and for longer where a new one is dear.
    worthwhile = 0.3 if problem.structure.flops > 0.7 * problem.work else 0.01
    for _ in range(_MOST_STEPS):
        if stale is not None:
            step = stale.solve(here.gradient)
            previous, gain = gain, float(step @ here.gradient)
        if stale is None or not 0.1 * tolerance < gain < worthwhile * previous:
            curvature, stale = _factorise(prior, here.second)
            step = stale.solve(here.gradient)
            gain = float(step @ here.gradient)
            if gain < tolerance:
                return here, curvature, stale, step
        here = _climb(prior, here, step, tilt)
    raise Unsettled


def _least_squares(prior: Prior, eta: Floats) -> tuple[Floats, Floats, Covariance]:
    """One step of iterated least squares from a predictor: the nodes, W and the covariance."""
    problem = prior.problem
    _, slope, second = problem.derivatives(eta, prior.family_values, 2)
    curvature, covariance = _factorise(prior, second)
    x = covariance.solve(problem.design.transpose_times(slope + curvature * (eta - problem.offset)))
    return x, curvature, covariance


def _mode(
    prior: Prior, tilt: Floats, start: Floats | None, stale: Covariance | None, tolerance: float
) -> tuple[_Iterate, Floats, Covariance, Floats]:
    problem = prior.problem
    if problem.likelihood.quadratic:
        x, curvature, covariance = _least_squares(prior, problem.offset)
        here = _iterate(prior, x, tilt)
        return here, curvature, covariance, covariance.solve(here.gradient)  # refines a badly conditioned solve
    here, stale = _cold_start(prior, tilt) if start is None else (_iterate(prior, start, tilt), stale)
    return _newton(prior, here, tilt, stale, tolerance)


def _cold_start(prior: Prior, tilt: Floats) -> tuple[_Iterate, Covariance | None]:
    """A step of least squares or, where an outlier or a wild offset has thrown that, the best of a few levels."""
    problem, working = prior.problem, prior.problem.likelihood.start()
    start, curvature, covariance = _least_squares(prior, working)
    here, levels = _iterate(prior, start, tilt), [np.zeros(problem.size)]
    if np.ptp(problem.offset) > 50:
        unit = covariance.solve(problem.design.transpose_times(curvature))  # raises every row by about 1
        gaps = working - problem.offset
        levels += [gaps.min() * unit, gaps.max() * unit]
    level = max((_iterate(prior, x, tilt) for x in levels), key=lambda each: each.height)
    return (here, covariance) if here.height > level.height else (level, None)


def laplace(
    prior: Prior,
    start: Floats | None = None,
    stale: Covariance | None = None,
    tilt: Floats | None = None,
    tolerance: float = 1e-6,
) -> Approximation:
    """Laplace's approximation over every node that is not maximised.

    Parameters
    ----------
    prior : Prior
    start, stale : optional
        The mode and the covariance at nearby hyperparameters.
    tilt : ndarray, optional
        A linear term that moves the maximised nodes away from the joint mode. The derivative of the
        result by it is ``mean - centre``.
    tolerance : float
        The squared length, in posterior sds, of a step that ends the iteration.
    """
    problem, likelihood = prior.problem, prior.problem.likelihood
    tilt = np.zeros(problem.size) if tilt is None else tilt
    here, curvature, joint, step = _mode(prior, tilt, start, stale, tolerance)
    covariance = joint
    if problem.maximised.size:
        explained, log_det = joint.explained_by(problem.maximised)
        covariance = joint.plus(explained, -1.0, log_det)
    covariances, centre = prior.covariances(covariance), here.x + step

    if likelihood.quadratic:
        skew, pull, shift = np.zeros(0), np.zeros(problem.size), np.zeros(problem.size)
        d_density, _, d_second = likelihood.parameter_derivatives(here.eta, prior.family_values, 2)
        # Σ W var(η) = tr(Σ(H − Q)), which needs no variance of any row.
        free = problem.size - problem.constraints.shape[1] - problem.maximised.size
        fitted = free - (covariances * problem.multiplicity) @ prior.entries
        family_score = d_density.sum(axis=1) + 0.5 * fitted * d_second[:, 0] / curvature[0]
    else:
        eta = problem.predictor(centre)
        skew = problem.derivatives(eta, prior.family_values, 3)[3]
        variances = covariance.variances(problem.design, fitted=True)
        pull = problem.design.transpose_times(0.5 * skew * variances) - tilt  # the result's slope in x
        shift, family_score = joint.solve(pull), np.zeros(0)
        if likelihood.parameters:
            d_density, d_slope, d_second = likelihood.parameter_derivatives(eta, prior.family_values, 2)
            family_score = d_density.sum(axis=1) + 0.5 * d_second @ variances + d_slope @ (problem.design @ shift)

    height = here.height - tilt @ here.x + step @ (0.5 * here.gradient + pull)  # with the step that is left
    log_evidence = height + likelihood.constant(prior.family_values).sum() + 0.5 * (prior.log_det - covariance.log_det)
    gradient = np.concatenate([prior.score(covariances, centre, shift), family_score])
    sites = Sites.through(here.eta, here.slope, curvature)
    joint.factor.forget_inverse()
    return Approximation(prior, float(log_evidence), gradient, centre, centre + shift, sites, joint, skew)


def average_information(approximation: Approximation) -> Floats:
    """An estimate of the curvature of −log p(y | θ) in the hyperparameters' values, from one more factorisation.

    For the working response, with covariance V, it is ½ hᵀV⁻¹h, where h = V′V⁻¹y (Gilmour, Thompson
    and Cullis 1995). A family that is not quadratic adds the outer product of its rows' scores.
    """
    prior, curvature = approximation.prior, approximation.sites.curvature
    problem, latent = prior.problem, slice(prior.problem.family_values.start)
    information = np.zeros((len(prior.values),) * 2)
    working = np.zeros((len(curvature), 0))
    if latent.stop:
        working = problem.design @ prior.covariance().solve(prior.forces(approximation.centre).T)
    if problem.likelihood.parameters:
        eta = problem.predictor(approximation.centre)
        d_density, d_slope, _ = problem.likelihood.parameter_derivatives(eta, prior.family_values, 2)
        if problem.likelihood.quadratic:
            working, latent = np.hstack([working, (d_slope / curvature).T]), slice(None)
        else:
            information[problem.family_values, problem.family_values] = d_density @ d_density.T
    if working.size:
        projected, products = np.empty((working.shape[1], problem.size)), np.empty((working.shape[1],) * 2)
        for i, column in enumerate(working.T):
            weighted = curvature * column
            projected[i], products[i] = problem.design.transpose_times(weighted), weighted @ working
        information[latent, latent] = 0.5 * (products - projected @ approximation.covariance.solve(projected.T))
    return information

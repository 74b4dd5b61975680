"""Parallel expectation propagation, on the factorisation that Laplace's method uses."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from nestlap.arrays import Floats
from nestlap.inference.approximation import Approximation, Sites, Unsettled
from nestlap.inference.covariance import Covariance
from nestlap.inference.problem import Prior
from nestlap.inference.quadrature import Tilted, tilted
from nestlap.linalg import NotPositiveDefinite

_MOST_SWEEPS, _LEAST_DAMPING = 200, 1e-3


class Gaussian(NamedTuple):
    """The Gaussian that a set of sites gives, with each row's mean and sd."""

    sites: Sites
    covariance: Covariance
    centre: Floats
    eta: Floats
    sd: Floats


def _gaussian(prior: Prior, sites: Sites) -> Gaussian:
    """The prior times the sites."""
    problem, covariance = prior.problem, prior.covariance(sites.curvature)
    centre = covariance.solve(problem.design.transpose_times(sites.slope(problem.offset)))
    least = 1e-6 * problem.likelihood.width(prior.family_values)
    sd = np.maximum(np.sqrt(covariance.variances(problem.design, fitted=True)), least)
    return Gaussian(sites, covariance, centre, problem.predictor(centre), sd)


def _moved(
    prior: Prior, here: Gaussian, d_slope: Floats, d_curvature: Floats, damping: float
) -> tuple[Gaussian, float]:
    """Move the sites as far as keeps every cavity proper and every marginal near where its moments were taken."""
    while damping > _LEAST_DAMPING:
        change = Sites.through(here.eta, damping * d_slope, damping * d_curvature)
        sites, excess = Sites(here.sites.linear + change.linear, here.sites.curvature + change.curvature), 1.0
        with suppress(NotPositiveDefinite):
            there = _gaussian(prior, sites)
            excess = max(np.abs((there.eta - here.eta) / here.sd).max(), 3 * np.abs(np.log(there.sd / here.sd)).max())
            if excess < 1 and np.max(sites.curvature * there.sd**2) < 1 + 1e-6:
                return there, damping
        damping *= np.clip(0.7 / excess, 0.2, 0.6)
    raise Unsettled


class Propagated(NamedTuple):
    """EP's approximation, with the Gaussian and tilted moments of its last sweep."""

    approximation: Approximation
    gaussian: Gaussian
    tilted: Tilted


def propagate(prior: Prior, sites: Sites, tolerance: float = 1e-3) -> Propagated:
    """Match every row's marginal to its tilted mean and variance.

    It stops when the next sweep would move the Gaussian by a squared length of `tolerance`, in its own sds.
    Where the likelihood is not log-concave, sites may curve upwards. If that will not settle, they are held
    flat, and those rows match their means alone.
    """
    try:
        return _sweep(prior, sites, tolerance, -np.inf)
    except (Unsettled, NotPositiveDefinite):
        problem = prior.problem
        eta = problem.likelihood.start()
        _, slope, second = problem.likelihood.derivatives(eta, prior.family_values, 2)
        return _sweep(prior, Sites.through(eta, slope, np.abs(second)), tolerance, 0.0)


def _sweep(prior: Prior, sites: Sites, tolerance: float, least_curvature: float) -> Propagated:
    problem, likelihood, values = prior.problem, prior.problem.likelihood, prior.family_values
    here, damping, last = _gaussian(prior, sites), 1.0, None
    for _ in range(_MOST_SWEEPS):
        slope, curvature = here.sites.slope(here.eta), here.sites.curvature
        moments = tilted(likelihood, values, here.eta, here.sd, slope, curvature)
        excess = np.maximum(1 / moments.variance - 1, (least_curvature - curvature) * here.sd**2)
        d_slope, d_curvature = moments.mean * (1 + excess) / here.sd, excess / here.sd**2
        force = problem.design.transpose_times(d_slope)
        shift = here.covariance.solve(force)
        # Rows that each hold a small share of their precision move it together.
        miss = np.array([moments.mean, excess]) / np.sqrt(np.maximum(curvature * here.sd**2, 0.01))
        if shift @ force + 0.5 * miss[1] @ miss[1] < tolerance:
            break
        here.covariance.factor.forget_inverse()
        if last is not None:  # Aitken's relaxation, which damps an oscillation as much as it needs
            change = last - miss
            relaxed = damping * np.vdot(last, change) / (np.vdot(change, change) + 1e-300)
            damping = min(relaxed if relaxed > 0 else damping, 3 * damping, 1.0)
        elif np.abs(miss).max() > 0.5:
            damping = 0.7
        (here, damping), last = _moved(prior, here, d_slope, d_curvature, damping), miss
    else:
        raise Unsettled

    if likelihood.parameters:
        moments = tilted(likelihood, values, here.eta, here.sd, slope, curvature, score=True)
    height = moments.log_mass.sum() + likelihood.constant(values).sum() - 0.5 * here.centre @ prior.times(here.centre)
    log_evidence = float(height + 0.5 * (prior.log_det - here.covariance.log_det))
    # The evidence is stationary in the sites, so its gradient has no implicit term.
    score = prior.score(prior.covariances(here.covariance), here.centre, shift)
    gradient, skew = np.concatenate([score, moments.score.sum(axis=1)]), moments.third / here.sd**3
    here.covariance.factor.forget_inverse()
    found = Approximation(
        prior, log_evidence, gradient, here.centre, here.centre + shift, here.sites, here.covariance, skew
    )
    return Propagated(found, here, moments)

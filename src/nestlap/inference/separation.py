"""Correct expectation propagation along combinations of coefficients that the data bound on one side only."""

import numpy as np

from nestlap.arrays import Floats
from nestlap.inference.correction import Correction
from nestlap.inference.covariance import inverse_root
from nestlap.inference.propagation import Propagated
from nestlap.inference.quadrature import tilted

_MOST_DIRECTIONS = 200
_WIDE = 0.12  # the variance, in squared widths of the likelihood, that makes a direction far from Gaussian


class SeparationCorrector:
    """Integrates Π ε_i along each direction in which the fixed effects leave some predictor wide open.

    Given the position on that line the rows are taken as independent, which is exact for a level
    of a factor with only zeros.
    """

    def __init__(self, propagated: Propagated) -> None:
        here, prior = propagated.gaussian, propagated.approximation.prior
        problem, wide = prior.problem, _WIDE * prior.problem.likelihood.width(prior.family_values) ** 2
        rows = np.flatnonzero(here.sd**2 > wide)
        directions: list[Floats] = []
        self.functionals = np.zeros((problem.size, 0))
        if rows.size and problem.fixed.size:
            explained, _ = here.covariance.explained_by(problem.fixed)
            loadings = problem.design.take(rows) @ explained
            # Where the latent terms hold most of a row's variance, they smooth the coefficients' posterior.
            least = np.maximum(wide, 0.25 * here.sd[rows] ** 2)
            while (
                len(directions) < _MOST_DIRECTIONS and (open_ := (variances := (loadings**2).sum(axis=1)) > least).any()
            ):
                loadings, least, variances = loadings[open_], least[open_], variances[open_]
                directions.append(loadings[variances.argmax()] / np.sqrt(variances.max()))
                loadings -= np.outer(loadings @ directions[-1], directions[-1])
        if directions:
            self.functionals = np.zeros((problem.size, len(directions)))
            self.functionals[problem.fixed] = np.linalg.solve(explained[problem.fixed].T, np.transpose(directions))
        self.count = len(directions)

    def __call__(self, propagated: Propagated, change: Correction) -> None:
        lines = propagated.gaussian.covariance.solve(self.functionals)
        for line in (lines @ inverse_root(self.functionals.T @ lines)[0]).T:
            _correct(np.ascontiguousarray(line), propagated, change)


def _correct(line: Floats, propagated: Propagated, change: Correction) -> None:
    """Along x = centre + line · z, where z is standard normal under EP's Gaussian."""
    here, prior = propagated.gaussian, propagated.approximation.prior
    problem, values = prior.problem, prior.family_values
    loading = problem.design @ line
    rows = np.flatnonzero(np.abs(loading) > 0.1 * here.sd)
    if not here.sites.curvature[rows].any():
        return
    loading, variance, curvature = loading[rows], here.sd[rows] ** 2, here.sites.curvature[rows]
    slope, sd = here.sites.slope(here.eta)[rows], np.sqrt(np.maximum(variance - loading**2, 1e-6 * variance))
    z = np.linspace(-9, 9, int(np.clip(24 * np.abs(loading).max() / problem.likelihood.width(values), 31, 241)))

    delta, repeated = np.outer(z, loading), np.tile(np.arange(len(rows)), len(z))
    slopes = slope - curvature * delta
    given = tilted(
        problem.likelihood.take(rows[repeated]),
        values,
        (here.eta[rows] + delta).ravel(),
        sd[repeated],
        slopes.ravel(),
        curvature[repeated],
    )
    log_ratio = given.log_mass.reshape(delta.shape) - 0.5 * (slope + slopes) * delta - propagated.tilted.log_mass[rows]
    log_density = log_ratio.sum(axis=1) - 0.5 * z**2
    density = np.exp(log_density - log_density.max())
    change.log_mass += log_density.max() + np.log(density.sum() / np.exp(-0.5 * z**2).sum())
    density /= density.sum()
    mean = density @ z
    spread, third = density @ (z - mean) ** 2, density @ (z - mean) ** 3

    change.nodes += mean * line
    expected = slopes + given.mean.reshape(delta.shape) * (1 / sd - curvature * sd)  # E ℓ′, by Stein's identity
    change.slope -= mean * here.sites.curvature * (problem.design @ line)
    change.slope[rows] += density @ expected - (slope - mean * curvature * loading)
    share = np.abs(curvature) * loading**2 / variance
    change.curvature[rows] += share * (1 / spread - 1) / (share @ loading**2)
    missing = third / spread**3 - propagated.approximation.skew[rows] @ loading**3
    change.skew[rows] += share * np.sign(loading) * missing / (share @ np.abs(loading) ** 3)

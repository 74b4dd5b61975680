"""Each row's predictor without that row's response, at one point of the hyperparameters.

The cavity of a site is its Gaussian marginal with the site divided out. Times the exact likelihood
of the site's rows it is the posterior, and with one replicate of one row fewer it is what the other
data say of that row.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from nestlap.arrays import Floats, Ints, Mask
from nestlap.families.protocol import Rows
from nestlap.inference.approximation import Sites, Unsettled
from nestlap.inference.covariance import Covariance
from nestlap.inference.propagation import propagate
from nestlap.inference.quadrature import tilted
from nestlap.results.latent_solution import LatentSolution

LEAST_KEPT = 1e-13  # of a predictor's precision; less is rounding, or a coefficient that no other row informs
_TOLERANCE = 2e-6  # of expectation propagation, for each site
_REACH = 6.0  # the sds, of the marginal and of the cavity, that a quadrature spans each way
_EVEN, _STEP = 3.0, 0.8  # nodes are about _STEP sds apart out to _EVEN sds, and then ever further
_COUNTS = np.array([5, 13, 17, 23, 33, 49, 73, 129, 257])
_ELEMENTS = 2**15  # of one block of nodes × rows, which then stays in cache
_NEGLIGIBLE = -1e9  # a floor on log densities, above which one can be taken out of a sum again


class Marginal(NamedTuple):
    """The Gaussian of each site's predictor, with the site's slope at its mean and the site's curvature."""

    mean: Floats
    variance: Floats
    slope: Floats
    curvature: Floats

    @staticmethod
    def at(solution: LatentSolution, point: int) -> "Marginal":
        """The marginals at one point."""
        return gaussian_at(solution, point)[0]

    @property
    def kept(self) -> Floats:
        """The share of the marginal's precision that the cavity keeps."""
        return np.maximum(1 - self.curvature * self.variance, LEAST_KEPT)


def gaussian_at(solution: LatentSolution, point: int) -> tuple[Marginal, Covariance]:
    """The prior times the sites at one point, and the covariance of its nodes.

    Laplace's sites are taken at the mode. Their slopes would bias every prediction, and their
    curvatures would flatter the model. So curvatures that are still Laplace's are refined. Those that
    a better method gave or has rescaled are kept, and each site takes the slope that moves its own
    predictor to its mean.
    """
    problem, sites, values = solution.assembly.problem, solution.mixture.sites(point), solution.family_values[point]
    likelihood, mean = problem.likelihood, problem.predictor(solution.posterior.centres[point])
    if not likelihood.quadratic and np.allclose(sites.curvature, -likelihood.derivatives(mean, values, 2)[2], 3e-3):
        with suppress(Unsettled):
            found = propagate(solution.mixture.prior(point), sites, _TOLERANCE * max(len(mean), 1000)).gaussian
            refined = Marginal(found.eta, found.sd**2, found.sites.slope(found.eta), found.sites.curvature)
            return refined, found.covariance
    joint = solution.mixture.joint(point)
    variance = np.maximum(joint.variances(problem.design, fitted=True), 1e-200)
    if not likelihood.quadratic:
        moments = tilted(likelihood, values, mean, sd := np.sqrt(variance), sites.slope(mean), sites.curvature)
        sites = Sites(sites.linear + moments.mean / sd, sites.curvature)
        mean = problem.predictor(joint.solve(problem.design.transpose_times(sites.slope(problem.offset))))
    return Marginal(mean, variance, sites.slope(mean), sites.curvature), joint


class Block(NamedTuple):
    """A quadrature over the predictor of some rows. The arrays of floats have the shape (nodes, rows).

    Attributes
    ----------
    rows : ndarray of int
    likelihood : Rows
    eta : ndarray
    log_density : ndarray
        Of one replicate of each row.
    log_weights : ndarray
        The cavity times the likelihood of the rest of the site.
    alone : ndarray of bool
        The rows that are the whole of their site, whose weights would ideally sum to one.
    """

    rows: Ints
    likelihood: Rows
    eta: Floats
    log_density: Floats
    log_weights: Floats
    alone: Mask


class Quadrature:
    """Integrals over each row's predictor, for a likelihood that is not quadratic."""

    def __init__(self, solution: LatentSolution) -> None:
        self.solution, self.likelihood = solution, solution.model.likelihood
        self.site_of_row = solution.assembly.site_of_row
        self.lengths = np.bincount(self.site_of_row)
        self.alone = (self.lengths[self.site_of_row] == 1) & (self.likelihood.observations.weights == 1)

    @cached_property
    def _runs(self) -> tuple[Ints, Ints]:
        return np.argsort(self.site_of_row, kind="stable"), np.cumsum(self.lengths) - self.lengths

    def blocks(self, point: int) -> Iterator[Block]:
        """Blocks that hold every row once."""
        values = self.solution.family_values[point]
        for sites, eta, log_weights in _rules(Marginal.at(self.solution, point), self.likelihood.width(values)):
            if len(self.lengths) < len(self.site_of_row):
                yield from self._pooled(sites, eta, log_weights, values)
                continue
            part, log_density = self._log_density(sites, eta, values)
            if part.observations.weighted:
                log_weights += (part.observations.weights - 1) * log_density
            yield Block(sites, part, eta, log_density, log_weights, self.alone[sites])

    def _pooled(self, sites: Ints, eta: Floats, log_weights: Floats, values: Floats) -> Iterator[Block]:
        """Two passes over the rows of some sites, so that a site of a million rows needs little memory."""
        (order, starts), lengths = self._runs, self.lengths[sites]
        owners = np.repeat(np.arange(len(sites)), lengths)
        members = order[(starts[sites] - np.cumsum(lengths) + lengths)[owners] + np.arange(len(owners))]
        size = _ELEMENTS // len(eta)
        pieces = [(members[i : i + size], owners[i : i + size]) for i in range(0, len(owners), size)]
        for rows, own in pieces:
            part, log_density = self._log_density(rows, eta[:, own], values)
            present, first = np.unique(own, return_index=True)
            log_weights[:, present] += np.add.reduceat(part.observations.weights * log_density, first, axis=1)
        for rows, own in pieces:
            part, log_density = self._log_density(rows, eta[:, own], values)
            yield Block(rows, part, eta[:, own], log_density, log_weights[:, own] - log_density, self.alone[rows])

    def _log_density(self, rows: Ints, eta: Floats, values: Floats) -> tuple[Rows, Floats]:
        part = self.likelihood.take(rows)
        log_density = part.log_density(eta, values)
        return part, np.maximum(log_density, _NEGLIGIBLE, out=log_density)


@cache
def _hermite() -> tuple[Floats, Floats]:
    """Gauss–Hermite nodes, and log weights for a plain integral."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(_COUNTS[0])
    return nodes[:, None], (np.log(weights) + 0.5 * nodes**2)[:, None]


def _rules(marginal: Marginal, width: float) -> Iterator[tuple[Ints, Floats, Floats]]:
    """Sites in batches, with nodes and the log weights that integrate against their cavities.

    The nodes are even in asinh(η − mean). They resolve the likelihood, which is where the marginal
    is, and still reach across a cavity that is thousands of times wider.
    """
    sd, kept = np.sqrt(marginal.variance), marginal.kept
    spread, shift = kept**-0.5, -marginal.slope * sd / kept  # the cavity, in the marginal's sds
    low = np.arcsinh(np.minimum(shift - _REACH * spread, -_REACH) / _EVEN)
    high = np.arcsinh(np.maximum(shift + _REACH * spread, _REACH) / _EVEN)
    needed = 1 + (high - low) * (_EVEN / _STEP) * np.maximum(1.5 * sd / width, 1.0)
    tiers = np.searchsorted(_COUNTS[:-1], needed)
    tiers[(np.abs(kept - 1) < 0.1) & (np.abs(shift) < 1) & (sd < 0.5 * width)] = 0
    for tier in np.flatnonzero(np.bincount(tiers)):
        among, count = np.flatnonzero(tiers == tier), _COUNTS[tier]
        for first in range(0, len(among), size := _ELEMENTS // count):
            sites = among[first : first + size]
            if tier:
                step = (high[sites] - low[sites]) / (count - 1)
                growth = np.exp(low[sites] + np.arange(count)[:, None] * step)
                z = 0.5 * _EVEN * (growth - 1 / growth)
                log_steps = np.log((_EVEN * growth - z) * step)
            else:
                z, log_steps = _hermite()
            log_weights = np.square(z - shift[sites])
            log_weights *= -0.5 * kept[sites]
            log_weights += log_steps
            log_weights += 0.5 * np.log(kept[sites] / (2 * np.pi))
            yield sites, marginal.mean[sites] + sd[sites] * z, log_weights


def normalised(log_weights: Floats) -> tuple[Floats, Floats]:
    """Weights that sum to one along the first axis, and the log of what they summed to."""
    peak = log_weights.max(axis=0)
    weights = np.exp(log_weights - peak)
    total = weights.sum(axis=0)
    weights /= total
    return weights, peak + np.log(total)


def log_predictive(block: Block) -> Floats:
    """log p(y_i | y_−i) for each row of a block."""
    joint = normalised(block.log_weights + block.log_density)[1]
    return joint if block.alone.all() else joint - np.where(block.alone, 0.0, normalised(block.log_weights)[1])


def one_replicate(solution: LatentSolution, point: int) -> Marginal:
    """For a quadratic likelihood, each row's marginal with the part of its site that one replicate contributes."""
    whole, weights = Marginal.at(solution, point), solution.model.likelihood.observations.weights
    return whole._replace(slope=whole.slope / weights, curvature=whole.curvature / weights)


def gaussian_log_predictive(likelihood: Rows, own: Marginal, values: Floats) -> Floats:
    """log p(y_i | y_−i) for a quadratic likelihood, as −log E[1 / p(y_i | η)] under the marginal of one replicate."""
    kept = own.kept
    return likelihood.log_density(own.mean, values) + 0.5 * (np.log(kept) - own.slope**2 * own.variance / kept)

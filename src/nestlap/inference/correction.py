"""What expectation propagation leaves, put back into its sites.

The posterior is EP's Gaussian q times Π ε_i, where ε_i is row i's likelihood over its site. EP
makes each ε_i neutral by itself. Rows that rise and fall together are not neutral as a group, and
a corrector integrates Π ε_i over such groups.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from nestlap.arrays import Floats
from nestlap.inference.approximation import Approximation, Sites
from nestlap.inference.propagation import Propagated


@dataclass
class Correction:
    """The changes that correctors add up.

    Attributes
    ----------
    log_mass : float
        To the log evidence.
    integrated : ndarray
        1 at the nodes on which no force is left but the noise of the draws.
    nodes : ndarray
        To the mean of the nodes that were integrated over.
    slope, curvature, skew : ndarray
        To each row's expected ℓ′, its site's curvature and its weight in third cumulants.
    covariances : ndarray
        To the covariance at the places of Q, beyond what the new curvatures give.
    family_score : ndarray
    """

    log_mass: float
    integrated: Floats
    nodes: Floats
    slope: Floats
    curvature: Floats
    skew: Floats
    covariances: Floats
    family_score: Floats


Corrector = Callable[[Propagated, Correction], None]


def corrected(propagated: Propagated, correctors: Sequence[Corrector]) -> Approximation:
    """EP's approximation with its correctors applied, and their effect passed on to all the other nodes."""
    before, here = propagated.approximation, propagated.gaussian
    prior, problem = before.prior, before.prior.problem
    sizes = *[problem.size] * 2, *[len(here.eta)] * 3, len(prior.entries), len(prior.family_values)
    change = Correction(0.0, *map(np.zeros, sizes))
    for corrector in correctors:
        corrector(propagated, change)

    moved, slope = here.centre + change.nodes, here.sites.slope(here.eta) + change.slope
    curvature = here.sites.curvature + np.maximum(change.curvature, -0.95 * np.abs(here.sites.curvature))
    sites, covariance = Sites.through(problem.predictor(moved), slope, curvature), prior.covariance(curvature)
    force = problem.design.transpose_times(slope) - prior.times(moved)
    left = force * (1 - change.integrated)
    # What the other nodes gain by yielding is of second order. Where it outgrows the first, the expansion has failed.
    gained = 0.5 * left @ covariance.solve(left)
    trust = 1 / (1 + (gained / (1 + abs(change.log_mass))) ** 4)
    centre = moved + covariance.solve(force - (1 - trust) * left)
    log_evidence = before.log_evidence + change.log_mass + trust * gained
    score = prior.score(prior.covariances(covariance) + change.covariances, centre, np.zeros(problem.size))
    gradient = np.concatenate([score, before.gradient[problem.family_values] + change.family_score])
    skew = before.skew + change.skew
    return Approximation(prior, float(log_evidence), gradient, centre, centre, sites, covariance, skew, here.sites)

"""The uncertainty that the family's parameters add to the mean response, as those of zero inflation do.

Mixing over the points of the hyperparameters does not show it well. One point leaves it out, and a few give the
mean response a few narrow peaks with no tails. So the part of the linked mean that follows those parameters
is taken out of each point, and put back as one continuous error with the same first three moments.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nestlap.arrays import Floats, Ints
from nestlap.families.protocol import Rows
from nestlap.inference.laplace import laplace
from nestlap.inference.marginals import Marginals
from nestlap.inference.problem import Prior
from nestlap.inference.shapes import bend
from nestlap.results.latent_solution import Combination, LatentSolution
from nestlap.results.response import link_of, mean_response, widened
from nestlap.results.solution import Solution
from nestlap.results.tables import ONE_SD, median_columns, scores_in_sample

_STEP = 0.01  # of a finite difference, in sds


class Anchors(NamedTuple):
    """J sets of the family's values and of the nodes. Weighted sums of their squared deviations are variances."""

    weights: Floats
    values: Floats
    nodes: Floats


class RowErrors(NamedTuple):
    """The error in some rows' linked mean.

    Attributes
    ----------
    at_points : ndarray of shape (M, rows)
        The part of it that each point already holds.
    root : ndarray of shape (J, rows)
        Its product with standard normals has the error's covariance.
    skewness : ndarray of shape (rows,)
    """

    at_points: Floats
    root: Floats
    skewness: Floats

    def added_to(self, linked: Marginals) -> Marginals:
        """The marginals of the linked mean, with the continuous error in place of the points' own."""
        variances = np.square(self.root).sum(axis=0)
        wider = widened(replace(linked, means=linked.means - self.at_points), variances)
        share = variances / np.maximum(wider.weights @ wider.variances, 1e-100)
        return replace(wider, shapes=wider.shapes + np.outer(self.skewness * share**1.5, [1.0, 0.0]))

    def draws(self, points: Ints, rng: np.random.Generator) -> Floats:
        """What to add to joint draws of the linked mean that were made at these points."""
        sd = np.linalg.norm(self.root, axis=0)
        scores = rng.standard_normal((len(points), len(self.root))) @ (self.root / np.maximum(sd, 1e-150))
        return sd * bend(scores, np.outer(self.skewness, [1.0, 0.0])) - self.at_points[points]


class FamilyError:
    """The error that comes from the family's parameters that move the mean.

    Parameters
    ----------
    solution : LatentSolution
    moving : ndarray of int
        Their places among all the hyperparameters.

    Attributes
    ----------
    given : LatentSolution
        The solution whose variances take those parameters as known.
    """

    def __init__(self, solution: LatentSolution, moving: Ints) -> None:
        posterior, self.given = solution.posterior, solution
        self.anchors = Anchors(posterior.weights, solution.family_values, posterior.means)
        if len(posterior.weights) == 1:
            self.anchors = _differences(solution, moving)
        if solution.maximum_likelihood:
            sampling = _without(posterior.sampling, self.anchors)
            self.given = LatentSolution(
                solution.model, solution.control, replace(posterior, sampling=sampling), solution.assembly
            )

    @classmethod
    def of(cls, solution: Solution) -> "FamilyError | None":
        """None where the predictor alone sets the mean."""
        if not isinstance(solution, LatentSolution):
            return None
        likelihood, values = solution.model.likelihood, solution.family_values[solution.posterior.typical]
        zeros, first = np.zeros(len(solution.model.offset)), len(solution.model.parameters) - len(values)
        means, nudged = likelihood.mean(zeros, values), values + 0.01 * np.eye(len(values))
        free = [i for i, parameter in enumerate(likelihood.parameters) if parameter.fixed is None]
        moving = [first + i for i in free if (likelihood.mean(zeros, nudged[i]) != means).any()]
        return cls(solution, np.array(moving)) if moving else None

    def in_rows(self, predictor: Combination, rows: Rows, spreads: Floats | None) -> RowErrors:
        """The error of some rows, whose mean may be averaged over noise of the variances `spreads`."""
        weights, values, nodes = self.anchors
        eta = predictor.means_at(nodes)
        spread = None if spreads is None else self.given.weights @ spreads
        centre = np.average(eta, axis=0, weights=weights)
        means = [mean_response(rows, np.array([centre, at]), own, spread) for at, own in zip(eta, values, strict=True)]
        linked = link_of(rows, np.array(means))
        direct, total = (linked - np.average(linked, axis=0, weights=weights)).swapaxes(0, 1)
        # The predictor makes up for some of the direct effect: more extra zeros go with larger counts.
        error = direct * (weights @ (direct * total)) / (weights @ direct**2 + 1e-300)
        root = np.sqrt(weights)[:, None] * error
        if len(self.given.weights) == 1:
            return RowErrors(np.zeros((1, len(centre))), root, np.zeros(len(centre)))
        return RowErrors(error, root, weights @ (error / (np.linalg.norm(root, axis=0) + 1e-150)) ** 3)


def _differences(solution: LatentSolution, moving: Ints) -> Anchors:
    """The delta method: a small step each way along every axis of the moving parameters, which the rest follow."""
    posterior, problem = solution.posterior, solution.assembly.problem
    sample, masses, centre = posterior.sample_values, posterior.sample_weights, posterior.values[0]
    scores = np.array([scores_in_sample(column, column, masses) for column in sample.T])
    correlations = (scores * masses) @ scores[moving].T
    variances, vectors = np.linalg.eigh(correlations[moving])
    # The harmonic mean of the distances to the two limits is an sd that keeps a step inside the parameter's range.
    low, high = median_columns(sample, ONE_SD, masses)[2:]
    below, above = np.maximum(centre - low, 0.0), np.maximum(high - centre, 0.0)
    sds = 2 * below * (above / (below + above + 1e-300))
    steps = _STEP * sds * (correlations @ vectors / np.sqrt(np.maximum(variances, 1e-6))).T
    values, start, stale = centre + np.vstack([steps, -steps]), posterior.centres[0], solution.mixture.joint(0)
    nodes = np.array([laplace(Prior(problem, each), start, stale, tolerance=1e-9).centre for each in values])
    nodes += posterior.means[0] - nodes.mean(axis=0)
    return Anchors(np.full(len(values), 0.5 / _STEP**2), values[:, problem.family_values], nodes)


def _without(sampling: Floats, anchors: Anchors) -> Floats:
    """A root of the estimates' sampling covariance, less the part that the anchors explain."""
    moves = np.sqrt(anchors.weights) * (anchors.nodes - anchors.nodes.mean(axis=0)).T
    axes, explained, _ = np.linalg.svd(np.linalg.lstsq(sampling, moves, rcond=1e-6)[0], full_matrices=False)
    return sampling - (sampling @ axes * (1 - np.sqrt(np.maximum(1 - explained**2, 0.0)))) @ axes.T

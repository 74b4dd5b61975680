"""Where each response falls in its predictive distribution."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from nestlap.arrays import Floats, Ints, Mask
from nestlap.families.protocol import Rows
from nestlap.model import Model
from nestlap.results.criticism.cavities import (
    Quadrature,
    gaussian_log_predictive,
    log_predictive,
    normalised,
    one_replicate,
)
from nestlap.results.criticism.points import left_out, over_points
from nestlap.results.latent_solution import LatentSolution
from nestlap.results.solution import Solution

TAIL = 1e-15  # the least probability that is told from zero or one, at a residual of about eight
_MOST_ROW_POINTS = 30_000  # rows × points


class Ranks(NamedTuple):
    """For each observed row, the predictive probability of at most its response, of just that, and of a zero."""

    at_most: Floats
    exactly: Floats
    zero: Floats


def residuals(solution: Solution, rng: np.random.Generator) -> pd.Series:
    """Randomised quantile residuals (Dunn and Smyth 1996) on the caller's index, NaN where nothing was observed."""
    model = solution.model
    at_most, exactly, _ = ranks(solution)
    if exactly.any():
        at_most = at_most - exactly * _uniforms(model, rng)
    values = np.full(len(model.data), np.nan)
    values[model.observed] = special.ndtri(np.clip(at_most, TAIL, 1 - TAIL))
    return pd.Series(values, index=model.data.index, name="residual")


def ranks(solution: Solution) -> Ranks:
    """Each response among the predictions for it.

    A row is left out of its own prediction, since a latent node of its own would otherwise draw its
    residual to zero. A solution that has no sites to take out predicts from all the rows.
    """
    if isinstance(solution, LatentSolution):
        return _left_out_ranks(solution)
    likelihood, values = solution.model.likelihood, solution.family_values

    def probabilities(eta: Floats, rows: Ints, point: int) -> Floats:
        part = likelihood.take(rows)
        return _probabilities(part, eta, part.log_density(eta, values[point]), values[point])

    return Ranks(*solution.fitted().marginals().expectation(probabilities, likelihood.width(values[0])))


def _left_out_ranks(solution: LatentSolution) -> Ranks:
    likelihood, quadrature = solution.model.likelihood, Quadrature(solution)

    def at(point: int) -> Floats:
        values, found = solution.family_values[point], np.zeros((4, len(solution.model.offset)))
        if likelihood.quadratic:
            own = one_replicate(solution, point)
            found[0] = gaussian_log_predictive(likelihood, own, values)
            found[1] = special.ndtr(own.slope / np.sqrt(own.curvature * own.kept))
            return found
        for block in quadrature.blocks(point):
            found[0, block.rows] = log_predictive(block)
            probabilities = _probabilities(block.likelihood, block.eta, block.log_density, values)
            found[1:, block.rows] = np.einsum("pkn,kn->pn", probabilities, normalised(block.log_weights)[0])
        return found

    points, weights = _enough_points(solution)
    found = over_points(solution, at, "Finding residuals", points)
    return Ranks(*np.einsum("mpn,mn->pn", found[:, 1:], left_out(weights, found[:, 0])[0]))


def _enough_points(solution: LatentSolution) -> tuple[Ints, Floats]:
    """All the points for few rows. With many, the hyperparameters' spread is nothing beside a response's."""
    if len(solution.weights) * len(solution.model.offset) <= _MOST_ROW_POINTS:
        return np.arange(len(solution.weights)), solution.weights
    return np.array([solution.posterior.typical]), np.ones(1)


def _probabilities(rows: Rows, eta: Floats, log_density: Floats, values: Floats) -> Floats:
    """The three probabilities of `Ranks` given η, of shape (3, nodes, rows)."""
    family, y = rows.family, rows.observations.y
    found = np.zeros((3, *eta.shape))
    found[0] = rows.cdf(y, eta, values)
    if family.discrete or family.mass_at_zero:
        has_mass: Mask = family.discrete | (y == 0)
        np.exp(log_density, out=found[1], where=has_mass)
        np.exp(rows.at(replace(rows.observations, y=np.zeros(len(y)))).log_density(eta, values), out=found[2])
    return found


def _uniforms(model: Model, rng: np.random.Generator) -> Floats:
    """One draw for each observed row, dealt by the row's content and label so that the rows' order plays no part."""
    content = pd.util.hash_pandas_object(model.frame, index=False).to_numpy()
    labels = pd.util.hash_pandas_object(model.data.index[model.observed]).to_numpy()
    draws = np.empty(len(content))
    draws[np.lexsort((labels, content))] = rng.random(len(content))
    return draws

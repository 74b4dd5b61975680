"""Expected log predictive densities, from the fit itself."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from nestlap.arrays import Floats
from nestlap.results.criticism.cavities import (
    Quadrature,
    gaussian_log_predictive,
    log_predictive,
    normalised,
    one_replicate,
)
from nestlap.results.criticism.points import left_out, over_points
from nestlap.results.latent_solution import LatentSolution


@dataclass(frozen=True, repr=False, eq=False)
class Score:
    """How well a model predicts data that it has not seen. Higher is better.

    Attributes
    ----------
    elpd : float
        The expected log predictive density, summed over the data.
    se : float
        Its standard error, which takes the points as independent. NaN for one point.
    pointwise : Series
        Each row's or each group's part of `elpd`.
    method : str
    """

    elpd: float
    se: float
    pointwise: pd.Series
    method: str

    @classmethod
    def of(cls, each: Floats, weights: Floats, index: pd.Index, method: str) -> "Score":
        """The score of points that each occur `weights` times."""
        elpd, count = float(weights @ each), weights.sum()
        se = np.sqrt(count / (count - 1) * weights @ (each - elpd / count) ** 2) if count > 1 else np.nan
        return cls(elpd, float(se), pd.Series(weights * each, index=index, name="elpd"), method)

    def __repr__(self) -> str:
        return f"{self.method}: elpd {self.elpd:.2f} (se {self.se:.2f}) over {len(self.pointwise):,} points"


def loo(solution: LatentSolution, group: Any = None) -> Score:
    """log p(y_i | y_−i) for each row, or log p(a group's rows | the other groups)."""
    if group is not None:
        from nestlap.results.criticism.groups import Groups, group_levels

        levels = group_levels(solution.model, group)
        found = over_points(solution, Groups(solution, levels.codes).log_predictive, "Leaving groups out")
        return Score.of(left_out(solution.weights, found)[1], np.ones(levels.size), levels.index, "Leave-group-out")
    likelihood, quadrature = solution.model.likelihood, Quadrature(solution)

    def at(point: int) -> Floats:
        if likelihood.quadratic:
            own = one_replicate(solution, point)
            return gaussian_log_predictive(likelihood, own, solution.family_values[point])
        found = np.empty(len(solution.model.offset))
        for block in quadrature.blocks(point):
            found[block.rows] = log_predictive(block)
        return found

    found = over_points(solution, at, "Leaving rows out")
    return _by_row(solution, left_out(solution.weights, found)[1], "Leave-one-out")


def waic(solution: LatentSolution) -> Score:
    """log E[p(y_i | η)] − var[log p(y_i | η)] under the posterior (Watanabe 2010)."""
    likelihood, quadrature = solution.model.likelihood, Quadrature(solution)

    def at(point: int) -> Floats:
        """The log of the mean density, and the mean and the variance of the log density."""
        if likelihood.quadratic:
            own = one_replicate(solution, point)
            height = likelihood.log_density(own.mean, solution.family_values[point])
            linear, square = own.slope**2 * own.variance, own.curvature * own.variance
            fitted = height + 0.5 * (linear / (1 + square) - np.log1p(square))
            return np.array([fitted, height - 0.5 * square, linear + 0.5 * square**2])
        found = np.empty((3, len(solution.model.offset)))
        for block in quadrature.blocks(point):
            log_posterior = block.log_weights + block.log_density
            posterior, log_total = normalised(log_posterior)
            mean = np.einsum("kn,kn->n", posterior, block.log_density)
            variance = np.einsum("kn,kn->n", posterior, np.square(block.log_density - mean))
            found[:, block.rows] = normalised(log_posterior + block.log_density)[1] - log_total, mean, variance
        return found

    weights, (fitted, means, variances) = solution.weights, over_points(solution, at, "Scoring").swapaxes(0, 1)
    penalty = weights @ (variances + np.square(means - weights @ means))
    return _by_row(solution, special.logsumexp(fitted, axis=0, b=weights[:, None]) - penalty, "WAIC")


def _by_row(solution: LatentSolution, each: Floats, method: str) -> Score:
    model = solution.model
    return Score.of(each, model.likelihood.observations.weights, model.data.index[model.observed], method)

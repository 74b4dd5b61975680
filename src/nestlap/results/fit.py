"""The fit of a latent Gaussian model."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from nestlap import limits
from nestlap.arrays import Floats
from nestlap.results import estimates
from nestlap.results.base import Result
from nestlap.results.latent_solution import LatentSolution


class Fit(Result):
    """A fitted model. Printing it gives a report.

    Attributes
    ----------
    weights : ndarray
        The share of the posterior at each point of the hyperparameters' design.
    log_marginal : ndarray
        Each point's part of the evidence, so that ``logsumexp(log_marginal)`` is `logLik`.
    n_params : int
        The number of coefficients and free hyperparameters.
    """

    _solution: LatentSolution

    def __init__(self, solution: LatentSolution) -> None:
        super().__init__(solution)
        self.weights = solution.weights.copy()
        self.log_marginal = self.logLik() + np.log(self.weights)
        model = solution.model
        free = sum(each.fixed is None for each in model.parameters)
        self.n_params = model.fixed.size + free + sum(len(term.maximised) for term in model.terms)

    @cached_property
    def theta(self) -> pd.DataFrame:
        """The free hyperparameters at each point, under the names and on the scale of `hyper`."""
        return estimates.theta(self._solution)

    @cached_property
    def modes(self) -> Floats:
        """The centre of each point's Gaussian: the fixed effects, then each term as `effect` lists it."""
        return estimates.modes(self._solution)

    def logLik(self) -> float:
        """The log evidence, log p(y). Under ``mode="ml"``, the maximised log-likelihood."""
        return self._solution.posterior.log_evidence

    def hyper(self, level: float = 0.95) -> pd.DataFrame:
        """The table of hyperparameters on their natural scale. `estimate` is the median, or the maximum likelihood estimate."""
        return estimates.hyper_table(self._solution, level)

    def effect(self, name: str, level: float = 0.95) -> pd.DataFrame:
        """The table of one latent term, such as ``"site"`` or ``"rw1(year)"``, indexed by its labels, times or sites."""
        return estimates.effect_table(self._solution, name, level)

    def latent_covariance(self, newdata: Any = None) -> pd.DataFrame:
        """The covariance between rows that the latent terms imply before seeing the response.

        It is averaged over the posterior of the hyperparameters. `newdata` needs only the terms' columns.
        """
        model = self._solution.model
        placed = model.place(newdata)
        limits.require_memory(32.0 * len(placed.index) ** 2, "This covariance", "Ask for fewer rows.")
        rows = np.flatnonzero(placed.complete(model.specs, fixed=False))
        covariance = np.full((len(placed.index),) * 2, np.nan)
        predictor = self._solution.predictor(placed.frame.take(rows), [], np.zeros(len(rows)), range(len(model.specs)))
        covariance[np.ix_(rows, rows)] = predictor.prior_covariance()
        return pd.DataFrame(covariance, index=placed.index, columns=placed.index)

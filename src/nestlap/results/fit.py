"""The fit of a latent Gaussian model."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from nestlap import limits
from nestlap.arrays import Floats
from nestlap.errors import lists_its_options
from nestlap.results import estimates
from nestlap.results.base import Result, Seed
from nestlap.results.latent_solution import LatentSolution

if TYPE_CHECKING:
    from nestlap.results.criticism.scores import Score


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

    @lists_its_options
    def hyper(self, level: float = 0.95) -> pd.DataFrame:
        """The table of hyperparameters on their natural scale. `estimate` is the median, or the likelihood's peak.

        Parameters
        ----------
        level : float
            The probability within the limits.
        """
        return estimates.hyper_table(self._solution, level)

    @lists_its_options
    def effect(self, name: str, level: float = 0.95) -> pd.DataFrame:
        """The table of one latent term, by its labels, times or sites.

        Parameters
        ----------
        name : str
            As the report lists it, such as ``"site"`` or ``"rw1(year)"``.
        level : float
            The probability within the limits.
        """
        return estimates.effect_table(self._solution, name, level)

    @lists_its_options
    def latent_covariance(self, newdata: Any = None) -> pd.DataFrame:
        """The covariance between rows that the latent terms imply before seeing the response.

        It is averaged over the posterior of the hyperparameters.

        Parameters
        ----------
        newdata : DataFrame, optional
            By default the data of the fit. It needs only the terms' columns.
        """
        model = self._solution.model
        placed = model.place(newdata)
        limits.require_memory(32.0 * len(placed.index) ** 2, "This covariance", "Ask for fewer rows.")
        rows = np.flatnonzero(placed.complete(model.specs, fixed=False))
        covariance = np.full((len(placed.index),) * 2, np.nan)
        predictor = self._solution.predictor(placed.frame.take(rows), [], np.zeros(len(rows)), range(len(model.specs)))
        covariance[np.ix_(rows, rows)] = predictor.prior_covariance()
        return pd.DataFrame(covariance, index=placed.index, columns=placed.index)

    @lists_its_options
    def sample(self, n: int = 1000, seed: Seed = None) -> pd.DataFrame:
        """Joint posterior draws, one a row, of the coefficients, the hyperparameters and the latent effects.

        Parameters
        ----------
        n : int
            The number of draws.
        seed : int or Generator, optional
            By default that of `Control`, so that a call repeats exactly.
        """
        from nestlap.results.sampling import sample

        return sample(self._solution, n, self._solution.generator(seed))

    @lists_its_options
    def variance_shares(self, level: float = 0.95, seed: Seed = None) -> pd.DataFrame:
        """The table of each term's share of the predictor's variance over the rows, the fixed part included.

        Parameters
        ----------
        level : float
            The probability within the limits.
        seed : int or Generator, optional
            By default that of `Control`, so that a call repeats exactly.
        """
        from nestlap.results.shares import variance_shares

        return variance_shares(self._solution, level, self._solution.generator(seed))

    @lists_its_options
    def loo(self, group: Any = None) -> "Score":
        """Leave-one-out predictive accuracy, with no refit.

        Parameters
        ----------
        group : str or array, optional
            A column of the data, or a label for each row. A point is then a whole group, scored by
            log p(its rows | the other groups).
        """
        from nestlap.results.criticism.scores import loo

        return loo(self._solution, group)

    def waic(self) -> "Score":
        """The widely applicable information criterion, as an expected log predictive density."""
        from nestlap.results.criticism.scores import waic

        return waic(self._solution)

    def check(self) -> pd.DataFrame:
        """The table of findings against the model, each with what to try. It is empty for a model that fits."""
        from nestlap.results.criticism.checks import check

        return check(self._solution)

    @lists_its_options
    def to_arviz(self, n: int = 1000, seed: Seed = None) -> Any:
        """Posterior draws, replicated responses and log-likelihoods for ArviZ, which is the ``arviz`` extra.

        Parameters
        ----------
        n : int
            The number of draws.
        seed : int or Generator, optional
            By default that of `Control`, so that a call repeats exactly.
        """
        from nestlap.results.export import to_arviz

        return to_arviz(self._solution, n, self._solution.generator(seed))

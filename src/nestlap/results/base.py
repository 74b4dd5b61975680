"""What every fit can be asked, whichever fitter found it."""

import os
from typing import Any

import numpy as np
import pandas as pd

from nestlap.arrays import Floats
from nestlap.errors import ModelError, lists_its_options
from nestlap.results import prediction
from nestlap.results.prediction import Effects, Request
from nestlap.results.response import transformed_columns
from nestlap.results.solution import Solution
from nestlap.results.tables import mean_columns, table

Seed = int | np.random.Generator | None


class Result:
    """The members that `Fit` and `CoarseToFineFit` share.

    Attributes
    ----------
    formula : str
    backend : str
        What ran: "nested_laplace", "ep", "laplace", "ml" or "coarse_to_fine".
    selection_reason : str
        Why it did.
    converged : bool
    nobs : int
        The number of rows in the likelihood.
    n_fixed : int
        The number of coefficients.
    """

    def __init__(self, solution: Solution) -> None:
        self._solution, model = solution, solution.model
        self.formula, self.nobs, self.n_fixed = model.formula, len(model.offset), len(model.fixed.names)
        self.backend, self.selection_reason, self.converged = solution.backend, solution.reason, solution.converged
        self._names = pd.Index(list(model.fixed.names))

    def coef(self) -> pd.Series:
        """The posterior means of the fixed effects."""
        return pd.Series(self._solution.coefficients().mean, index=self._names, name="estimate")

    def vcov(self) -> pd.DataFrame:
        """The covariance of the fixed effects."""
        return pd.DataFrame(self._solution.coefficient_covariance(), index=self._names, columns=self._names)

    @lists_its_options
    def confint(self, level: float = 0.95) -> pd.DataFrame:
        """The `lower` and `upper` limits of the fixed effects.

        Parameters
        ----------
        level : float
            The probability within the limits.
        """
        return self.summary(level=level)[["lower", "upper"]]

    @lists_its_options
    def summary(self, exponentiate: bool = False, level: float = 0.95) -> pd.DataFrame:
        """The table of fixed effects.

        Parameters
        ----------
        exponentiate : bool
            Give odds or rate ratios, whose estimate is the median.
        level : float
            The probability within the limits.
        """
        if not isinstance(exponentiate, bool | np.bool_):
            raise ModelError(f"exponentiate must be True or False, not {exponentiate!r:.60}. Pass a level as level=.")
        marginals = self._solution.coefficients()
        if not (exponentiate and self.n_fixed):
            return table(mean_columns(marginals, level), self._names)
        return table(
            transformed_columns(marginals, lambda beta: np.exp(np.minimum(beta, 700.0)), level)[:4], self._names
        )

    @lists_its_options
    def predict(
        self,
        newdata: Any = None,
        type: str = "link",
        effects: Effects = None,
        interval: str = "credible",
        level: float = 0.95,
    ) -> pd.DataFrame:
        """Predict each row, with no refit.

        Parameters
        ----------
        newdata : DataFrame, optional
            By default the data of the fit. New times are interpolated or forecast, new sites kriged,
            and new groups drawn from their population. A row with a missing value gives NaN.
        type : {"link", "response"}
            On the response scale `estimate` is the median, and a `mean` column is added.
        effects : "none", "marginal" or list of str, optional
            By default every latent term is used. "none" holds the grouped, temporal and spatial terms
            at zero, "marginal" averages the response over them, and a list chooses. Smooths always stay.
        interval : {"credible", "prediction"}
            "prediction" adds the family's noise to `std_error` and the limits. With trials, the table
            is then in counts and not in proportions.
        level : float
            The probability within the limits.

        Returns
        -------
        DataFrame
            `estimate`, `std_error`, `lower` and `upper`, on the index of `newdata`.
        """
        return prediction.predict(Request(self._solution, newdata, type, effects, interval), level)

    @lists_its_options
    def predict_draws(
        self,
        newdata: Any = None,
        n: int = 1000,
        seed: Seed = None,
        type: str = "link",
        effects: Effects = None,
        interval: str = "credible",
    ) -> Floats:
        """Joint draws of what `predict` summarises, for totals and exceedance probabilities.

        Parameters
        ----------
        newdata, type, effects, interval
            As in `predict`.
        n : int
            The number of draws.
        seed : int or Generator, optional
            By default that of `Control`, so that a call repeats exactly.

        Returns
        -------
        ndarray of shape (n, rows)
        """
        request = Request(self._solution, newdata, type, effects, interval)
        return prediction.predict_draws(request, n, self._solution.generator(seed))

    @lists_its_options
    def contrast(
        self,
        a: Any,
        b: Any,
        type: str = "link",
        effects: Effects = None,
        interval: str = "credible",
        level: float = 0.95,
        seed: Seed = None,
    ) -> pd.DataFrame:
        """The average prediction over the frame `a` less that over `b`, as a table of one row.

        Parameters
        ----------
        a, b : DataFrame
            Rows with the same columns. Each counts once, and one with a missing value is left out.
        type, effects, interval, level
            As in `predict`.
        seed : int or Generator, optional
            For the 4,000 draws that give a difference that is not linear in the predictor.
        """
        return prediction.contrast(self._solution, a, b, type, effects, interval, level, self._solution.generator(seed))

    @lists_its_options
    def simulate(self, n: int = 1, seed: Seed = None) -> Floats:
        """Replicated responses for the rows of the data, from the posterior.

        Parameters
        ----------
        n : int
            The number of draws.
        seed : int or Generator, optional
            By default that of `Control`, so that a call repeats exactly.

        Returns
        -------
        ndarray of shape (n, rows)
        """
        return self.predict_draws(None, n, seed, type="response", interval="prediction")

    @lists_its_options
    def residuals(self, seed: Seed = None) -> pd.Series:
        """Randomised quantile residuals, which are standard normal under the model, on the index of the data.

        Parameters
        ----------
        seed : int or Generator, optional
            By default that of `Control`, so that a call repeats exactly.
        """
        from nestlap.results.criticism.residuals import residuals

        return residuals(self._solution, self._solution.generator(seed))

    def plot(self, what: str | None = None, ax: Any = None, **options: Any) -> Any:
        """Draw the fit with matplotlib, and return the axes.

        Parameters
        ----------
        what : str, optional
            A term's name, "coefficients", "hyper", "trajectories" or "residuals", and for a
            coarse-to-fine fit "scales" or "validation". By default, every latent term.
        ax : Axes or array of Axes, optional
            A single one is split if the plot has several panels.
        **options
            Those of the chosen plot, such as `level`, or `regions` for the polygons of a map.
        """
        from nestlap.results.plots import plot

        return plot(self._solution, what, ax, **options)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fit to one file, which `nestlap.load` reads. It holds the columns that the model uses.

        Parameters
        ----------
        path : str or path
            An existing file is replaced once the new one is complete.
        """
        from nestlap.results.storage import save

        save(self._solution, path)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._solution,)

    def __repr__(self) -> str:
        from nestlap.results.report import as_text

        return as_text(self._solution)

    def _repr_html_(self) -> str:
        from nestlap.results.report import as_html

        return as_html(self._solution)

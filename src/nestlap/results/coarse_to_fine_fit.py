"""The fit of a model with a coarse-to-fine field."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from nestlap.errors import ModelError, lists_its_options
from nestlap.results.base import Result
from nestlap.results.fit import Fit
from nestlap.results.multiscale_solution import MultiscaleSolution, needs_gp
from nestlap.results.tables import table

_OF_THE_GRID = {"weights", "log_marginal", "n_params", *(name for name in vars(Fit) if not name.startswith("_"))}


class NoSuchMember(ModelError, AttributeError):
    """A member of `Fit` that a coarse-to-fine fit lacks. `hasattr` takes it for the absence that it is."""


class CoarseToFineFit(Result):
    """A model fitted by the coarse-to-fine method. Printing it gives a report.

    It has no evidence and no posterior for its hyperparameters, so the members of `Fit` that need
    them raise `ModelError`. `cross_validate` compares it with other models.

    Attributes
    ----------
    bandwidths : ndarray
        The spacing of each layer's knots, from broad to narrow, in the units of the coordinates,
        or in kilometres for longitude and latitude.
    """

    _solution: MultiscaleSolution

    def __init__(self, solution: MultiscaleSolution) -> None:
        super().__init__(solution)
        self.bandwidths = solution.field.bandwidths.copy()

    @lists_its_options
    def scales(self, newdata: Any = None, cuts: Sequence[float] | None = None) -> pd.DataFrame:
        """The field on the link scale, split into bands that add up to it.

        Parameters
        ----------
        newdata : DataFrame, optional
            By default the data of the fit. It needs only the coordinates, and a row that lacks one gives NaN.
        cuts : sequence of float, optional
            The bandwidths at which the bands part. By default, two that part the field's variance into about
            equal thirds.

        Returns
        -------
        DataFrame
            One column for each band, from coarse to fine, named by its bandwidths: "above 0.2",
            "0.05 to 0.2", "below 0.05". Its ``attrs["cuts"]`` holds the cuts in full.
        """
        solution, placed = self._solution, self._solution.model.place(newdata)
        rows = np.flatnonzero(placed.complete(solution.model.specs, fixed=False))
        known = solution.field.bands(solution.points_of(placed.frame.take(rows)), cuts)
        limits = sorted(map(float, solution.field.default_cuts() if cuts is None else np.atleast_1d(cuts)))[::-1]
        values = np.full((len(placed.index), known.shape[1]), np.nan)
        values[rows] = known
        bands = pd.DataFrame(values, index=placed.index, columns=_band_names(limits), copy=False)
        bands.attrs["cuts"] = limits
        return bands

    def hyper(self) -> pd.DataFrame:
        """The table of the field's sd and the family's parameter. They are point estimates, so the rest is NaN."""
        model, field = self._solution.model, self._solution.field
        values = {f"{model.specs[0].label}.sd": np.sqrt(field.variances.sum())}
        values |= model.likelihood.report(field.family_values)
        return table(np.vstack([list(values.values()), np.full((3, len(values)), np.nan)]), list(values))

    def __getattr__(self, name: str) -> NoReturn:
        if name not in _OF_THE_GRID:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}", name=name, obj=self)
        fault = f"is fitted with no evidence and no grid of hyperparameters, so its fit has no {name}"
        others = "Here scales() gives the field, and cross_validate compares models."
        raise NoSuchMember(f"{needs_gp(self._solution.model, fault)} {others}")


def _band_names(cuts: list[float]) -> list[str]:
    """Names for the bands around cuts that run from broad to narrow, with enough digits to tell them apart."""
    for digits in range(3, 18):
        words = [np.format_float_positional(cut, digits, fractional=False, trim="-") for cut in cuts]
        if len(set(words)) == len(words):
            break
    between = [f"{narrow} to {broad}" for broad, narrow in pairwise(words)]
    return [f"above {words[0]}", *between, f"below {words[-1]}"] if words else ["all"]

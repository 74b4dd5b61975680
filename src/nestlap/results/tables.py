"""Tables of estimates: `estimate`, `std_error`, `lower` and `upper`."""

from numbers import Real

import numpy as np
import pandas as pd
from scipy import special

from nestlap.arrays import Floats
from nestlap.errors import ModelError
from nestlap.inference.marginals import Marginals

COLUMNS = pd.Index(["estimate", "std_error", "lower", "upper"])
ONE_SD = 0.6827  # the level of an interval that reaches one sd each way


def tails(level: float) -> tuple[float, float]:
    """The probabilities at the ends of a central interval."""
    if not (isinstance(level, Real) and 0 < level < 1):
        raise ModelError(f"level must lie between 0 and 1, such as 0.95, not {level!r}.")
    return (1 - level) / 2, (1 + level) / 2


def table(columns: Floats, index: pd.Index | list[str]) -> pd.DataFrame:
    """The table with these four columns."""
    return pd.DataFrame(columns.T, index=index, columns=COLUMNS)


def mean_columns(marginals: Marginals, level: float) -> Floats:
    """The mean, the sd and the limits of each marginal."""
    return np.array([marginals.mean, marginals.sd, *map(marginals.quantile, tails(level))])


def _ranked(sample: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """A weighted sample in order, and its distribution function at each member."""
    order = np.argsort(sample)
    return sample[order], np.cumsum(weights[order]) - 0.5 * weights[order]


def scores_in_sample(values: Floats, sample: Floats, weights: Floats) -> Floats:
    """The normal scores that some values have in a weighted sample."""
    return special.ndtri(np.clip(np.interp(values, *_ranked(sample, weights)), 1e-5, 1 - 1e-5))


def median_columns(draws: Floats, level: float, weights: Floats | None = None) -> Floats:
    """The median, the sd and the limits of each column of a sample."""
    weights = np.full(len(draws), 1 / len(draws)) if weights is None else weights
    columns = np.empty((4, draws.shape[1]))
    for i, column in enumerate(draws.T):
        ordered, below = _ranked(column, weights)
        columns[[0, 2, 3], i] = np.interp([0.5, *tails(level)], below, ordered)
        deviations = column - columns[0, i]
        columns[1, i] = np.sqrt(weights @ (deviations - weights @ deviations) ** 2)
    return columns

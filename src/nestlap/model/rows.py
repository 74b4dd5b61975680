"""The rows that enter the likelihood: one mask across all of a model's inputs."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

from nestlap.arrays import Floats, Mask
from nestlap.data.columns import is_text, warn_of_case
from nestlap.data.expressions import Expression
from nestlap.data.frames import select
from nestlap.errors import ModelError, warn
from nestlap.model.recipe import Recipe
from nestlap.model.response import Response, counts


class Observed(NamedTuple):
    """The mask of the rows in the likelihood, and for those rows the columns, on the caller's index, and counts."""

    mask: Mask
    frame: pd.DataFrame
    trials: Floats
    weights: Floats


def gaps(frame: pd.DataFrame, columns: Iterable[str]) -> dict[str, Mask]:
    """Where each of some tidy columns is missing."""
    return {name: np.asarray(pd.isna(frame[name].array)) for name in columns}


def rows_of(frame: pd.DataFrame, mask: Mask) -> pd.DataFrame:
    """Some rows, tidied again since their gaps may be gone."""
    return frame if mask.all() else select(frame[mask], frame.columns).set_axis(frame.index[mask])


def observed_rows(recipe: Recipe) -> Observed:
    """The rows with a response and no gap, that occurred at least once and had a trial."""
    data, response = recipe.data, recipe.response_columns
    if not response:
        raise ModelError(f"The response {recipe.response} names no column of the data.")
    sources = {"trials": recipe.trials, "weights": recipe.weights}
    missing = gaps(data, data.columns)
    missing |= {f"{name}=": np.isnan(given) for name, given in sources.items() if isinstance(given, np.ndarray)}
    answered = ~np.any([missing[name] for name in response], axis=0)
    mask = ~np.any(list(missing.values()), axis=0)
    if not mask.any():
        causes = f" Missing values: {_tally(missing)}." if len(data) else ""
        raise ModelError(f"None of the {len(data)} rows of the data is complete, so there is nothing to fit.{causes}")
    if dropped := np.count_nonzero(answered & ~mask):
        causes = _tally({name: gap & answered for name, gap in missing.items()})
        warn(f"Left out {dropped} of {answered.sum()} rows with a response, for missing values: {causes}.")
    frame = rows_of(data, mask)
    trials, weights = (counts(_source(given, recipe, mask), name, frame) for name, given in sources.items())
    counted = (trials > 0) & (weights > 0)
    if not counted.any():
        raise ModelError("Every row has a weight of zero or no trials, so there is nothing to fit.")
    if (untried := (trials == 0) & (weights > 0)).any():
        successes = Response(recipe.response, frame, trials, recipe.family, recipe.functions)
        recipe.family.check(successes.values[untried], trials[untried], successes.name)
    mask[mask.copy()] = counted
    frame = rows_of(frame, counted)
    for name in frame.columns:
        if recipe.response != f"`{name}`" and is_text(frame[name]):
            warn_of_case(frame[name])
    return Observed(mask, frame, trials[counted], weights[counted])


def _source(given: str | Floats | None, recipe: Recipe, mask: Mask) -> Expression | Floats | None:
    if isinstance(given, str):
        return Expression(given, recipe.data, recipe.functions)
    return None if given is None else given[mask]


def _tally(missing: dict[str, Mask]) -> str:
    return ", ".join(f"{gap.sum()} in {name!r}" for name, gap in missing.items() if gap.any())

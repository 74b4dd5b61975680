"""Rank fits of the same data."""

from typing import Never

import numpy as np
import pandas as pd
from scipy import special

from nestlap.arrays import Floats
from nestlap.errors import ModelError, show, unknown
from nestlap.model import Model
from nestlap.results.base import Result
from nestlap.results.fit import Fit

_CRITERIA = {"loglik": "logLik", "loo": "loo", "waic": "waic"}


def compare_models(criterion: str = "loglik", *unnamed: Never, **fits: Result) -> pd.DataFrame:
    """Rank fits of the same rows and response, best first.

    Parameters
    ----------
    criterion : {"loglik", "loo", "waic"}
        The log evidence, or an expected log predictive density. Fits by maximum likelihood are
        ranked by AIC under "loglik".
    *unnamed
        Refused, since every fit needs a name.
    **fits : Fit
        The fits, by name.

    Returns
    -------
    DataFrame
        `n_params`, the criterion, `delta` and `weight`. `delta` is the distance from the best fit,
        on the criterion's scale, and `weight` is each fit's share of the support.
    """
    if isinstance(criterion, Result) or unnamed or not fits:
        raise ModelError("Name each fit, as in compare_models(flat=first, trend=second).")
    if not isinstance(criterion, str) or criterion.lower() not in _CRITERIA:
        raise unknown("criterion", criterion, _CRITERIA)
    column, comparable = _CRITERIA[criterion.lower()], _comparable(fits)
    ranking = pd.DataFrame({"n_params": [fit.n_params for fit in comparable]}, index=pd.Index(list(fits)))
    measured = [getattr(fit, column)() for fit in comparable]
    ranking[column] = support = np.array(measured if column == "logLik" else [each.elpd for each in measured])
    ranking["delta"] = support.max() - support
    if column == "logLik" and comparable[0].backend == "ml":
        support = support - ranking["n_params"].to_numpy()
        ranking.insert(2, "aic", -2 * support)
        ranking["delta"] = 2 * (support.max() - support)
    ranking["weight"] = special.softmax(support)
    return ranking.sort_values("delta", kind="stable")


def _comparable(fits: dict[str, Result]) -> list[Fit]:
    checked: dict[str, Fit] = {}
    for name, fit in fits.items():
        if not isinstance(fit, Result):
            raise ModelError(f"{name} is a {type(fit).__name__}, not a fit. Pass results of nestlap.fit.")
        if not isinstance(fit, Fit):
            raise ModelError(
                f"{name} has a cf term, which has no evidence. Use gp in its place, or compare by cross_validate."
            )
        checked[name] = fit
    (first_name, first), *others = checked.items()
    for name, fit in others:
        pair = show([first_name, name])
        if (fit.backend == "ml") != (first.backend == "ml"):
            raise ModelError(
                f"One of {pair} has an evidence and the other a maximised likelihood. Fit both with the same mode."
            )
        if fit.nobs != first.nobs:
            raise ModelError(
                f"{pair} were fitted to {first.nobs} and {fit.nobs} rows. Drop the rows that either lacks, and refit."
            )
        if not _same_responses(first._solution.model, fit._solution.model):
            raise ModelError(
                f"{pair} were fitted to different rows or responses. Model one untransformed response on the same rows."
            )
        if not np.array_equal(_masses(first), _masses(fit)):
            raise ModelError(
                f"One of {pair} gives the response a probability and the other a density. Compare like with like."
            )
    return list(checked.values())


def _same_responses(first: Model, second: Model) -> bool:
    """Whether two models saw the same responses, in any order, and in the same rows if those can be told apart."""
    labels, others = (model.data.index[model.observed] for model in (first, second))
    if first.data.index.equals(second.data.index) and not labels.equals(others):
        return False
    with_trials = first.family.takes_trials and second.family.takes_trials

    def responses(model: Model) -> Floats:
        seen = model.likelihood.observations
        return np.array([seen.weights, seen.trials * with_trials, seen.y])

    if np.array_equal(responses(first), responses(second)):
        return True
    # Two outcomes can have the same counts of each value. Columns that agree row by row then tell them apart.
    named = [name for name in {*first.columns, *second.columns} if name in first.data and name in second.data]
    shared = sorted(name for name in named if first.data[name].equals(second.data[name]))

    def sorted_rows(model: Model) -> Floats:
        rows = np.vstack([responses(model), *(pd.factorize(model.data[name])[0][model.observed] for name in shared)])
        return rows[:, np.lexsort(rows)]

    return np.allclose(sorted_rows(first), sorted_rows(second), rtol=1e-12, atol=0)


def _masses(fit: Fit) -> np.ndarray:
    """Which of the sorted responses have a probability and not a density."""
    model = fit._solution.model
    return model.family.discrete | (model.family.mass_at_zero & (np.sort(model.likelihood.observations.y) == 0))

"""Cross-validation by refitting."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from nestlap.arrays import Floats
from nestlap.control import require_whole
from nestlap.data import as_frame
from nestlap.errors import ModelError
from nestlap.fitting import callers_scope
from nestlap.model.rows import observed_rows
from nestlap.results.criticism.scores import Score
from nestlap.results.held_out import COLUMNS, held_out
from nestlap.workflows.folds import make_folds
from nestlap.workflows.jobs import Job, prepare, run


@dataclass(frozen=True, eq=False, repr=False)
class CrossValidation(Score):
    """How well a model predicts rows that it was not fitted to. A row counts as often as its frequency weight.

    Attributes
    ----------
    elpd, se : float
        The sum of the held-out log predictive densities, and its standard error. Higher is better.
    pointwise : Series
        Each scored row's part of `elpd`, on the index of the data.
    rmse : float
        The root mean square of `observed` less `predicted`.
    predictions : DataFrame
        For each scored row: its `fold`, the `observed` response, its `predicted` mean, and the mean and sd
        of its predictor as `link` and `link_sd`.
    folds : DataFrame
        For each fold: `n_train`, `n_test`, `elpd`, `rmse` and `converged`.
    """

    rmse: float
    predictions: pd.DataFrame
    folds: pd.DataFrame

    def __repr__(self) -> str:
        return f"{super().__repr__()}, rmse {self.rmse:.4g}\n{self.folds}"


def _fit_and_score(job: Job, train: pd.DataFrame, test: pd.DataFrame) -> tuple[Floats, int, bool]:
    fit = job.fit(train)
    return held_out(fit._solution, test), fit.nobs, fit.converged


def cross_validate(
    formula: str,
    data: Any,
    family: Any = "gaussian",
    *,
    folds: Any = 5,
    n_jobs: int | None = None,
    seed: int | None = None,
    **fit_options: Any,
) -> CrossValidation:
    """Refit a model without each fold in turn, and score the rows of that fold.

    Parameters
    ----------
    formula, data, family
        As in `fit`.
    folds : int, str, array, spatial_blocks or rolling_origin
        A number of random folds, or each row's fold as a column or an array, or a scheme in space or time.
    n_jobs : int, optional
        How many fits run at once, with -1 for one on each core. By default one, or as `joblib.parallel_config` says.
    seed : int, optional
        For folds that are drawn at random. By default that of `control`, so two models get the same folds.
    **fit_options
        The other arguments of `fit`. An array of `trials` or `weights` has one number for each row of `data`.

    Returns
    -------
    CrossValidation

    Raises
    ------
    ModelError
        If any fold cannot be fitted or scored, since a score without it would flatter the model.
    """
    frame = as_frame(data)
    job, recipe = prepare(formula, frame, {"family": family, **fit_options}, callers_scope(), folds)
    require_whole(seed := job.control.seed if seed is None else seed, "seed", 0)
    usable, rows, _, frequencies = observed_rows(recipe)
    split = make_folds(folds, frame, np.flatnonzero(usable), np.random.default_rng(seed))
    labels = split.labels.rename("fold")

    def pieces() -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
        # The test rows stay in the fit without their responses, so that it knows of an island among them.
        for fold in range(len(labels)):
            training, test = split.training(fold), split.codes == fold
            hidden = rows.assign(**{name: rows[name].where(training) for name in recipe.response_columns})
            yield hidden[training | test], rows[test]

    outcomes, scores = run(_fit_and_score, job, labels, pieces(), n_jobs), np.empty((len(rows), len(COLUMNS)))
    for fold, (value, failure, _) in enumerate(outcomes):
        if failure is not None:
            raise ModelError(f"Cross-validation failed in the fold {labels.tolist()[fold]!r}. {failure}")
        scores[split.codes == fold] = value[0]
    scored = split.codes >= 0
    codes, weights = split.codes[scored], frequencies[scored]
    predictions = pd.DataFrame(scores[scored], index=rows.index[scored], columns=COLUMNS)
    predictions.insert(0, "fold", labels.take(codes).array)
    densities = predictions.pop("log_density").to_numpy()
    squares = weights * (predictions["observed"] - predictions["predicted"]).to_numpy() ** 2
    by_fold = {
        "n_train": [outcome.value[1] for outcome in outcomes],
        "n_test": np.bincount(codes),
        "elpd": np.bincount(codes, weights * densities),
        "rmse": np.sqrt(np.bincount(codes, squares) / np.bincount(codes, weights)),
        "converged": [outcome.value[2] for outcome in outcomes],
    }
    return CrossValidation(
        **vars(Score.of(densities, weights, predictions.index, "Cross-validation")),
        rmse=float(np.sqrt(squares.sum() / weights.sum())),
        predictions=predictions,
        folds=pd.DataFrame(by_fold, index=labels),
    )

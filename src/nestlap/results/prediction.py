"""Predictions for any rows: tables, joint draws and contrasts."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from nestlap import limits
from nestlap.arrays import Floats, Ints
from nestlap.control import require_whole
from nestlap.data import as_frame, tidy
from nestlap.errors import ModelError, show, unknown, warn
from nestlap.families.links import Identity
from nestlap.families.protocol import Rows
from nestlap.inference.marginals import Marginals
from nestlap.model.placed import Placed
from nestlap.results.family_error import FamilyError, RowErrors
from nestlap.results.latent_solution import Combination
from nestlap.results.response import (
    link_of,
    link_of_mean,
    mean_response,
    predictive_columns,
    transformed_columns,
    widened,
)
from nestlap.results.solution import Predictor, Solution
from nestlap.results.tables import COLUMNS, mean_columns, median_columns, table, tails

Effects: TypeAlias = str | Sequence[str] | None

_CHUNK = 2**23  # numbers at a time, in the rows' moments at every point and in their design
_SAMPLED = 256  # rows, from which the size of the design is judged
_CONTRAST_DRAWS = 4000


def _chosen_terms(solution: Solution, placed: Placed, effects: Effects, on_response: bool) -> list[int]:
    """The latent terms that a prediction includes."""
    specs = solution.model.specs
    smooths = [i for i, spec in enumerate(specs) if spec.kind == "smooth"]
    if effects is None:
        index = {column for spec in specs if spec.kind != "smooth" for column in spec.index_columns}
        # A column that the fixed effects or a smooth need anyway does not say where a row lies.
        telling = index - solution.model.population_columns
        if not telling or telling & set(placed.frame.columns):
            return list(range(len(specs)))
        placed.require_not_misplaced(sorted(telling))
        if on_response and not isinstance(solution.model.family.link, Identity):
            warn(
                f"newdata has none of the columns {show(sorted(telling))}, so this predicts a typical unit and not the "
                "population's average. Pass effects='marginal' for the average, or effects='none' to confirm."
            )
        return smooths
    if isinstance(effects, str) and effects in ("none", "marginal"):
        return smooths
    names = [effects] if isinstance(effects, str) or not np.iterable(effects) else list(effects)
    labels = [spec.label for spec in specs]
    for name in names:
        if name not in labels:
            raise unknown("effect", name, dict.fromkeys([*labels, "none", "marginal"]))
    return [i for i, label in enumerate(labels) if label in names or i in smooths]


class Request:
    """A checked request for predictions: the rows, the terms and the scale."""

    solution: Solution

    def __init__(self, solution: Solution, newdata: Any, type: str, effects: Effects, interval: str) -> None:
        model = solution.model
        if type not in ("link", "response"):
            raise unknown("type", type, ("link", "response"))
        if interval not in ("credible", "prediction"):
            raise unknown("interval", interval, ("credible", "prediction"))
        self.noisy, self.on_response = interval == "prediction", type == "response"
        self.linear = isinstance(model.family.link, Identity)
        if self.noisy and not (self.on_response or self.linear):
            raise ModelError(
                f"A new {model.family.name} observation has no link scale. "
                "Pass type='response' with interval='prediction'."
            )
        self.solution, self.placed = solution, model.place(newdata)
        self.terms = _chosen_terms(solution, self.placed, effects, self.on_response)
        marginal = isinstance(effects, str) and effects == "marginal" and (self.noisy or not self.linear)
        self.averaged = [i for i in range(len(model.specs)) if marginal and i not in self.terms]
        used, averaged = ([model.specs[i] for i in chosen] for chosen in (self.terms, self.averaged))
        complete = self.placed.complete(used, averaged=averaged)
        self.rows = np.flatnonzero(complete & self.placed.has_trials() if self.noisy else complete)
        self.of_predictor = not (self.on_response or self.noisy or self.averaged)
        self.family_error = None if self.of_predictor or self.linear else FamilyError.of(solution)
        if self.family_error is not None:
            self.solution = self.family_error.given

    def predictor(self, rows: Ints) -> Predictor:
        """The predictor of some complete rows."""
        return self.solution.predictor(self.placed.frame.take(rows), *self.placed.fixed(rows), self.terms)

    def spreads(self, rows: Ints) -> Floats | None:
        """The prior variance of the terms that are averaged over, at each point and row."""
        if not self.averaged:
            return None
        model = self.solution.model
        frame = self.placed.frame.take(rows).reset_index(drop=True)
        # Where a row does not say where it lies, any fitted place stands in, since only its variance counts.
        needed = {column for i in self.averaged for column in model.specs[i].index_columns}
        for column in sorted(needed):
            stand_in = model.frame[column].take(np.full(len(frame), len(model.frame) // 2)).reset_index(drop=True)
            if column not in frame:
                frame[column] = stand_in
            elif (known := frame[column].notna()).sum() < len(frame):
                frame[column] = tidy(frame[column].astype(object).where(known, stand_in.astype(object)))
        return self.solution.predictor(frame, [], np.zeros(len(rows)), self.averaged).prior_variances()

    def likelihood(self, rows: Ints) -> Rows:
        """The family on some rows. Their trials count only for a new observation."""
        return self.solution.model.likelihood.at(self.placed.observations(rows, response=False, trials=self.noisy))

    def family_errors(self, predictor: Predictor, likelihood: Rows, spreads: Floats | None) -> RowErrors | None:
        """What the family's parameters add to the uncertainty of some rows' mean."""
        if self.family_error is None or not isinstance(predictor, Combination):
            return None
        return self.family_error.in_rows(predictor, likelihood, spreads)

    def chunks(self) -> Iterator[Ints]:
        """The complete rows, a bounded number at a time."""
        anchors = 0 if self.family_error is None else len(self.family_error.anchors.weights)
        each = 8.0 + len(self.solution.weights) + 4 * anchors
        if len(self.rows) > 4 * _SAMPLED:  # a kriged row may read thousands of nodes
            each += self.predictor(self.rows[:: len(self.rows) // _SAMPLED]).entries_per_row()
        size = max(int(_CHUNK / each), 4 * _SAMPLED)
        return (self.rows[first : first + size] for first in range(0, len(self.rows), size))


def _columns(request: Request, rows: Ints, level: float) -> Floats:
    """The columns of the table for some complete rows."""
    predictor = request.predictor(rows)
    eta = predictor.marginals()
    if request.of_predictor:
        return mean_columns(eta, level)
    likelihood, spreads, values = request.likelihood(rows), request.spreads(rows), request.solution.family_values
    errors = request.family_errors(predictor, likelihood, spreads)

    def columns_of_mean(eta: Marginals, spreads: Floats | None) -> Floats:
        linked = link_of_mean(eta, likelihood, values, spreads)
        linked = linked if errors is None else errors.added_to(linked)
        if not request.on_response:
            return mean_columns(linked, level)
        if request.linear:
            mean, *rest = mean_columns(linked, level)
            return np.array([linked.quantile(0.5), *rest, mean])
        return transformed_columns(linked, likelihood.family.link.inverse, level)

    columns = columns_of_mean(eta, spreads)
    if request.noisy:
        if spreads is not None:  # a new observation has its own value of each averaged term
            eta = widened(eta, spreads)
            columns[1] = columns_of_mean(eta, None)[1]
        columns *= likelihood.observations.trials
        columns[1:4] = predictive_columns(eta, likelihood, values, columns[0], columns[1], level)
    return columns


def _draws(request: Request, points: Ints, rng: np.random.Generator) -> Floats:
    """A joint draw of the complete rows at each listed point."""
    predictor = request.predictor(request.rows)
    draws = predictor.draws(points, rng)
    if request.of_predictor:
        return draws
    likelihood, spreads = request.likelihood(request.rows), request.spreads(request.rows)
    for point in np.unique(points):
        own, values = points == point, request.solution.family_values[point]
        eta, spread = draws[own], None if spreads is None else spreads[point]
        if request.noisy:
            eta = eta if spread is None else eta + np.sqrt(spread) * rng.standard_normal(eta.shape)
            draws[own] = likelihood.simulate(rng, eta, values)
        else:
            draws[own] = mean_response(likelihood, eta, values, spread)
    if request.noisy:
        return draws
    if (errors := request.family_errors(predictor, likelihood, spreads)) is not None:
        draws = likelihood.family.link.inverse(link_of(likelihood, draws) + errors.draws(points, rng))
    return draws if request.on_response else link_of(likelihood, draws)


def predict(request: Request, level: float) -> pd.DataFrame:
    """The table for each row, which is NaN where a row is incomplete."""
    tails(level)
    names = COLUMNS.insert(4, "mean") if request.on_response else COLUMNS
    columns = np.full((len(names), len(request.placed.index)), np.nan)
    with request.solution.workers("Predicting"):
        for rows in request.chunks():
            columns[:, rows] = _columns(request, rows, level)
    return pd.DataFrame(columns.T, index=request.placed.index, columns=names, copy=False)


def predict_draws(request: Request, count: int, rng: np.random.Generator) -> Floats:
    """Joint draws, of shape (count, rows)."""
    require_whole(count, "n", 1)
    solution, rows = request.solution, request.rows
    limits.require_memory(24.0 * count * len(request.placed.index), "These draws", "Ask for fewer draws or fewer rows.")
    result, points = np.full((count, len(request.placed.index)), np.nan), solution.points(rng, count)
    if not rows.size:
        return result
    with solution.workers("Drawing"):
        result[:, rows] = _draws(request, points, rng)
    return result


def contrast(
    solution: Solution,
    a: Any,
    b: Any,
    type: str,
    effects: Effects,
    interval: str,
    level: float,
    rng: np.random.Generator,
) -> pd.DataFrame:
    """The average prediction over one frame less that over another."""
    tails(level)
    frames = as_frame(a), as_frame(b)
    if unshared := (set(frames[0].columns) ^ set(frames[1].columns)) & set(solution.model.columns):
        raise ModelError(
            f"Only one of the two frames has the columns {show(sorted(unshared))}. Give both the same columns."
        )
    request = Request(solution, pd.concat(frames, ignore_index=True), type, effects, interval)
    second = request.rows >= len(frames[0])
    if second.all() or not second.any():
        raise ModelError("Each frame of a contrast needs at least one row with no missing value.")
    if (total := len(request.placed.index)) > len(request.rows):
        warn(f"The contrast leaves out {total - len(request.rows)} of the frames' {total} rows, for missing values.")
    shares = np.where(second, -1 / second.sum(), 1 / (~second).sum())
    if not (request.noisy or request.averaged) and (request.linear or not request.on_response):
        with solution.workers("Contrasting"):
            return table(mean_columns(request.predictor(request.rows).weighted_sum(shares, rng), level), ["contrast"])
    size = max(2**25 // len(request.placed.index), 20)
    batches = (
        predict_draws(request, min(size, _CONTRAST_DRAWS - first), rng) for first in range(0, _CONTRAST_DRAWS, size)
    )
    differences = np.concatenate([draws[:, request.rows] @ shares for draws in batches])
    columns = median_columns(differences[:, None], level)
    if not request.on_response:
        columns[0] = differences.mean()
    return table(columns, ["contrast"])

"""Any rows, new or fitted, as a model sees them."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from nestlap.arrays import Floats, Ints, Mask, Matrix
from nestlap.data import as_frame
from nestlap.data.expressions import Expression
from nestlap.data.frames import absent, misplaced, select
from nestlap.errors import ModelError, RowsError, show, warn
from nestlap.families import Observations
from nestlap.model.recipe import columns_of
from nestlap.model.response import counts
from nestlap.model.rows import gaps
from nestlap.terms.protocol import TermSpec

if TYPE_CHECKING:
    from nestlap.model.model import Model


class Placed:
    """The rows of `newdata`, or all the caller's rows if that is None.

    Attributes
    ----------
    index : Index
        The caller's.
    frame : DataFrame
        Those of the model's columns that the rows have, tidied, on a range index.
    """

    def __init__(self, model: "Model", newdata: Any) -> None:
        self._model, self._is_new = model, newdata is not None
        self._given = as_frame(newdata) if self._is_new else model.recipe.data
        self.index = self._given.index
        self.frame = select(self._given, [name for name in model.columns if name in self._given.columns])

    def complete(self, specs: Sequence[TermSpec], fixed: bool = True, averaged: Sequence[TermSpec] = ()) -> Mask:
        """The rows that have all that these terms read, and with `fixed` all that the fixed effects and offsets do.

        Terms that are `averaged` over need only their covariates.
        """
        recipe = self._model.recipe
        needed = recipe.term_columns(specs) + (columns_of(recipe.linear_expressions()) if fixed else [])
        needed += [name for spec in averaged for name in recipe.term_columns([spec]) if name not in spec.index_columns]
        self._require(needed, "the prediction")
        needed += [name for name in columns_of(recipe.zero_expressions()) if fixed and name in self.frame.columns]
        complete = ~np.any([np.zeros(len(self.index), dtype=bool), *gaps(self.frame, needed).values()], axis=0)
        if fixed and not self._is_new:
            complete[self._unpredictable(np.flatnonzero(complete & ~self._model.observed))] = False
        return complete

    def has_trials(self) -> Mask:
        """The rows that can be simulated. New rows must all be, so `observations` refuses any that cannot."""
        given = self._model.recipe.trials
        if self._is_new or given is None:
            return np.ones(len(self.index), dtype=bool)
        if not isinstance(given, str):
            return ~np.isnan(given)
        return self.frame[columns_of(self._model.recipe.bound(codes=[given]))].notna().all(axis=1).to_numpy()

    def _unpredictable(self, left_out: Ints) -> Ints:
        """Those of the rows outside the likelihood that have a level with no coefficient, or the log of zero."""
        rows = left_out
        while len(rows):
            try:
                self._model.linear.replay(self._take(rows))
                break
            except RowsError as error:
                warn(f"Some rows that were not fitted cannot be predicted, and give NaN. {error}")
                rows = rows[~error.rows]
        return np.setdiff1d(left_out, rows)

    def require_not_misplaced(self, columns: Iterable[str]) -> None:
        """Refuse rows that seem to lack these columns only by a slip, such as a stray space in a name."""
        others = self._given.iloc[:0].drop(columns=self.frame.columns)
        for name in columns:
            if cause := misplaced(name, others):
                raise ModelError(f"newdata has no column {name!r}. {cause} To do without it, pass effects='none'.")

    def fixed(self, rows: Ints) -> tuple[list[Matrix], Floats]:
        """For some complete rows, the columns of the fixed effects' nodes, and the offset with X @ centre in it."""
        matrix, offset = self._model.linear.replay(self._take(rows))
        return self._model.fixed.blocks_of(matrix), offset + matrix @ self._model.fixed.centre

    def observations(self, rows: Ints, response: bool, trials: bool = True) -> Observations:
        """What the family reads of some complete rows.

        Without `response`, y is NaN and the weights are 1. Without `trials` as well, each row is one trial.
        """
        model, frame = self._model, self._take(rows)
        y: Floats = np.full(len(frame), np.nan)
        weights: Floats = np.ones(len(frame))
        tries = self._counts(model.recipe.trials if trials or response else None, "trials", rows, frame)
        if response:
            self._require(model.response.columns, "the response")
            y, weights = model.response(frame), self._counts(model.recipe.weights, "weights", rows, frame)
            model.family.check(y, None if model.recipe.trials is None else tries, model.response_name)
        if model.zero is None:
            return Observations(y, tries, weights)
        self._require(columns_of(model.recipe.zero_expressions()), "zero_inflation=")
        design, offset = model.zero.replay(frame)
        return Observations(y, tries, weights, design.toarray(), offset)

    def _take(self, rows: Ints) -> pd.DataFrame:
        """Some rows under the caller's labels, which messages quote."""
        return self.frame.take(rows).set_axis(self.index[rows])

    def _counts(self, given: str | Floats | None, argument: str, rows: Ints, frame: pd.DataFrame) -> Floats:
        if isinstance(given, str):
            expression = Expression(given, self._model.recipe.data, self._model.recipe.functions)
            self._require(expression.columns, f"each row's {argument}")
            for name, gap in gaps(frame, expression.columns).items():
                if gap.any():
                    raise ModelError(
                        f"{name!r} is missing in the rows {show(frame.index[gap])}, which need {argument}."
                    )
            return counts(expression, argument, frame)
        if given is not None and self._is_new:
            raise ModelError(
                f"The model took its {argument} from an array, so new rows have none. Fit it with {argument}= as the "
                "name of a column, and give newdata that column."
            )
        return counts(None if given is None else given[rows], argument, frame)

    def _require(self, columns: Sequence[str], purpose: str) -> None:
        if lacking := [name for name in dict.fromkeys(columns) if name not in self.frame.columns]:
            raise ModelError(
                f"newdata lacks {show(lacking, 20)}, needed for {purpose}. {absent(lacking[0], self._given)}"
            )

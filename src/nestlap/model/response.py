"""The response of a formula, with its trials and frequency weights."""

import ast
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from nestlap.arrays import Floats
from nestlap.data import numeric, tidy
from nestlap.data.columns import is_text
from nestlap.data.expressions import Code, Expression
from nestlap.data.factors import finite, numbers_of, per_row
from nestlap.data.levels import distinct, match
from nestlap.errors import ModelError, show
from nestlap.families import Family

_OUTCOMES = {
    **dict.fromkeys(("yes", "y", "true", "t", "success", "present", "1"), 1.0),
    **dict.fromkeys(("no", "n", "false", "f", "failure", "absent", "0"), 0.0),
}


def response_code(text: str) -> tuple[str, str | None]:
    """The code of the response, and of the trials that ``cbind(successes, failures)`` implies."""
    code = Code(text)
    call = code.tree
    if not (isinstance(call, ast.Call) and code.name(call.func) == "cbind"):
        return text, None
    if len(call.args) != 2 or call.keywords:
        raise ModelError(f"{text} must hold two expressions: cbind(successes, failures).")
    successes, failures = call.args
    # With cbind(y, n - y), new rows need only n.
    if (
        isinstance(failures, ast.BinOp)
        and isinstance(failures.op, ast.Sub)
        and code.text(failures.right) == code.text(successes)
    ):
        return code.text(successes), code.text(failures.left)
    return code.text(successes), code.text(ast.BinOp(successes, ast.Add(), failures))


class Response:
    """A response as numbers, with the reading of its labels learnt once.

    Attributes
    ----------
    name : str
    columns : tuple of str
    values : ndarray
        For the frame that it learnt from.
    notes : list of str
        Which label is the success, if the response has labels.
    """

    def __init__(
        self, code: str, frame: pd.DataFrame, trials: Floats, family: Family, functions: Mapping[str, Any]
    ) -> None:
        self._expression = Expression(code, frame, functions)
        self.name, self.columns = self._expression.text, self._expression.columns
        self._labels: pd.Index | None = None
        self._whole = family.discrete
        self.notes: list[str] = []
        column = self._column(frame)
        binary = family.takes_trials and trials.max() <= 1
        if binary and (is_text(column) or isinstance(column.dtype, pd.CategoricalDtype)):
            self._learn_labels(column)
        elif binary and column.dtype.kind == "b":
            self.notes.append(f"A success is {self.name} = True.")
        self.values = self._numbers(column, frame)

    def __call__(self, frame: pd.DataFrame) -> Floats:
        """The response of other complete rows."""
        return self._numbers(self._column(frame), frame)

    def _column(self, frame: pd.DataFrame) -> pd.Series:
        return tidy(per_row(self._expression(frame), self.name, frame))

    def _learn_labels(self, column: pd.Series) -> None:
        labels = distinct(column.dropna())[1]
        outcomes = _outcomes(labels)
        if np.isnan(outcomes).any():
            numbers = pd.to_numeric(labels.to_series().astype(str), errors="coerce")
            if isinstance(column.dtype, pd.CategoricalDtype) and 2 in (len(labels), len(column.dtype.categories)):
                labels, outcomes = labels if len(labels) == 2 else column.dtype.categories, np.array([0.0, 1.0])
            elif numbers.notna().any():  # counts held as text
                return
            else:
                raise ModelError(
                    f"The response {self.name!r} holds the labels {show(labels)}, and which is the success is not "
                    f"known. Say so, as in I({self.name} == {str(labels[-1])!r}), and make any gaps missing."
                )
        self._labels, self._outcomes = labels, outcomes
        if outcomes.any():
            self.notes.append(f"A success is {self.name} = {show(labels[outcomes == 1])}.")

    def _numbers(self, column: pd.Series, frame: pd.DataFrame) -> Floats:
        if self._labels is None or column.isna().any():
            values = finite(column, self.name, frame)
            return _without_rounding_noise(values) if self._whole and column.dtype.kind == "f" else values
        codes, labels = distinct(column)
        outcomes, places = _outcomes(labels), match(labels.to_series(), self._labels)
        known = places < len(self._labels)
        outcomes[known] = self._outcomes[places[known]]
        if np.isnan(outcomes).any():
            raise ModelError(
                f"The response {self.name!r} holds {show(labels[np.isnan(outcomes)])}, not {show(self._labels)}."
            )
        return outcomes[codes]


def _without_rounding_noise(values: Floats) -> Floats:
    """Counts such as 49 * (1 / 49), which miss a whole number by the last digits, as that number."""
    whole = np.round(values)
    return np.where(np.abs(values - whole) <= 1e-12 * np.abs(whole), whole, values)


def _outcomes(labels: pd.Index) -> Floats:
    return np.array([_OUTCOMES.get(str(label).strip().lower(), np.nan) for label in labels.tolist()])


def per_row_argument(given: Any, argument: str, data: pd.DataFrame) -> str | Floats | None:
    """`trials=` or `weights=` as the code of an expression, or as one number for each row of the data."""
    if given is None or isinstance(given, str):
        return None if given is None else f"`{given}`"
    if isinstance(given, int | float | np.number):
        return repr(float(given))
    if np.ndim(given) != 1 or len(given) != len(data):
        raise ModelError(
            f"{argument}= takes a column's name or one number for each of the {len(data)} rows, "
            f"and was given something of shape {np.shape(given)}."
        )
    require_aligned(given, argument, data)
    return numeric(pd.Series(given if isinstance(given, pd.Series) else np.asanyarray(given), name=argument)).copy()


def require_aligned(given: Any, argument: str, data: pd.DataFrame) -> None:
    """Refuse a Series whose labels and positions would match it to different rows."""
    if isinstance(given, pd.Series) and _reordered(given.index, data.index):
        raise ModelError(
            f"{argument}= has the data's row labels in another order. Pass {argument}.loc[data.index] to match "
            f"by label, or {argument}.to_numpy() to match by position."
        )


def _reordered(first: pd.Index, second: pd.Index) -> bool:
    return not first.equals(second) and second.is_unique and bool(second.isin(first).all())


def counts(source: Expression | Floats | None, argument: str, frame: pd.DataFrame) -> Floats:
    """Trials or weights for some complete rows: whole numbers from zero, and 1 by default."""
    if source is None or not len(frame):
        return np.ones(len(frame))
    with np.errstate(invalid="ignore"):
        values = _without_rounding_noise(numbers_of(source, frame) if isinstance(source, Expression) else source)
    bad = ~np.isfinite(values) | (values < 0) | (values != np.round(values))
    if bad.any():
        name = f" ({source.text})" if isinstance(source, Expression) else ""
        meaning = (
            "how many times a row occurred, not precisions or survey weights" if argument == "weights" else "counts"
        )
        raise ModelError(
            f"The {argument}{name} hold negative or fractional values: {show(values[bad])} in the rows "
            f"{show(frame.index[bad])}. They must be whole numbers, since they are {meaning}."
        )
    return values

"""The factors of a formula's terms: expressions whose values are numbers or levels, and their columns."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms.contrasts import Contrasts, CustomContrasts, TreatmentContrasts
from formulaic.utils.cast import as_columns
from scipy import sparse

from nestlap import limits
from nestlap.arrays import Floats, Ints, Matrix
from nestlap.data.columns import is_text, numeric, tidy
from nestlap.data.expressions import Expression
from nestlap.data.levels import distinct, match
from nestlap.data.transforms import Categories
from nestlap.errors import ModelError, RowsError, show

TOO_MANY_COEFFICIENTS = "Make a factor with many levels a grouped term, as in (1 | g)."


class Numbers:
    """A factor of one or more numeric columns."""

    def __init__(self, name: str, value: Any) -> None:
        columns, about = _split(value), getattr(value, "__formulaic_metadata__", None)
        self.name = name
        self._fields = list(columns) if isinstance(columns, dict) else None
        if self._fields == []:
            raise ModelError(f"{name} gives no columns. Raise its degree, or remove it.")
        self.spans_intercept = bool(about and about.spans_intercept)
        self._dropped = about.drop_field if about else None

    def names(self, reduced: bool) -> list[str]:
        """The names of its columns."""
        if self._fields is None:
            return [self.name]
        return [f"{self.name}[{field}]" for field in self._fields if not (reduced and field == self._dropped)]

    def read(self, value: Any, frame: pd.DataFrame) -> Floats:
        """The expression's value as finite numbers, of shape (rows, columns)."""
        columns = _split(value)
        parts = columns.values() if isinstance(columns, dict) else [columns]
        arrays = [finite(per_row(part, self.name, frame), self.name, frame) for part in parts]
        return arrays[0][:, None] if len(arrays) == 1 else np.column_stack(arrays)

    def columns(self, values: Floats, reduced: bool, as_sparse: bool) -> Matrix:
        """Its columns, from what `read` gave."""
        if reduced and self._fields:
            values = values[:, [field != self._dropped for field in self._fields]]
        return sparse.csr_array(values) if as_sparse else values


class Factor:
    """A factor of levels, coded by formulaic's contrasts."""

    spans_intercept = True

    def __init__(self, name: str, value: Any, frame: pd.DataFrame) -> None:
        options = value if isinstance(value, Categories) else Categories(value)
        self.name = name
        _, self._levels = distinct(self._labels(value, frame))
        limits.require_at_most(len(self._levels), limits.COEFFICIENTS, f"levels of {name}", TOO_MANY_COEFFICIENTS)
        self._codings: dict[bool, tuple[list[str], Matrix]] = {}
        try:
            if options.levels is not None:
                stated = pd.Index(list(options.levels)).unique()
                self._levels = stated[match(stated.to_series(), self._levels) < len(self._levels)]
            for reduced in (False, True):
                self._codings[reduced] = self._coding(options.contrasts, reduced)
        except (ValueError, TypeError, IndexError) as error:
            raise ModelError(f"Cannot code {name}, with the levels {show(self._levels)}: {error}") from error

    def _coding(self, given: Any, reduced: bool) -> tuple[list[str], Matrix]:
        contrasts = TreatmentContrasts() if given is None else given() if isinstance(given, type) else given
        contrasts = contrasts if isinstance(contrasts, Contrasts) else CustomContrasts(contrasts)
        levels = self._levels.tolist()
        if reduced and len(levels) == 1:
            return [], np.zeros((1, 0))
        form = contrasts.get_factor_format(levels, reduced_rank=reduced)
        fields = contrasts.get_coding_column_names(levels, reduced_rank=reduced)
        many = len(levels) > 100
        matrix = contrasts.get_coding_matrix(levels, reduced_rank=reduced, sparse=many)
        names = [form.format(name=self.name, field=field) for field in fields]
        return names, sparse.csr_array(matrix, dtype=float) if many else np.asarray(matrix, dtype=float)

    def _labels(self, value: Any, frame: pd.DataFrame) -> pd.Series:
        labels = tidy(per_row(value.data if isinstance(value, Categories) else value, self.name, frame))
        if (missing := labels.isna().to_numpy()).any():
            raise ModelError(f"{self.name} has no level in the rows {show(frame.index[missing])}. Give each row one.")
        return labels

    def names(self, reduced: bool) -> list[str]:
        """The names of its columns."""
        return self._codings[reduced][0]

    def read(self, value: Any, frame: pd.DataFrame) -> Ints:
        """The expression's value as the code of each row's level."""
        labels = self._labels(value, frame)
        codes = match(labels, self._levels)
        if (unseen := codes >= len(self._levels)).any():
            raise RowsError(
                f"{self.name} has no coefficient for {show(labels[unseen].unique())}: its levels in the fitted rows "
                f"are {show(self._levels, 10)}. Leave those rows out, or use a grouped term, which takes new levels.",
                unseen,
            )
        return codes

    def columns(self, codes: Ints, reduced: bool, as_sparse: bool) -> Matrix:
        """Its columns, from what `read` gave."""
        coding = self._codings[reduced][1]
        if as_sparse:
            return sparse.csr_array(coding)[codes]
        return (coding if isinstance(coding, np.ndarray) else coding.toarray()).take(codes, axis=0)


def learn(name: str, value: Any, frame: pd.DataFrame) -> Numbers | Factor:
    """The kind of factor that an expression's value calls for."""
    if isinstance(value, Categories):
        return Factor(name, value, frame)
    if not isinstance(_split(value), dict):
        column = tidy(per_row(value, name, frame))
        if is_text(column) or isinstance(column.dtype, pd.CategoricalDtype):
            return Factor(name, column, frame)
    return Numbers(name, value)


def per_row(value: Any, name: str, frame: pd.DataFrame) -> pd.Series:
    """A value as a named series, with one entry for each row. A single number is repeated."""
    value = getattr(value, "__wrapped__", value) if hasattr(value, "__formulaic_metadata__") else value
    if isinstance(value, int | float | np.number):
        value = np.full(len(frame), value, dtype=float)
    is_array = isinstance(value, np.ndarray | pd.Series | pd.Index | pd.api.extensions.ExtensionArray)
    if not (is_array or isinstance(value, list)) or getattr(value, "ndim", 1) != 1 or len(value) != len(frame):
        raise ModelError(f"{name} must give one value for each row, and gives {value!r:.60}.")
    if isinstance(value, pd.Series) and value.name == name:
        return value
    return pd.Series(value.array if isinstance(value, pd.Series) else value, name=name, copy=False)


def finite(column: pd.Series, name: str, frame: pd.DataFrame) -> Floats:
    """A column as numbers, none of them infinite or undefined."""
    values = numeric(column)
    if not np.isfinite(values).all():
        bad = ~np.isfinite(values)
        raise RowsError(
            f"{name} is not finite ({show(np.unique(values[bad]))}) in {bad.sum()} of the rows: "
            f"{show(frame.index[bad])}. Look for inf, a division by zero, or the log or root of zero or less; "
            "correct those values or make them missing.",
            bad,
        )
    return values


def require_replayable(expression: Expression, frame: pd.DataFrame) -> None:
    """Refuse an expression whose value in a row depends on the other rows, as seen on a few subsets."""
    if expression.plain:
        return
    n = len(frame)
    whole = _table(expression(frame), expression.text, frame)
    for rows in ([0], [n // 2], [n - 1], np.arange(n - 1, -1, -max(2, n // 200))):
        try:
            part = _table(expression(frame.iloc[rows]), expression.text, frame.iloc[rows])
            same = len(part) == len(whole) and all(_agree(a, b[rows]) for a, b in zip(part, whole, strict=True))
        except ModelError:
            same = False
        if not same:
            raise ModelError(
                f"{expression.text} depends on the other rows, so it cannot be replayed on new data. Use center(x), "
                "scale(x), poly(x, 2) or bs(x, df=5), which remember the fitted rows, or compute it as a column."
            )


def numbers_of(expression: Expression, frame: pd.DataFrame) -> Floats:
    """The value of an expression that must be one finite number a row."""
    return finite(per_row(expression(frame), expression.text, frame), expression.text, frame)


def _split(value: Any) -> Any:
    """A dict of columns if the value has several, and otherwise the value."""
    if not isinstance(value, Mapping) and getattr(value, "ndim", 1) != 2:
        return value
    return {field: column for field, column in as_columns(value).items() if not str(field).startswith("__")}


def _table(value: Any, name: str, frame: pd.DataFrame) -> list[Any]:
    columns = _split(value.data if isinstance(value, Categories) else value)
    return [per_row(c, name, frame).to_numpy() for c in (columns.values() if isinstance(columns, dict) else [columns])]


def _agree(part: Any, whole: Any) -> bool:
    if part.dtype.kind == "f" and whole.dtype.kind == "f":
        return np.allclose(part, whole, rtol=1e-9, atol=1e-12 * np.abs(whole).max(), equal_nan=True)
    return part.tolist() == whole.tolist()

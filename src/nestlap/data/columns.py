"""One column of any dtype, as plain numbers or labels."""

import re
import unicodedata
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from nestlap.arrays import Floats
from nestlap.errors import ModelError, show, warn

_NUMBER_OBJECTS = {"integer": "Int64", "floating": float, "mixed-integer-float": float, "decimal": float}
_DRESSED_NUMBER = re.compile(r"[<>]?\s?[-+]?[$€£]?\s?[.,]?\d[\d.,' \xa0]*([eE][-+]?\d+)?\s?[%$€£]?")
_MISSING_WORD = re.compile(r"n[./]?[ad]\.?|nan|null|missing|[-–—.?*]+|#.+", re.IGNORECASE)
_WITH_COMMA = re.compile(r"[-+]?[\d.]*,\d[\d.,]*([eE][-+]?\d+)?")
_MEASUREMENT = re.compile(r"[-+]?\d*[.,]\d+\s?[^\d\s]{1,6}|\d{1,4}([-/.])\d\d?\1\d{1,4}([ T]\d.*)?")  # or a date
_BLANKS = ("", "nan", "<NA>", "NaT")  # the last three are what .astype(str) makes of a missing value
_INVISIBLE = dict.fromkeys(map(ord, "\0\xad\u200b\u200e\u200f\ufeff"))
_FEW_LEVELS = 20


def is_text(column: pd.Series) -> bool:
    """Whether a tidy column holds text or other objects."""
    return column.dtype == object or isinstance(column.dtype, pd.StringDtype)


def tidy(column: pd.Series) -> pd.Series:
    """A column in numpy's dtype where one can hold it, with blank text as missing.

    Integers and booleans that have gaps stay nullable, so that they are exact once the gaps are dropped.
    """
    dtype: Any = column.dtype
    if isinstance(dtype, np.dtype) and dtype.kind not in "OS":
        return column if dtype.isnative else column.astype(dtype.newbyteorder("="))
    if isinstance(dtype, pd.SparseDtype):
        return tidy(_like(column, np.asarray(column)))
    if dtype.kind == "f":
        return _like(column, column.to_numpy(dtype.numpy_dtype, na_value=np.nan))
    if dtype.kind in "iub":
        return column if column.isna().any() else _like(column, column.to_numpy(dtype.numpy_dtype))
    if isinstance(dtype, pd.ArrowDtype):
        return tidy(_like(column, column.array.__arrow_array__().to_pandas().array))
    if isinstance(dtype, pd.CategoricalDtype):
        blank = _blanks(dtype.categories)
        return column.cat.remove_categories(blank) if blank else column
    if not is_text(column) and dtype.kind != "S":
        return column
    held = infer_dtype(column, skipna=True)
    if held == "bytes":
        return tidy(column.astype(object).str.decode("utf-8", errors="replace"))
    if held in _NUMBER_OBJECTS or held == "boolean":
        try:
            return tidy(column.where(column.notna(), None).astype(_NUMBER_OBJECTS.get(held, "boolean")))  # type: ignore[call-overload]
        except (OverflowError, TypeError):  # integers past 64 bits can only be labels
            return column
    try:
        blank = _blanks(pd.Index(column.unique()))
    except TypeError as error:
        raise ModelError(f"The column {column.name!r} must hold one number or label a row: {error}.") from error
    return tidy(column.mask(column.isin(blank))) if blank else column


def stripped(column: pd.Series) -> pd.Series:
    """A tidy column without the spaces around its text."""
    if not is_text(column):
        return column
    codes, labels = pd.factorize(column, use_na_sentinel=False)
    before = labels.tolist()
    after = [label.strip() if isinstance(label, str) else label for label in before]
    return column if after == before else _like(column, np.array(after, dtype=object)[codes])


def numeric(column: pd.Series) -> Floats:
    """A column as floats, with NaN where it is missing.

    Numbers held as objects, text, categories, or in a nullable or Arrow dtype are converted.
    Anything else raises a `ModelError` that shows the offending values.
    """
    column = tidy(column)
    if column.dtype.kind in "fiub":
        return column.to_numpy(dtype=float, na_value=np.nan)
    if column.dtype.kind in "mMc" or isinstance(column.dtype, pd.PeriodDtype):
        raise ModelError(
            f"{column.name!r} must be real numbers, but its type is {column.dtype}. Convert dates and durations "
            "to numbers, as with (t - t.min()).dt.days, or use them in a temporal term."
        )
    codes, labels, numbers = _read(column)
    bad = labels[np.isnan(numbers)].tolist()
    if bad:
        raise _not_numbers(column, bad, "")
    return np.append(numbers, np.nan)[codes]


def holds_numbers(column: pd.Series, *, alone: bool) -> bool:
    """Whether a text covariate is meant as numbers. Text that is nearly all numbers is refused.

    Whole numbers written as text may be codes, if the column stands `alone` as a term.
    """
    codes, labels, numbers = _read(column)
    read = ~np.isnan(numbers)
    if read.all():
        if not alone or (numbers != np.round(numbers)).any() or infer_dtype(column) != "string":
            return True
        if labels.str.match(r"0\d").any():
            return False
        many = len(labels) > _FEW_LEVELS
        warn(
            f"{column.name!r} holds whole numbers as text ({show(labels, 3)}), and is taken as "
            f"{'a number' if many else 'a factor'}. Write C({column.name}) for a factor, or convert it with "
            "pandas.to_numeric for a slope."
        )
        return many
    if len(labels) > _FEW_LEVELS and labels.map(_MEASUREMENT.fullmatch).notna()[codes].mean() > 0.6:
        raise ModelError(
            f"{column.name!r} holds dates, or numbers with units, as text: {show(labels, 3)}. That would be a factor "
            f"of {len(labels)} levels. Convert it to numbers, or if it is a factor, write C({column.name})."
        )
    dressed = read | np.array([bool(_DRESSED_NUMBER.fullmatch(label)) for label in labels])
    share = dressed[codes].mean()
    only_gaps = dressed.any() and all(_MISSING_WORD.fullmatch(label) for label in labels[~dressed])
    if only_gaps or share > 0.95 or (share > 0.6 and dressed.sum() >= 8):
        raise _not_numbers(column, labels[~read].tolist(), f" If it is a factor, write C({column.name}).")
    return False


def require_comparable(column: pd.Series, label: str) -> None:
    """Refuse the comparison of a column with a label that only a slip keeps from matching."""
    if column.dtype.kind in "fiub":
        raise ModelError(f"{column.name!r} holds {column.dtype}, and never equals the text {label!r}. Unquote it.")
    held = [value for value in column.unique().tolist() if isinstance(value, str)]
    if label not in held and (twins := [value for value in held if folded(value) == folded(label)]):
        raise ModelError(f"{column.name!r} never equals {label!r}, but holds {show(twins)}. Spell them alike.")


def as_seen(label: str) -> str:
    """A label without what the eye cannot tell: odd or doubled spaces, invisible marks and the encoding of accents."""
    return " ".join(unicodedata.normalize("NFC", label).translate(_INVISIBLE).split())


def folded(label: object) -> str:
    """A label without what people vary by accident: case, spaces, leading zeros and what is invisible."""
    return as_seen(str(label)).replace(" ", "").casefold().lstrip("0")


def warn_of_case(column: pd.Series) -> None:
    """Warn of text labels that differ only in case, which may be slips, or may be genotypes."""
    labels = pd.Index(column.dropna().unique()).astype(str).str.strip().unique()
    lower = labels.str.lower()
    if not lower.is_unique:
        twins = sorted(labels[lower.duplicated(keep=False)], key=str.lower)
        warn(
            f"Labels of {column.name!r} differ only in case ({show(twins, 6)}), and are kept apart. Merge them with "
            ".str.lower(), or confirm that they differ with .astype('category')."
        )


def _like(column: pd.Series, values: Any) -> pd.Series:
    return pd.Series(values, index=column.index, name=column.name, copy=False)


def _blanks(labels: pd.Index) -> list[str]:
    if labels.dtype.kind != "O":
        return []
    return [label for label in labels.tolist() if isinstance(label, str) and label.strip() in _BLANKS]


def _read(column: pd.Series) -> tuple[Any, pd.Index, Floats]:
    """Each row's code, the distinct values as text, and the numbers that they spell or NaN."""
    codes, distinct = pd.factorize(column)
    labels = pd.Index([str(value).strip().replace("−", "-") for value in distinct.tolist()], dtype=object)
    spelled = pd.notna(pd.to_numeric(labels.to_numpy(), errors="coerce"))
    return codes, labels, np.where(spelled, labels, np.nan).astype(float)  # to_numeric itself can lose the last digit


def _not_numbers(column: pd.Series, bad: list[str], alternative: str) -> ModelError:
    others = [label for label in bad if not _WITH_COMMA.fullmatch(label)]
    remedy = "Correct them, or make them missing with pandas.to_numeric(..., errors='coerce')."
    if len(others) < len(bad):
        remedy = "Read the file with decimal=',' for decimal commas, or thousands=',' for thousands separators."
        remedy += f" List {show(others)} in na_values=." if others else ""
    return ModelError(f"{column.name!r} must be numbers, but holds {show(bad)}. {remedy}{alternative}")

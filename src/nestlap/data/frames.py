"""Tables of any kind as pandas frames, and the reasons why a column is not in one."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from nestlap import limits
from nestlap.data.columns import folded, tidy
from nestlap.errors import ModelError, show, unknown

_SEPARATORS = {";": "sep=';' (and decimal=',' for decimal commas)", "\t": r"sep='\t'", ",": "sep=','", "|": "sep='|'"}
_STRAY = " \t\r\n\xa0\ufeff\"'"


def as_frame(data: Any) -> pd.DataFrame:
    """A table as a pandas frame whose column names are text.

    Parameters
    ----------
    data : pandas or polars DataFrame, pyarrow Table, dict of arrays, or structured array

    Returns
    -------
    DataFrame
        It may share memory with `data`.
    """
    if isinstance(data, pd.DataFrame):
        frame = data
    elif isinstance(data, Mapping) or (isinstance(data, np.ndarray) and data.dtype.names):
        try:
            frame = pd.DataFrame(dict(data) if isinstance(data, Mapping) else data)
        except ValueError as error:
            raise ModelError(f"The data must hold one array for each column, all of one length: {error}.") from error
    elif hasattr(data, "get_columns"):
        frame = pd.DataFrame({column.name: _from_polars(column) for column in data.get_columns()}, copy=False)
    elif hasattr(data, "to_pandas") and hasattr(data, "schema"):
        frame = data.to_pandas()
        # The conversion lists unordered categories as they first appear, which would depend on the order of rows.
        for name, column in frame.select_dtypes("category").items():
            if not column.cat.ordered:
                frame[name] = column.cat.reorder_categories(column.cat.categories.sort_values())
    else:
        raise ModelError(
            f"The data must be a pandas or polars DataFrame or a dict of arrays, not a {type(data).__name__}. "
            "Read a file with pandas.read_csv, and collect a lazy frame, first."
        )
    if frame.columns.nlevels > 1:
        raise ModelError("The data have several rows of column names. Give each column one name.")
    limits.require_at_most(len(frame), limits.ROWS, "rows", "Merge identical rows with weights= or trials=.")
    return frame if all(isinstance(name, str) for name in frame.columns.tolist()) else frame.rename(columns=str)


def _from_polars(column: Any) -> Any:
    """A polars column through numpy, since its own conversion to pandas needs pyarrow."""
    import polars as pl

    if column.dtype == pl.Enum:
        return pd.Categorical(column.to_numpy(), column.dtype.categories.to_list(), ordered=True)
    if column.dtype == pl.Categorical:
        return pd.Categorical(column.to_numpy())
    if column.dtype == pl.Datetime and column.dtype.time_zone:
        return pd.DatetimeIndex(column.to_numpy(), tz="UTC").tz_convert(column.dtype.time_zone)
    if column.dtype.is_integer() and column.has_nulls():  # floats would merge long ids
        return pd.arrays.IntegerArray(column.fill_null(0).to_numpy(), column.is_null().to_numpy())
    return column.to_list() if column.dtype.is_nested() else column.to_numpy()


def select(frame: pd.DataFrame, names: Iterable[str]) -> pd.DataFrame:
    """Some columns, tidied, on a range index."""
    columns = {name: tidy(column_of(frame, name)).array for name in names}
    return pd.DataFrame(columns, index=pd.RangeIndex(len(frame)), copy=False)


def column_of(frame: pd.DataFrame, name: str) -> pd.Series:
    """The one column of this name."""
    if name not in frame.columns:
        raise absent(name, frame)
    column: Any = frame[name]
    if column.ndim > 1:
        raise ModelError(f"The data have {column.shape[1]} columns named {name!r}. Rename or drop the duplicates.")
    return column


def misplaced(name: str, frame: pd.DataFrame) -> str:
    """Where a column that the frame lacks is to be found, if it is the index or is spelled almost alike."""
    for column in map(str, frame.columns):
        if column.strip(_STRAY) == name:
            return (
                f"The name {column!r} has a stray space or mark. "
                "Rename it, as with data.columns = data.columns.str.strip()."
            )
        if folded(column) == folded(name):
            return f"Did you mean {column!r}?"
    return "It is the index: use data.reset_index()." if name in frame.index.names else ""


def absent(name: str, frame: pd.DataFrame) -> ModelError:
    """The error for a column that the frame lacks, with the likeliest cause."""
    names = [str(column) for column in frame.columns]
    start = f"The data have no column {name!r}."
    if cause := misplaced(name, frame):
        return ModelError(f"{start} {cause}")
    for column in names:
        for separator, option in _SEPARATORS.items():
            if name in [part.strip(_STRAY) for part in column.split(separator)]:
                return ModelError(
                    f"{start} The single column {column!r} holds several names, so the file was read with the "
                    f"wrong separator. Read it with {option}."
                )
    for row, cells in enumerate(frame.head(20).itertuples(name=None), start=1):
        words = [word for cell in cells for word in (cell if isinstance(cell, tuple) else str(cell).split(";"))]
        if name in [str(word).strip(_STRAY) for word in words]:
            return ModelError(
                f"{start} That name is in row {row}, so a title was read as the header ({show(names, 3)}). "
                "Read the file with skiprows= or header=, to start at the row of names."
            )
    hint = ""
    if sum(column.startswith("Unnamed: ") for column in names[1:]):
        hint = " Names such as 'Unnamed: 1' arise when a title is read as the header: see skiprows= in read_csv."
    return ModelError(f"{unknown('column', name, names)}{hint}")

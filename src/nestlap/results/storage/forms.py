"""The allow-list of what a file can hold. A tag is part of the format, so it never changes."""

import dataclasses
import datetime as dt
from collections.abc import Callable, Sequence
from decimal import Decimal
from fractions import Fraction
from operator import attrgetter
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
from pandas import arrays
from pandas.tseries.frequencies import to_offset

from nestlap.control import Control
from nestlap.families import FAMILIES, Cloglog, Identity, Log, Logit, Probit
from nestlap.inference.posterior import Posterior
from nestlap.model.recipe import Recipe
from nestlap.multiscale.field import MultiscaleFit
from nestlap.terms.areal.adjacency import Graph
from nestlap.terms.areal.specs import BYM2, CAR, ICAR
from nestlap.terms.coarse_to_fine import CoarseToFine
from nestlap.terms.gp.spec import GaussianProcess
from nestlap.terms.grouped import Grouped
from nestlap.terms.interaction import Interaction
from nestlap.terms.temporal.slopes import GroupLines
from nestlap.terms.temporal.specs import AR1, OU, RW1, RW2, Smooth


class Unstorable(Exception):
    """A value that no form covers. Its argument is the value."""


class Form(NamedTuple):
    """How the values of one type come apart into simpler values, and go together again."""

    kind: Any
    split: Callable[[Any], Sequence[Any]]
    join: Callable[..., Any]


def _record(kind: Any) -> Form:
    """A dataclass, by the names of its fields, so that a field added later takes its default."""

    def split(value: Any) -> list[dict[str, Any]]:
        if type(value) is not kind:  # a subclass would come back as its parent
            raise Unstorable(value)
        return [{field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}]

    return Form(kind, split, lambda fields: kind(**fields))


def _text(kind: Any, spell: Callable[[Any], str] = str, read: Callable[[str], Any] | None = None) -> Form:
    return Form(kind, lambda value: [spell(value)], read or kind)


def _collection(kind: Any) -> Form:
    return Form(kind, lambda value: [list(value)], kind)


def _split_zone(zone: Any) -> list[Any]:
    """A zone's name, as zoneinfo, pytz or dateutil holds it, or else its fixed offset."""
    name = getattr(zone, "key", None) or getattr(zone, "zone", None)
    known = name or getattr(zone, "_filename", "").rpartition("zoneinfo/")[2] or zone.utcoffset(None)
    if known is None or str(known).startswith("/"):
        raise Unstorable(zone)
    return [known]


def _split_objects(values: np.ndarray) -> list[Any]:
    """The distinct objects and each element's code. Unlike equality, `repr` tells 1 from 1.0 and True."""
    flat = values.ravel()
    codes, spellings = pd.factorize(np.frompyfunc(repr, 1, 1)(flat))
    example = np.empty(len(spellings), dtype=np.intp)
    example[codes] = np.arange(len(flat))
    return [flat[example].tolist(), _narrow(codes).reshape(values.shape)]


def _objects(distinct: list[Any]) -> np.ndarray:
    return np.fromiter(distinct, dtype=object, count=len(distinct))


def _narrow(codes: np.ndarray) -> np.ndarray:
    return codes.astype(np.min_scalar_type(-1 - codes.max(initial=0)))


def _split_strings(values: Any) -> list[Any]:
    codes, distinct = values.factorize()
    dtype = "str" if values.dtype.name == "str" else f"string[{values.dtype.storage}]"
    return [distinct.tolist(), _narrow(codes), dtype]


def _join_strings(distinct: list[str], codes: np.ndarray, dtype: str) -> Any:
    return pd.Series(distinct, dtype=dtype).array.take(codes, allow_fill=True)


def _split_arrow(values: Any) -> list[Any]:
    import pyarrow as pa

    table, sink = pa.table({"values": values.__arrow_array__()}), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as stream:
        stream.write_table(table)
    return [np.frombuffer(sink.getvalue(), dtype=np.uint8)]


def _join_arrow(stream: np.ndarray) -> Any:
    import pyarrow as pa

    return arrays.ArrowExtensionArray(pa.ipc.open_stream(stream.tobytes()).read_all()["values"])


def _masked(kind: Any) -> Form:
    return Form(kind, lambda values: [values.to_numpy(values.dtype.numpy_dtype, na_value=0), values.isna()], kind)


def _values(holder: pd.Index | pd.Series) -> Any:
    return holder.to_numpy() if isinstance(holder.dtype, np.dtype) else holder.array


def _split_index(index: pd.Index) -> list[Any]:
    step = index.freq if isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex) else None
    # A calendar with holidays of its own has no spelling, and the labels do not need it.
    spelled = step.freqstr if step is not None and to_offset(step.freqstr) == step else None
    return [_values(index), index.name, spelled]


def _join_index(values: Any, name: Any, step: str | None) -> pd.Index:
    index: Any = pd.Index(values, dtype=values.dtype, name=name, tupleize_cols=False)
    return index if step is None else type(index)(index, freq=step)


def _join_frame(columns: dict[str, Any], index: pd.Index) -> pd.DataFrame:
    # Without its dtype, a column of objects would be read as text or dates.
    typed = {name: pd.Series(values, dtype=values.dtype, copy=False) for name, values in columns.items()}
    return pd.DataFrame(typed, index=pd.RangeIndex(len(index)), copy=False).set_axis(index)


_RECORDS = {
    "recipe": Recipe,
    "control": Control,
    "posterior": Posterior,
    "multiscale": MultiscaleFit,
    "graph": Graph,
    "term.grouped": Grouped,
    "term.group_lines": GroupLines,
    "term.rw1": RW1,
    "term.rw2": RW2,
    "term.smooth": Smooth,
    "term.ar1": AR1,
    "term.ou": OU,
    "term.icar": ICAR,
    "term.bym2": BYM2,
    "term.car": CAR,
    "term.gp": GaussianProcess,
    "term.cf": CoarseToFine,
    "term.interaction": Interaction,
    **{f"family.{name}": type(family) for name, family in FAMILIES.items()},
    **{f"link.{link.name}": link for link in (Identity, Log, Logit, Probit, Cloglog)},
}

FORMS: dict[str, Form] = {
    **{tag: _record(kind) for tag, kind in _RECORDS.items()},
    # Python
    "dict": Form(dict, lambda value: [list(value), list(value.values())], lambda *both: dict(zip(*both, strict=True))),
    "tuple": _collection(tuple),
    "frozenset": _collection(frozenset),
    "range": Form(range, attrgetter("start", "stop", "step"), range),
    "float": _text(float, float.hex, float.fromhex),
    "bytes": _text(bytes, bytes.hex, bytes.fromhex),
    "decimal": _text(Decimal),
    "fraction": Form(Fraction, Fraction.as_integer_ratio, Fraction),
    "uuid": _text(UUID),
    "date": _text(dt.date, dt.date.isoformat, dt.date.fromisoformat),
    "time": Form(
        dt.time,
        lambda time: [time.replace(tzinfo=None).isoformat(), time.tzinfo, time.fold],
        lambda clock, zone, fold: dt.time.fromisoformat(clock).replace(tzinfo=zone, fold=fold),
    ),
    "datetime": Form(dt.datetime, lambda when: [when.date(), when.timetz()], dt.datetime.combine),
    "timedelta": Form(dt.timedelta, attrgetter("days", "seconds", "microseconds"), dt.timedelta),
    "zone": Form(dt.tzinfo, _split_zone, lambda zone: ZoneInfo(zone) if isinstance(zone, str) else dt.timezone(zone)),
    # numpy
    "numpy.str": _text(np.str_),
    "numpy.scalar": Form(
        np.generic, lambda value: [value.tobytes(), value.dtype.str], lambda raw, dtype: np.frombuffer(raw, dtype)[0]
    ),
    "numpy.objects": Form(np.ndarray, _split_objects, lambda distinct, codes: _objects(distinct)[codes]),
    # pandas: scalars
    "na": Form(type(pd.NA), lambda value: [], lambda: pd.NA),
    "nat": Form(type(pd.NaT), lambda value: [], lambda: pd.NaT),
    "timestamp": Form(
        pd.Timestamp,
        attrgetter("asm8", "tz"),
        lambda when, zone: pd.DatetimeIndex([when], tz="UTC").tz_convert(zone)[0],
    ),
    "duration": Form(pd.Timedelta, lambda value: [value.asm8], pd.Timedelta),
    "period": Form(
        pd.Period, attrgetter("ordinal", "freqstr"), lambda count, step: pd.Period(ordinal=count, freq=step)
    ),
    "interval": Form(pd.Interval, attrgetter("left", "right", "closed"), pd.Interval),
    # pandas: arrays
    "categorical": Form(pd.Categorical, attrgetter("codes", "categories", "ordered"), pd.Categorical.from_codes),
    "integers": _masked(arrays.IntegerArray),
    "floats": _masked(arrays.FloatingArray),
    "booleans": _masked(arrays.BooleanArray),
    "strings": Form(arrays.StringArray, _split_strings, _join_strings),
    "strings.arrow": Form(arrays.ArrowStringArray, _split_strings, _join_strings),
    "arrow": Form(arrays.ArrowExtensionArray, _split_arrow, _join_arrow),
    "timestamps": Form(
        arrays.DatetimeArray,
        lambda values: [values.tz_convert(None).to_numpy(), values.tz],
        lambda universal, zone: pd.DatetimeIndex(universal, tz="UTC").tz_convert(zone).array,
    ),
    "periods": Form(
        arrays.PeriodArray,
        attrgetter("asi8", "freqstr"),
        lambda counts, step: arrays.PeriodArray(counts, dtype=pd.PeriodDtype(step)),
    ),
    "intervals": Form(arrays.IntervalArray, attrgetter("left", "right", "closed"), arrays.IntervalArray.from_arrays),
    "sparse": Form(
        arrays.SparseArray,
        lambda values: [values.to_dense(), values.fill_value],
        lambda dense, fill: arrays.SparseArray(dense, fill_value=fill),
    ),
    # pandas: indexes and frames
    "index": Form(pd.Index, _split_index, _join_index),
    "index.range": Form(
        pd.RangeIndex,
        attrgetter("start", "stop", "step", "name"),
        lambda start, stop, step, name: pd.RangeIndex(start, stop, step, name=name),
    ),
    "index.multi": Form(
        pd.MultiIndex,
        lambda index: [list(index.levels), list(index.codes), list(index.names)],
        lambda levels, codes, names: pd.MultiIndex(levels, codes, names=names),
    ),
    "frame": Form(
        pd.DataFrame,
        lambda frame: [{name: _values(column) for name, column in frame.items()}, frame.index],
        _join_frame,
    ),
}

"""Times as people record them, read onto one numeric axis."""

import datetime
import re
from itertools import product
from numbers import Real
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from nestlap.arrays import Floats
from nestlap.data import canonical, numeric
from nestlap.errors import ModelError, show

Duration: TypeAlias = float | str
Kind: TypeAlias = Literal["numbers", "dates", "durations", "ordered categories"]

_DAY = np.timedelta64(1, "D")
_MONTH = np.timedelta64(1, "M")
_DAYS_IN_MONTH = 365.25 / 12
_UNITS = {
    "months": {r"years?|yrs?|y|ye|ys": 12.0, r"quarters?|q|qe|qs": 3.0, r"months?|mo|(?-i:M|ME|MS)": 1.0},
    "days": {
        r"weeks?|w": 7.0,
        r"days?|d": 1.0,
        r"hours?|hrs?|h": 1 / 24,
        r"minutes?|mins?": 1 / 1440,
        r"seconds?|secs?|s": 1 / 86400,
    },
}
_FIELD = re.compile(r"\d+|[^\W\d_]+")
_CLOCK = re.compile(r"(,?\s+|T)\d\d?:\d\d(:\d\d)?(\.\d+)?(?:(\s*)([AaPp][Mm]))?(?:(\s*)(Z|[+-][\d:]+))?$")
_ORDERS = ("dmy", "mdy", "ymd", "my", "ym")
_OFFSET = r"(?<=\d\d:\d\d)((?::\d\d)?(?:\.\d+)?)\s*(?:Z|[+-]\d\d(?::?\d\d)?)$"


def as_duration(value: object, option: str) -> Duration | None:
    """A `period=` or `step=` as a positive number, or as text such as ``"7 days"``."""
    if value is None:
        return None
    if isinstance(value, datetime.timedelta):
        seconds = value / datetime.timedelta(seconds=1)
        value = f"{seconds:.15g} seconds" if seconds % 86400 else f"{value.days} days"
    if isinstance(value, str | np.timedelta64):
        if _length(str(value))[0] > 0:
            return str(value)
    elif isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) < np.inf:
        return float(value)
    raise ModelError(
        f"{option}= takes a positive number or, for dates, a timedelta or text such as '7 days', "
        f"'12 hours' or '1 year'. It was given {value!r:.60}."
    )


def _length(text: str) -> tuple[float, str]:
    """The length of a duration in months or in days, and which. It is zero for other text."""
    for unit, spellings in _UNITS.items():
        for spelling, size in spellings.items():
            if match := re.fullmatch(rf"(\d*\.?\d+(?:e[+-]?\d+)?)?\s*(?:{spelling})", text.strip(), re.IGNORECASE):
                return float(match[1] or 1) * size, unit
    return 0.0, "days"


class _Dates(NamedTuple):
    """Distinct dates as the local clock shows them and, if they have a zone, in UTC."""

    clock: pd.DatetimeIndex
    universal: pd.DatetimeIndex | None = None


class TimeAxis:
    """The reading of a column of times, learnt once and replayed on new rows.

    Numbers are taken as they are, and ordered categories by their position. Dates count in days from
    the first one, or in calendar months if they all fall on the same day of their months. Numbers that
    all spell dates, such as 20201231, are dates.

    Parameters
    ----------
    column : Series
        Times, with none missing.
    months : bool
        Whether dates may be counted in months.
    duration : float or str, optional
        A period or step that will be measured on this axis. One that is stated in days rules out months.

    Attributes
    ----------
    values : ndarray
        The column on this axis.
    kind : str
    unit : str
        ``"days"``, ``"months"``, or empty for numbers and categories.
    """

    def __init__(self, column: pd.Series, months: bool = True, duration: Duration | None = None) -> None:
        self.name, self.unit = column.name, ""
        self._spelling: str | None = None
        self._packed = False
        self.kind: Kind
        if isinstance(column.dtype, pd.CategoricalDtype) and column.dtype.ordered:
            self.kind, self._categories = "ordered categories", column.dtype.categories
            _require_not_sorted_as_text(self._categories, self.name)
            self.values = self.read(column)
            return
        codes, distinct = _distinct(column)
        if _holds_text_dates(distinct):
            self._spelling = self._find_spelling(distinct)
        elif packed := _packed_spelling(distinct):
            self._spelling, self._packed = packed, True
        self.kind, parsed = self._parse(distinct)
        if self.kind != "numbers":
            self.unit = "days"
        if isinstance(parsed, _Dates):
            self._learn_calendar(parsed, months and not (isinstance(duration, str) and _length(duration)[1] == "days"))
            self._zone = getattr(distinct.dtype, "tz", None)
        self.values = self._count(parsed)[codes]

    def read(self, column: pd.Series) -> Floats:
        """Other times on this axis."""
        if self.kind == "ordered categories":
            positions = self._categories.get_indexer(pd.Index(column))
            if (positions < 0).any():
                raise ModelError(
                    f"The times {show(column[positions < 0].unique())} are not among the ordered categories of "
                    f"{self.name!r}. Include them in the categories when fitting, or use numbers or dates."
                )
            return positions.astype(float)
        if column.empty:
            return np.zeros(0)
        codes, distinct = _distinct(column)
        kind, parsed = self._parse(distinct)
        if kind != self.kind:
            raise ModelError(
                f"{self.name!r} held {self.kind} when the model was fitted, and now holds {kind}: {show(distinct)}. "
                f"Give it {self.kind}."
            )
        if isinstance(parsed, _Dates):
            parsed = self._in_fitted_zone(parsed)
        return self._count(parsed)[codes]

    def measure(self, duration: Duration) -> float:
        """A duration on this axis. A number is in the axis's own unit."""
        if not isinstance(duration, str):
            return duration
        if not self.unit:
            raise ModelError(f"{self.name!r} holds {self.kind}, not dates, so give {duration!r} as a number.")
        length, unit = _length(duration)
        return length if unit == self.unit else length * _DAYS_IN_MONTH

    def describe(self, length: float) -> str:
        """A length on this axis, in words."""
        return f"{length:g} {self.unit.removesuffix('s') if length == 1 else self.unit}".strip()

    def _parse(self, times: pd.Series) -> tuple[Kind, Floats | _Dates]:
        held = pd.api.types.infer_dtype(times)
        if times.dtype.kind == "m" or held in ("timedelta", "timedelta64"):
            return "durations", pd.TimedeltaIndex(times).to_numpy() / _DAY
        if held == "period":
            return "dates", _Dates(pd.PeriodIndex(times).to_timestamp())
        if times.dtype.kind == "M" and held != "date":
            return "dates", _zoned(pd.DatetimeIndex(times))
        if held == "time":
            raise ModelError(f"{self.name!r} holds times of day with no date. Give datetimes, or hours as numbers.")
        if held in ("date", "datetime", "datetime64", "mixed"):  # objects, which may each have their own zone
            times = times.astype(object).map(str)
        if self._packed and not _holds_text_dates(times):
            times = canonical(numeric(times)).to_series()
        if self._packed or _holds_text_dates(times):
            dates = _read_text(times, self._spelling or "ISO8601")
            if dates.clock.hasnans:
                dates = _read_text(times, "ISO8601")
            return "dates", _read_text(times, self._find_spelling(times)) if dates.clock.hasnans else dates
        values = numeric(times)
        if not np.isfinite(values).all():
            raise ModelError(f"{self.name!r} has times that are not finite: {show(times[~np.isfinite(values)])}.")
        return "numbers", values

    def _find_spelling(self, text: pd.Series) -> str:
        """The one format that reads every date."""
        unread = text[_read_text(text, "ISO8601").clock.isna()]
        if unread.empty:
            return "ISO8601"
        readings: dict[str, pd.DatetimeIndex] = {}
        for spelling in _spellings(str(unread.iloc[0]).strip()):
            clock = _read_text(text, spelling).clock
            if not clock.hasnans:
                readings[spelling] = clock
            elif np.count_nonzero(clock.isna()) < len(unread):
                unread = text[clock.isna()]
        if not readings:
            raise ModelError(
                f"{self.name!r} has values that cannot be read as times: {show(unread)}. Give numbers, dates in one "
                "format, or an ordered categorical: pd.Categorical(values, categories=[...], ordered=True)."
            )
        first, *others = readings
        for other in others:
            if (differ := readings[first] != readings[other]).any():
                raise ModelError(
                    f"The dates in {self.name!r} are ambiguous: {show(text[differ])} could be {first} or {other}. "
                    "Convert them with pd.to_datetime(..., format=...)."
                )
        return first

    def _learn_calendar(self, dates: _Dates, months: bool) -> None:
        # Dates follow the wall clock, so that a day is a day when the clocks change. Finer times follow UTC.
        self._follows_utc = dates.universal is not None and not _same_hour(dates.clock)
        times = dates.universal if self._follows_utc and dates.universal is not None else dates.clock
        self._origin = times.min().to_datetime64()
        if months and len(times) > 1 and _same_hour(times):
            for day in (int(times.day.max()), 31):
                if (times.day == np.minimum(day, times.days_in_month)).all():
                    self.unit, self._day = "months", day
                    self._hour = (times[0] - times[0].normalize()) / pd.Timedelta(days=1)
                    return

    def _in_fitted_zone(self, dates: _Dates) -> _Dates:
        if dates.universal is not None and self._zone is not None:
            return _zoned(dates.universal.tz_localize("UTC").tz_convert(self._zone))
        if dates.universal is None and self._follows_utc:
            if self._zone is not None:
                local = dates.clock.tz_localize(self._zone, ambiguous="NaT", nonexistent="NaT")
                if not local.hasnans:
                    return _zoned(local)
            raise ModelError(f"{self.name!r} had a time zone when the model was fitted. Give the new times one too.")
        return dates

    def _count(self, parsed: Floats | _Dates) -> Floats:
        if not isinstance(parsed, _Dates):
            return parsed
        times = (parsed.universal if self._follows_utc and parsed.universal is not None else parsed.clock).to_numpy()
        if self.unit == "days":
            # Whole seconds are taken apart, since a difference in nanoseconds overflows at 292 years.
            seconds, origin = times.astype("M8[s]"), self._origin.astype("M8[s]")
            return (seconds - origin) / _DAY + (times - seconds) / _DAY
        month = times.astype("M8[M]")
        month = np.where(self._days_past(times, month) < 0, month - _MONTH, month)
        past, until = self._days_past(times, month), -self._days_past(times, month + _MONTH)
        return (month - self._origin.astype("M8[M]")).astype(float) + past / (past + until)

    def _days_past(self, times: np.ndarray, month: np.ndarray) -> Floats:
        """Days since the moment in `month` at which the fitted dates fall."""
        first = month.astype("M8[D]")
        day = np.minimum(self._day, ((month + _MONTH).astype("M8[D]") - first).astype(int))
        return (times - (first + (day - 1) * _DAY)) / _DAY - self._hour


def _distinct(column: pd.Series) -> tuple[np.ndarray | slice, pd.Series]:
    """Each row's code, and the values to read. Plain numbers are quicker to read than to tell apart."""
    if column.dtype.kind in "iuf":
        return slice(None), column
    codes, values = column.factorize()
    if isinstance(values, pd.CategoricalIndex):
        values = values.categories[values.codes]
    return codes, pd.Series(values, name=column.name)


def _require_not_sorted_as_text(categories: pd.Index, name: object) -> None:
    """Refuse the order "1", "10", "2", which `astype("category")` gives to numbers held as text."""
    if categories.inferred_type == "string" and categories.is_monotonic_increasing:
        numbers = pd.to_numeric(categories.to_series().astype(object), errors="coerce")
        if numbers.notna().all() and not numbers.is_monotonic_increasing:
            raise ModelError(
                f"The ordered categories of {name!r} are numbers sorted as text: {show(categories, 12)}. "
                "Convert the column with .astype(float)."
            )


def _holds_text_dates(times: pd.Series) -> bool:
    """Whether the values are text, and no more than half of them are numbers."""
    if pd.api.types.infer_dtype(times) != "string":
        return False
    numbers = pd.to_numeric(times.astype(object).str.replace(",", "."), errors="coerce")
    return bool(numbers.isna().mean() > 0.5)


def _spellings(example: str) -> list[str]:
    """The formats that might have written a date: each reading of its fields, with its own punctuation."""
    date, clock = example, ""
    if found := _CLOCK.search(example):
        gap, seconds, fraction, space, half, before_zone, zone = found.groups("")
        date = example[: found.start()]
        clock = f"{gap}{'%I' if half else '%H'}:%M{seconds and ':%S'}{fraction and '.%f'}{space}{half and '%p'}"
        clock += zone and f"{before_zone}%z"
    fields, marks = _FIELD.findall(date), _FIELD.split(date.replace("%", "%%"))
    if len(fields) > 4:
        return []
    spellings = []
    for codes in product(*map(_meanings, fields)):
        if "".join(codes).lower().replace("b", "m").removeprefix("a") in _ORDERS and (len(codes) > 2 or "Y" in codes):
            spellings.append("".join(f"{mark}%{code}" for mark, code in zip(marks, codes, strict=False)) + marks[-1])
    # A short year comes first only in the order of ISO 8601, with its punctuation.
    return [spelling + clock for spelling in spellings if not spelling.startswith(("%y.", "%y-%b", "%y-%B"))]


def _meanings(field: str) -> str:
    """The codes of `strptime` that a run of digits or of letters could be."""
    if not field.isdigit():
        return "bBaA"
    return "Y" if len(field) == 4 else "dmy"


def _packed_spelling(times: pd.Series) -> str | None:
    """The format of numbers that are dates with no punctuation, such as 20201231, or 202012 and 202101."""
    if times.dtype.kind not in "iuf" and pd.api.types.infer_dtype(times) != "string":
        return None
    if not re.fullmatch(r"(19|20)\d\d(\d\d){1,2}(\.0)?", str(times.iloc[0]).strip()):
        return None
    values = pd.to_numeric(pd.Series(times.unique()), errors="coerce").to_numpy(dtype=float)
    if not (np.isfinite(values).all() and (values == np.round(values)).all()):
        return None
    digits = canonical(values).to_series()
    if digits.str.fullmatch(r"(19|20)\d{6}").all():
        return None if _read_text(digits, "%Y%m%d").clock.hasnans else "%Y%m%d"
    if digits.str.fullmatch(r"(19|20)\d\d(0[1-9]|[1-4]\d|5[0-3])").all() and np.ptp(values // 100):
        if (values % 100).max() == 12:
            return "%Y%m"
        if len(values) > 3:
            raise ModelError(
                f"{times.name!r} seems to join a year and a week, month or quarter ({show(digits)}), so its gaps are "
                "not elapsed time. Convert it to dates, or to a count from the first time."
            )
    return None


def _read_text(text: pd.Series, spelling: str) -> _Dates:
    """Dates in one format, with NaT for the rest."""
    words = pd.Index(text.astype(object)).str.strip()
    words = words.str.replace(r"^(\d{4})[- ]?[Qq]([1-4])$", lambda m: f"{m[1]}-{3 * int(m[2]) - 2:02}", regex=True)
    local = words.str.replace(_OFFSET, r"\1", regex=True)
    universal = pd.to_datetime(words, format=spelling, errors="coerce", utc=True).tz_localize(None)
    if local.equals(words):
        return _Dates(universal)
    clock = pd.to_datetime(local, format=spelling.removesuffix("%z").strip(), errors="coerce", utc=True)
    return _Dates(clock.tz_localize(None), universal)


def _zoned(times: pd.DatetimeIndex) -> _Dates:
    return _Dates(times) if times.tz is None else _Dates(times.tz_localize(None), times.tz_convert(None))


def _same_hour(times: pd.DatetimeIndex) -> bool:
    hours = times - times.normalize()
    return bool((hours == hours[0]).all())

"""Times in every spelling fall on the same axis."""

import datetime

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from nestlap.data.times import TimeAxis, as_duration
from nestlap.errors import ModelError

DAYS = np.array([0, 1, 2, 6, 20, 40])
DATES = pd.Series(pd.Timestamp("2021-03-25") + pd.to_timedelta(DAYS, unit="D"), name="t")
ZONED = DATES.dt.tz_localize("Europe/Paris")
SPELLINGS = {
    "seconds": DATES.dt.as_unit("s"),
    "nanoseconds": DATES.dt.as_unit("ns"),
    "zoned": ZONED,
    "zoned text": ZONED.map(pd.Timestamp.isoformat),
    "dates": DATES.dt.date,
    "arrow dates": DATES.dt.date.astype("date32[pyarrow]"),
    "arrow timestamps": DATES.astype("timestamp[us][pyarrow]"),
    "dates and text": pd.Series([*DATES[:3], *DATES[3:].astype(str)], name="t"),
    "periods": DATES.dt.to_period("D"),
    "categories": DATES.astype("category"),
    **{form: DATES.dt.strftime(form) for form in ("%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d %B %Y", "%d-%b-%y")},
    "durations": DATES - DATES[0],
    "numeric text": pd.Series(DAYS.astype(str), name="t"),
    "nullable": pd.Series(DAYS, dtype="Int64", name="t"),
    "ordered": pd.Series(pd.Categorical(DAYS, categories=range(50), ordered=True), name="t"),
}


def column(values):
    return pd.Series(values, name="t")


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_elapsed_days_in_any_spelling(spelling):
    times = SPELLINGS[spelling]
    axis = TimeAxis(times)
    assert_allclose(axis.values, DAYS)
    assert_allclose(axis.read(times[5:]), [40])


@pytest.mark.parametrize(
    "times",
    [
        pd.date_range("2019-11-01", periods=4, freq="3MS"),
        pd.date_range("2019-11-30", periods=4, freq="3ME"),
        pd.period_range("2019Q4", periods=4, freq="Q"),
        ["2019Q4", "2020Q1", "2020-Q2", "2020Q3"],
        ["2019-11", "2020-02", "2020-05", "2020-08"],
        ["Nov 2019", "Feb 2020", "May 2020", "Aug 2020"],
    ],
)
def test_calendar_months(times):
    axis = TimeAxis(column(times))
    assert axis.unit == "months"
    assert_allclose(axis.values, [0, 3, 6, 9])
    assert TimeAxis(column(times), months=False).values[1] > 90


def test_new_dates_fall_between_months():
    axis = TimeAxis(column(["2021-01-15", "2021-02-15"]))
    assert_allclose(axis.read(column(pd.to_datetime(["2021-03-01", "2020-12-15"]))), [1.5, -1])
    assert axis.measure("1 year") == 12


def test_hours_follow_elapsed_time_when_the_clocks_change():
    hours = column(pd.date_range("2021-10-31", periods=6, freq="h", tz="Europe/Paris"))
    axis = TimeAxis(hours)
    assert_allclose(24 * axis.values, range(6), atol=1e-9)
    assert_allclose(axis.read(hours.dt.tz_convert("Asia/Tokyo")), axis.values)
    assert_allclose(24 * axis.read(column(["2021-10-31 06:00"])), [7])


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (["03/04/2020", "05/04/2020"], "ambiguous"),
        (["spring", "summer"], "ordered categorical"),
        (["2020-01-01", "2020-01-02", "soon"], "soon"),
        (["1", "2", "n/a"], "n/a"),
        ([1, np.inf], "inf"),
        ([datetime.time(8), datetime.time(9)], "times of day"),
    ],
)
def test_unreadable_times_are_refused(values, cause):
    with pytest.raises(ModelError, match=cause):
        TimeAxis(column(values))


def test_new_times_must_be_of_the_fitted_kind():
    with pytest.raises(ModelError, match="held dates"):
        TimeAxis(DATES).read(column([3]))
    with pytest.raises(ModelError, match="99"):
        TimeAxis(SPELLINGS["ordered"]).read(column([99]))


def test_durations():
    for week in (7, "7D", "week", "168 hours", datetime.timedelta(7), pd.Timedelta(weeks=1), np.timedelta64(1, "W")):
        assert TimeAxis(DATES).measure(as_duration(week, "period")) == pytest.approx(7)
    for wrong in (0, -1, "soon", "5m", True, [7]):
        with pytest.raises(ModelError, match="period="):
            as_duration(wrong, "period")
    with pytest.raises(ModelError, match="as a number"):
        TimeAxis(column([1, 2])).measure("7 days")

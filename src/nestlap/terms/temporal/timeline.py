"""The distinct times of a data set, group by group, and the step between them."""

from functools import cached_property

import numpy as np
import pandas as pd

from nestlap.arrays import Floats, Ints
from nestlap.data import Levels
from nestlap.data.times import TimeAxis
from nestlap.terms.temporal.chains import Chains

_NOISE = 1e-8  # times closer than this share of the span are one time
STEP_TOLERANCE = 2e-3  # in steps; it admits months written as years to four decimals
_MOST_DIVISIONS = 12
_MOST_STEPS = 5  # past this median gap, a common step is only the precision of the record


class Timeline:
    """The distinct pairs of group and time among the rows, with time counted from the earliest.

    Parameters
    ----------
    frame : DataFrame
    axis : TimeAxis
        The reading of its time column.
    group_var : str, optional
    period : float, optional
        Times that are whole periods apart are one time.
    resolution : float
        Times closer than this share of the median gap are one time.

    Attributes
    ----------
    chains : Chains
    nodes : ndarray of int
        Each row's node.
    subjects : ndarray of int or None
        Each row's group.
    """

    def __init__(
        self,
        frame: pd.DataFrame,
        axis: TimeAxis,
        group_var: str | None,
        period: float | None = None,
        resolution: float = 0.0,
    ) -> None:
        self.axis, self.group_var, self.period = axis, group_var, period
        self._column = frame[axis.name]
        self.origin, latest = float(axis.values.min()), float(axis.values.max())
        self._tolerance = max(_NOISE * (latest - self.origin), 4 * np.spacing(max(-self.origin, latest)))

        self._seen, seen_codes = np.unique(self._elapsed(axis.values), return_inverse=True)
        gaps = np.diff(self._seen)
        if resolution and (gaps > self._tolerance).any():
            self._tolerance = max(self._tolerance, resolution * float(np.median(gaps[gaps > self._tolerance])))
        distinct = np.append(True, gaps > self._tolerance)
        times, ranks = self._seen[distinct], np.cumsum(distinct) - 1
        self._merged, self.nodes = times[ranks], ranks[seen_codes]

        self._levels = Levels(frame[[group_var]]) if group_var else None
        self.subjects = None if self._levels is None else self._levels.codes
        groups = np.zeros(len(times), dtype=np.intp)
        if self.subjects is not None:
            pairs, self.nodes = np.unique(self.subjects.astype(np.int64) * len(times) + self.nodes, return_inverse=True)
            groups, times = pairs // len(times), times[pairs % len(times)]
        self.chains = Chains(groups, times, period)

    @cached_property
    def step(self) -> float | None:
        """The largest unit that divides every gap, if there is one."""
        return common_step(self.chains.gaps)

    @cached_property
    def median_gap(self) -> float:
        """The median gap between neighbours, or 1 if there are none."""
        gaps = self.chains.gaps
        return float(np.median(gaps)) if len(gaps) else 1.0

    @property
    def regular(self) -> bool:
        """Whether the times fall on a common step, with few missing."""
        return self.step is not None and self.median_gap <= (_MOST_STEPS + STEP_TOLERANCE) * self.step

    def read(self, frame: pd.DataFrame) -> tuple[Ints, Floats]:
        """The groups and times of other rows. New groups are numbered after the fitted ones."""
        times = self._elapsed(self.axis.read(frame[self.axis.name]))
        nearest = np.searchsorted((self._seen[1:] + self._seen[:-1]) / 2, times)
        times = np.where(np.abs(times - self._seen[nearest]) <= self._tolerance, self._merged[nearest], times)
        if self._levels is None:
            return np.zeros(len(frame), dtype=np.intp), times
        return self._levels.locate(frame[[self.group_var]]), times

    def labels(self) -> pd.Index:
        """The user's own time, and group, of each node. On a ring it is the first time to fall there."""
        order = np.lexsort((self.axis.values, self.nodes))
        rows = order[np.diff(self.nodes[order], prepend=-1) > 0]
        times = pd.Index(self._column.iloc[rows])
        if self.period and self.axis.kind == "numbers":
            turns = np.round((self.axis.values[rows] - self.origin - self.chains.times) / self.period)
            if turns.any():
                times = pd.Index(self.axis.values[rows] - turns * self.period, name=times.name)
        return self.with_groups(self.chains.groups, times)

    def with_groups(self, groups: Ints, times: pd.Index) -> pd.Index:
        """Labels of times, under those of their groups in a panel."""
        return times if self._levels is None else pd.MultiIndex.from_arrays([self._levels.index[groups], times])

    def _elapsed(self, values: Floats) -> Floats:
        elapsed = values - self.origin
        if self.period is None:
            return elapsed
        phase = elapsed % self.period
        return np.where(self.period - phase <= self._tolerance, 0.0, phase)


def common_step(gaps: Floats) -> float | None:
    """The largest unit that divides every gap, to within rounding."""
    if not len(gaps):
        return 1.0
    if gaps.max() < 2**53 and (gaps == np.round(gaps)).all():
        return float(np.gcd.reduce(gaps.astype(np.int64)))
    gaps = np.unique(gaps)
    shortest = gaps[gaps < gaps[0] * (1 + 2 * STEP_TOLERANCE)].mean()
    for divisions in range(1, _MOST_DIVISIONS + 1):
        counts = np.round(gaps * (divisions / shortest))
        step = gaps @ counts / (counts @ counts)
        if np.abs(gaps / step - counts).max() <= STEP_TOLERANCE:
            return float(step)
    return None

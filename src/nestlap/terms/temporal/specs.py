"""The temporal terms and smooths as users state them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from numbers import Integral
from typing import Literal, Self

import numpy as np

from nestlap.data import quoted
from nestlap.data.times import Duration, TimeAxis, as_duration
from nestlap.errors import ModelError, lists_its_options, warn
from nestlap.terms.grouped import Grouped
from nestlap.terms.modifiers import Structured
from nestlap.terms.protocol import Companion, Context, Term
from nestlap.terms.temporal.second_order import SecondOrderWalk, Spline
from nestlap.terms.temporal.slopes import GroupLines
from nestlap.terms.temporal.stationary import Autoregression, OrnsteinUhlenbeck
from nestlap.terms.temporal.timeline import STEP_TOLERANCE, Timeline
from nestlap.terms.temporal.walks import FirstOrderWalk


@dataclass(frozen=True)
class Temporal(Structured):
    """A term over one column of times."""

    time: str

    def __post_init__(self) -> None:
        if not isinstance(self.time, str):
            raise ModelError(f"{self.keyword}() takes the name of one column, and was given {self.time!r:.60}.")
        super().__post_init__()

    @property
    def kind(self) -> Literal["temporal", "smooth"]:
        return "temporal"

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.time,)


@dataclass(frozen=True)
class RandomWalk(Temporal):
    """What the random walks share. See `temporal_rw1`."""

    cyclic: bool = False
    period: Duration | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.cyclic, bool):
            raise ModelError(f"cyclic= is True or False, not {self.cyclic!r:.60}. A cycle's length goes in period=.")
        if self.period is not None and not self.cyclic:
            raise ModelError(f"{self.label} has a period but is not cyclic. Add cyclic=True, or leave out period=.")

    @property
    def centred(self) -> bool:
        return self.group_var is None

    def companions(self) -> Sequence[Companion]:
        if self.group_var is None:
            return super().companions()
        return (Companion(self.start(self.group_var), f"where each group's {self.label} starts"),)

    def start(self, group: str) -> Grouped:
        """The grouped term from which a panel starts."""
        return self.group_levels(group)

    def timeline(self, context: Context) -> Timeline:
        """The walk's times, folded onto one period if it is cyclic."""
        axis = TimeAxis(context.frame[self.time], duration=self.period)
        if not self.cyclic:
            return Timeline(context.frame, axis, self.group_var)
        line = Timeline(context.frame, axis, None)
        step = line.step or line.median_gap
        if self.period is None:
            period = float(line.chains.times[-1]) + step
            if axis.kind == "dates" or line.origin not in (0, 1):
                warn(
                    f"{self.label} takes its period to be {axis.describe(period)}, the span of {self.time!r} plus one "
                    "step. That is right only if the data cover exactly one cycle. State it with period=."
                )
        else:
            period = axis.measure(self.period)
            if axis.unit and not isinstance(self.period, str) and not np.isclose(step, 1):
                warn(
                    f"{self.label} reads period={period:g} as {axis.describe(period)}, not as steps of "
                    f"{axis.describe(step)}. State the unit, as in period='{axis.describe(period)}'."
                )
        ring = Timeline(context.frame, axis, self.group_var, period)
        if line.chains.size > 1 and not ring.chains.times.any():
            raise ModelError(
                f"All the times in {self.time!r} are whole periods of {axis.describe(period)} apart, so {self.label} "
                "has no cycle to follow. Give period= as the length of one cycle, in the times' own unit."
            )
        return ring


@dataclass(frozen=True)
class RW1(RandomWalk):
    """See `temporal_rw1`."""

    @property
    def keyword(self) -> str:
        return "rw1"

    def build_plain(self, context: Context) -> Term:
        return FirstOrderWalk(self.label, self.timeline(context), context)


@dataclass(frozen=True)
class RW2(RandomWalk):
    """See `temporal_rw2`. Without `linear` it has no linear part."""

    linear: bool = True

    @property
    def keyword(self) -> str:
        return "rw2"

    def as_factor(self) -> Self:
        return replace(self, linear=False)

    def start(self, group: str) -> Grouped:
        if self.cyclic:
            return super().start(group)
        time, by = quoted(self.time), self.multiplier
        effects = f"0 + {by} + {by}:{time}" if by else f"1 + {time}"
        return GroupLines((group,), effects, time=self.time, multiplier=by)

    def build_plain(self, context: Context) -> Term:
        return SecondOrderWalk(self.label, self.timeline(context), context, self.linear)


@dataclass(frozen=True)
class Smooth(RW2):
    """See `smooth`."""

    k: int = 30

    @property
    def keyword(self) -> str:
        return "s"

    @property
    def kind(self) -> Literal["smooth"]:
        return "smooth"

    def build_plain(self, context: Context) -> Term:
        return Spline(self.label, self.timeline(context), context, self.linear, self.k)


@dataclass(frozen=True)
class AR1(Temporal):
    """See `temporal_ar1`."""

    step: Duration | None = None

    @property
    def keyword(self) -> str:
        return "ar1"

    def build_plain(self, context: Context) -> Term:
        axis = TimeAxis(context.frame[self.time], duration=self.step)
        timeline = Timeline(context.frame, axis, self.group_var, resolution=STEP_TOLERANCE / 2)
        return Autoregression(self.label, timeline, context, None if self.step is None else axis.measure(self.step))


@dataclass(frozen=True)
class OU(Temporal):
    """See `temporal_ou`."""

    @property
    def keyword(self) -> str:
        return "ou"

    def build_plain(self, context: Context) -> Term:
        axis = TimeAxis(context.frame[self.time], months=False)
        return OrnsteinUhlenbeck(self.label, Timeline(context.frame, axis, self.group_var), context)


@lists_its_options
def temporal_rw1(
    time: str,
    group_var: str | None = None,
    cyclic: bool = False,
    period: float | str | timedelta | None = None,
    *,
    by: str | None = None,
    name: str | None = None,
) -> RW1:
    """A first-order random walk: a rough trend or, if cyclic, a season.

    Its `sd` is the typical size of the trend, and `precision` that of one step's increment.

    Parameters
    ----------
    time : str
        A column of numbers, dates, periods or ordered categories. Elapsed time counts.
    group_var : str, optional
        A column whose groups each have their own walk, which starts from the group's own level.
    cyclic : bool
        Whether the walk closes into a ring.
    period : float, str or timedelta, optional
        The length of the ring, such as 12 or ``"1 year"``. By default it is the span plus one step.
    by : str, optional
        A numeric column whose coefficient follows the walk.
    name : str, optional
        The term's name in results.
    """
    return RW1(time, cyclic, as_duration(period, "period"), group_var=group_var, by=by, name=name)


@lists_its_options
def temporal_rw2(
    time: str,
    group_var: str | None = None,
    cyclic: bool = False,
    period: float | str | timedelta | None = None,
    *,
    by: str | None = None,
    name: str | None = None,
) -> RW2:
    """A second-order random walk: a smooth trend, with its linear part, or if cyclic a smooth season.

    Parameters
    ----------
    time, group_var, cyclic, period, by, name
        As in `temporal_rw1`. With `group_var`, each group starts from its own level and slope.
    """
    return RW2(time, cyclic, as_duration(period, "period"), group_var=group_var, by=by, name=name)


@lists_its_options
def temporal_ar1(
    time: str,
    group_var: str | None = None,
    step: float | str | timedelta | None = None,
    *,
    by: str | None = None,
    name: str | None = None,
) -> AR1:
    """A stationary autoregression on regular times, with covariance sd² · rho^(steps apart).

    Parameters
    ----------
    time, group_var, by, name
        As in `temporal_rw1`.
    step : float, str or timedelta, optional
        The lag at which the correlation is `rho`. By default it is the largest unit that divides every gap.
    """
    return AR1(time, as_duration(step, "step"), group_var=group_var, by=by, name=name)


@lists_its_options
def temporal_ou(time: str, group_var: str | None = None, *, by: str | None = None, name: str | None = None) -> OU:
    """An Ornstein-Uhlenbeck process on any times, with covariance sd² · exp(−decay · time apart).

    For dates, `decay` is per day.

    Parameters
    ----------
    time, group_var, by, name
        As in `temporal_rw1`.
    """
    return OU(time, group_var=group_var, by=by, name=name)


@lists_its_options
def smooth(
    column: str, k: int = 30, *, group_var: str | None = None, by: str | None = None, name: str | None = None
) -> Smooth:
    """A smooth function of a covariate: an RW2 on evenly spaced knots, straight between them.

    Parameters
    ----------
    column : str
        The covariate.
    k : int
        The most knots to use. There are no more than the covariate has distinct values.
    group_var, by, name
        As in `temporal_rw2`.
    """
    if not isinstance(k, Integral) or k < 3:
        raise ModelError(f"k= is the number of knots, a whole number of at least 3. It was given {k!r:.60}.")
    return Smooth(column, k=int(k), group_var=group_var, by=by, name=name)

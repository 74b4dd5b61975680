"""The level and slope from which each group of an RW2 panel starts."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import pandas as pd

from nestlap.arrays import Floats
from nestlap.data.times import TimeAxis
from nestlap.terms.grouped import Grouped
from nestlap.terms.modifiers import Wrapped
from nestlap.terms.protocol import Context, Extension, Term


@dataclass(frozen=True, kw_only=True)
class GroupLines(Grouped):
    """A bar such as ``(1 + t | group)`` whose time may be dates or categories, which it reads as elapsed time."""

    time: str
    multiplier: str | None = None

    @property
    def index_columns(self) -> tuple[str, ...]:
        return (*self.factors, self.time)

    @property
    def covariates(self) -> tuple[str, ...]:
        return (self.multiplier or "1",)

    def build(self, context: Context) -> Term:
        axis = TimeAxis(context.frame[self.time])
        return _OnAxis(super().build(replace(context, frame=_with_times(context.frame, axis, axis.values))), axis)


class _OnAxis(Wrapped):
    def __init__(self, inner: Term, axis: TimeAxis) -> None:
        super().__init__(inner, inner.design)
        self.axis = axis

    def extend(self, frame: pd.DataFrame) -> Callable[[Floats], Extension]:
        return self.inner.extend(_with_times(frame, self.axis, self.axis.read(frame[self.axis.name])))


def _with_times(frame: pd.DataFrame, axis: TimeAxis, times: Floats) -> pd.DataFrame:
    frame = frame.copy(deep=False)
    frame[axis.name] = times
    return frame

"""The fixed effects and offsets of one formula, learnt on the observed rows and replayed on others."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from nestlap.arrays import Floats
from nestlap.data import Encoder
from nestlap.data.expressions import Expression
from nestlap.data.factors import numbers_of, require_replayable
from nestlap.data.matrix import ModelMatrix
from nestlap.errors import warn
from nestlap.model.span import Span

_LOGGED = re.compile(r"(?<![a-z])(log|ln)", re.IGNORECASE)
_LARGEST_LOG = 30.0  # e³⁰ is ten million million


class LinearPart:
    """Xβ + offset, without the aliased columns of X.

    Attributes
    ----------
    encoder : Encoder
    span : Span
    names, aliased : list of str
        The columns that are kept, and those that are dropped.
    offset : ndarray
    """

    def __init__(
        self, fixed: str, offsets: Sequence[str], frame: pd.DataFrame, weights: Floats, functions: Mapping[str, Any]
    ) -> None:
        self.encoder = Encoder(fixed, frame, functions)
        self.span = Span(self.encoder.columns, weights)
        self.names = [name for name, kept in zip(self.encoder.names, self.span.kept, strict=True) if kept]
        self.aliased = [name for name, kept in zip(self.encoder.names, self.span.kept, strict=True) if not kept]
        self._offsets = [Expression(text, frame, functions) for text in offsets]
        self.offset = self._offset(frame)
        for expression in self._offsets:
            require_replayable(expression, frame)

    def replay(self, frame: pd.DataFrame) -> tuple[ModelMatrix, Floats]:
        """X and the offset for other complete rows."""
        return self.encoder.replay(frame).keep(self.span.kept), self._offset(frame)

    def warn_of_raw_exposure(self, frame: pd.DataFrame, totals: Floats, weights: Floats) -> None:
        """Warn of an offset, under a log link, that looks like an exposure without its log."""
        for expression in self._offsets:
            values = numbers_of(expression, frame)
            if not expression.columns or values.min() < 0:
                continue
            doubtful = values.min() > 0 and not _LOGGED.search(expression.text)
            if values.max() > _LARGEST_LOG or (doubtful and _fits_better_logged(values, totals, weights)):
                warn(
                    f"offset({expression.text}) runs from {values.min():.4g} to {values.max():.4g}, and is added to "
                    f"the log of the mean. If it is an exposure, write offset(log({expression.text}))."
                )

    def _offset(self, frame: pd.DataFrame) -> Floats:
        return sum((numbers_of(expression, frame) for expression in self._offsets), np.zeros(len(frame)))


def _fits_better_logged(offset: Floats, totals: Floats, weights: Floats) -> bool:
    """Whether an offset's log fits clearly better than itself, by the Poisson likelihood with a free intercept."""
    raw, logged = (totals @ (each - special.logsumexp(each, b=weights)) for each in (offset, np.log(offset)))
    return bool(logged - raw > max(10.0, 0.02 * totals.sum()))

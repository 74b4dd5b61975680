"""Rows that share a predictor, joined into one site.

Expectation propagation then gives the same answer for counts with trials, for the same data as
binary rows and for weighted rows, and it is exact across the rows that it joins.
"""

import numpy as np

from nestlap.arrays import Floats, Ints
from nestlap.likelihood import Likelihood
from nestlap.linalg import Design


def shared_predictors(design: Design, offset: Floats) -> tuple[Ints, Ints]:
    """The first row with each distinct predictor, in order, and each row's place among those."""
    generic = np.random.default_rng(0).uniform(1, 2, design.shape[1])
    keys = design @ generic + offset  # a row at a time, which rounds equal rows alike
    if np.diff(np.sort(keys)).all():  # several times as quick as finding the order
        return np.arange(len(keys)), np.arange(len(keys))
    _, first, codes = np.unique(keys, return_index=True, return_inverse=True)
    order = np.argsort(first)
    rank = np.empty_like(order)
    rank[order] = np.arange(len(order))
    return first[order], rank[codes]


class Pooled(Likelihood):
    """The likelihood of consecutive runs of rows, of the given lengths."""

    def __init__(self, rows: Likelihood, lengths: Ints) -> None:
        self.rows, self.lengths, self.parameters = rows, lengths, rows.parameters
        self.starts = np.cumsum(lengths) - lengths

    def _spread(self, eta: Floats) -> Floats:
        return np.repeat(eta, self.lengths, axis=-1)

    def _sum(self, by_row: Floats) -> Floats:
        return np.add.reduceat(by_row, self.starts, axis=-1)

    def kernel(self, eta: Floats, values: Floats) -> Floats:
        return self._sum(self.rows.kernel(self._spread(eta), values))

    def constant(self, values: Floats) -> Floats:
        return self._sum(self.rows.constant(values))

    def derivatives(self, eta: Floats, values: Floats, order: int) -> tuple[Floats, ...]:
        return tuple(map(self._sum, self.rows.derivatives(self._spread(eta), values, order)))

    def parameter_derivatives(self, eta: Floats, values: Floats, order: int) -> tuple[Floats, ...]:
        return tuple(map(self._sum, self.rows.parameter_derivatives(self._spread(eta), values, order)))

    def take(self, rows: Ints | slice) -> Likelihood:
        lengths = self.lengths[rows]
        members = np.repeat(self.starts[rows] - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())
        taken = self.rows.take(members)
        return taken if len(members) == len(lengths) else Pooled(taken, lengths)

    def start(self) -> Floats:
        return self._sum(self.rows.start()) / self.lengths

    def width(self, values: Floats) -> float:
        return self.rows.width(values)

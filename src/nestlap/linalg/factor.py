"""A Cholesky factor, and what can be read from it."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np
from scipy import sparse

from nestlap.arrays import Floats, Ints
from nestlap.linalg import blas
from nestlap.linalg.design import Design
from nestlap.linalg.gram import Gram
from nestlap.linalg.layout import Branches, Layout
from nestlap.linalg.series import Series
from nestlap.linalg.substitution import quadratic_forms, substitute
from nestlap.linalg.supernodal import cholesky, invert
from nestlap.workers import halves, spread

_LARGE = 2**22  # entries
_WORTH_BRANCHING = 4e6  # operations in each branch of a factorisation


class NotPositiveDefinite(ArithmeticError):
    """A matrix has no Cholesky factor."""


class Analysis(NamedTuple):
    """What all the factors of one pattern share."""

    order: Ints
    ranks: Ints
    layout: Layout
    diagonal: Ints
    gram: Gram
    most_below: int
    most_panel: int
    branches: Branches
    wide_root: bool  # whether the last supernode is so wide that a series is tried on it

    def workspace(self) -> tuple[Floats, Ints, Ints]:
        """What the panel loops need for one run."""
        return np.empty(self.most_below**2), np.empty(self.most_below, dtype=np.uint64), blas.scratch()

    def root(self, panels: Floats) -> Floats:
        """The last supernode's panel, as a matrix."""
        (column, _, entry), (size, _, _) = self.layout.starts[-2:]
        return panels[entry:].reshape(size - column, -1).T

    def upwards(
        self, run: Callable[[Floats, int, int], object], array: Floats, starts: Ints, unit: int, work: float
    ) -> None:
        """Run over the supernodes from the leaves. Each owns `unit` entries of the array for each step of `starts`."""
        (middle, trunk, _), count = self.branches, len(starts) - 1
        if work < _WORTH_BRANCHING:
            run(array, 0, count)
            return
        own, shared = slice(unit * starts[middle], unit * starts[trunk]), slice(unit * starts[trunk], None)

        def branch(second: bool) -> Floats:
            if not second:
                run(array, 0, middle)
                return array
            apart = np.zeros(len(array))  # both branches add to the trunk
            apart[own] = array[own]
            run(apart, middle, trunk)
            array[own] = apart[own]
            return apart

        from_second = spread(branch, (False, True), work)[1][shared]
        array[shared] += from_second
        run(array, trunk, count)

    def downwards(self, run: Callable[[int, int], object], count: int, work: float) -> None:
        """Run over so many supernodes, from the last."""
        middle, trunk, _ = self.branches
        if work < _WORTH_BRANCHING:
            run(0, count)
            return
        run(trunk, count)
        spread(lambda ends: run(*ends), ((0, middle), (middle, trunk)), work)


def factorise(analysis: Analysis, panels: Floats) -> Series | None:
    """Overwrite a matrix with its factor. A wide last panel that a series can serve is left to that."""

    def run(own: Floats, first: int, stop: int) -> None:
        if not cholesky(*analysis.layout, own, *analysis.workspace(), False, first, stop):
            raise NotPositiveDefinite

    starts = analysis.layout.starts[:, 2]
    analysis.upwards(run, panels, starts[: len(starts) - analysis.wide_root], 1, analysis.branches.work)
    if analysis.wide_root:
        if (series := Series(analysis.root(panels))).accurate:
            return series
        run(panels, len(starts) - 2, len(starts) - 1)
    return None


class Factor:
    """H = P L Lᵀ Pᵀ, where a series may stand for L's last panel. Nodes come and go in the caller's order."""

    def __init__(self, analysis: Analysis, panels: Floats, series: Series | None = None) -> None:
        self._analysis, self._panels, self._series = analysis, panels, series
        self._inverse: Floats | None = None
        self._starts = analysis.layout.starts[: len(analysis.layout.starts) - (series is not None)]
        factorised = analysis.diagonal[analysis.order[: self._starts[-1, 0]]] if series else analysis.diagonal
        self.log_det = 2 * float(np.log(panels[factorised]).sum()) + (series.log_det if series else 0.0)
        if not np.isfinite(self.log_det):
            raise NotPositiveDefinite

    def _substitute(self, forward: bool, count: int, x: Floats, first: int, stop: int) -> None:
        layout, spare = self._analysis.layout, np.empty(self._analysis.most_below * count)
        substitute(layout.starts, layout.rows, self._panels, x, count, forward, spare, blas.scratch(), first, stop)

    def _solving(self, count: int) -> float:
        """The work in one branch of a substitution."""
        return min(self._analysis.branches.work, (8.0 + count) * len(self._panels))

    def _backwards(self, x: Floats, by_series: Callable[[Series, Floats], Floats]) -> Floats:
        count = prod(x.shape[1:])
        if self._series:
            root = x.reshape(len(x), count)[self._starts[-1, 0] :]
            root[:] = by_series(self._series, root)
        backward = partial(self._substitute, False, count, x.reshape(-1))
        self._analysis.downwards(backward, len(self._starts) - 1, self._solving(count))
        return x.take(self._analysis.ranks, axis=0)

    def solve(self, right: Floats) -> Floats:
        """H⁻¹ times a vector or a matrix."""
        analysis, count = self._analysis, prod(right.shape[1:])
        x = np.ascontiguousarray(right.take(analysis.order, axis=0), dtype=float)
        forward, columns = partial(self._substitute, True, count), self._starts[:, 0]
        analysis.upwards(forward, x.reshape(-1), columns, count, self._solving(count))
        return self._backwards(x, Series.solve)

    def colour(self, noise: Floats) -> Floats:
        """P L⁻ᵀ z, which turns standard normal columns into draws with the covariance H⁻¹."""
        return self._backwards(np.array(noise, order="C"), Series.colour)

    @property
    def inverse(self) -> Floats:
        """H⁻¹ on the factor's pattern, in the same panels."""
        if self._inverse is None:  # before Python 3.12, all of a class's cached properties wait on one lock
            panels, analysis = self._panels.copy(), self._analysis

            def run(first: int, stop: int) -> None:
                invert(
                    *analysis.layout, panels, *analysis.workspace(), True, np.empty(analysis.most_panel), first, stop
                )

            if self._series:
                self._series.invert(analysis.root(panels))
            analysis.downwards(run, len(self._starts) - 1, analysis.branches.work)
            self._inverse = panels
        return self._inverse

    def forget_inverse(self) -> None:
        """Free a large selected inverse, which is computed again if it is needed."""
        if len(self._panels) > _LARGE:
            self._inverse = None

    def row_variances(self) -> Floats:
        """diag(A H⁻¹ Aᵀ) for the design that the pattern was analysed with."""
        return self._analysis.gram.variances(self.inverse)

    def quadratic_forms(self, design: Design) -> Floats:
        """diag(A H⁻¹ Aᵀ) for any rows, within the pattern or not."""
        analysis, thin, size = self._analysis, design.sparse, len(self._analysis.order)
        ranked = sparse.csr_array((thin.data.copy(), analysis.ranks[thin.indices], thin.indptr), shape=thin.shape)
        ranked.sort_indices()
        pointers, entries = ranked.indptr.astype(np.int64), (ranked.indices.astype(np.int32), ranked.data)
        forms, known = np.empty(design.shape[0]), (*analysis.layout, self._panels, self.inverse)

        def of_rows(first: int, stop: int) -> None:
            workspace = np.empty((3, size), dtype=np.int64), np.empty((3, size))
            quadratic_forms(*known, pointers[first : stop + 1], *entries, *workspace, forms[first:stop])

        halves(of_rows, len(forms), 200.0 * len(ranked.data))
        if design.border.size:  # the dense columns' part, from their columns of the inverse
            units = np.zeros((size, len(design.border)))
            units[design.border, np.arange(len(design.border))] = 1.0
            columns = self.solve(units)
            forms += np.einsum("ij,ij->i", 2 * (thin @ columns) + design.dense @ columns[design.border], design.dense)
        return forms

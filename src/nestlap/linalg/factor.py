"""A Cholesky factor, and what can be read from it."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np
from scipy import sparse

from nestlap.arrays import Floats, Ints
from nestlap.linalg import blas, dense
from nestlap.linalg.design import Design
from nestlap.linalg.gram import Gram
from nestlap.linalg.layout import Branches, Layout
from nestlap.linalg.schur import Schur
from nestlap.linalg.series import Series
from nestlap.linalg.substitution import put, quadratic_forms, squared_norms, substitute
from nestlap.linalg.supernodal import cholesky, invert
from nestlap.workers import halves, private, runs, spread, together, worth_a_thread

_LARGE = 2**22  # entries
_FAR, _BLOCK = 3e4, 32  # a row that reads more of the factor is solved for together with so many others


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
    rows_apart: Ints  # the layout's rows, where those of the trunk are moved past the last node
    schur: Schur | None  # if a series is tried on the last panel

    def workspace(self) -> tuple[Floats, Ints, Ints]:
        """What the panel loops need for one run."""
        return private(self.most_below**2), private(self.most_below, np.uint64), blas.scratch()

    def root(self, panels: Floats) -> Floats:
        """The last supernode's panel, as a matrix."""
        (column, _, entry), (size, _, _) = self.layout.starts[-2:]
        return panels[entry:].reshape(size - column, -1).T

    @property
    def looped(self) -> int:
        """How many supernodes the panel loops factorise and invert. A wide last one is not among them."""
        columns = self.layout.starts[:, 0]
        return len(columns) - 1 - int(np.ptp(columns[-2:]) >= dense.NARROWEST or self.schur is not None)

    def split(self, count: int, work: float) -> tuple[int, int]:
        """Where the second branch and the trunk start among so many supernodes. With little work, all is trunk."""
        return (self.branches.middle, min(self.branches.trunk, count)) if worth_a_thread(work) else (0, 0)

    def downwards(self, run: Callable[[int, int], object], count: int, work: float) -> None:
        """Run over so many supernodes, from the last."""
        middle, trunk = self.split(count, work)
        run(trunk, count)
        if trunk:
            together(partial(run, 0, middle), partial(run, middle, trunk), work)


def factorise(analysis: Analysis, panels: Floats) -> tuple[float, Series | None]:
    """Overwrite a matrix with its factor, and give its log-determinant, or NaN.

    A wide last panel that a series can serve is left to that.
    """
    (starts, rows, owners), count = analysis.layout, analysis.looped
    reach, _, end = starts[-2 if analysis.schur else -1]
    work = analysis.branches.work - 6.0 * (end - starts[analysis.branches.trunk, 2])
    (middle, trunk), log_det = analysis.split(count, work), 0.0

    def run(first: int, stop: int, own: Floats = panels, apart: Floats = panels) -> float:
        return cholesky(starts, rows, owners[:reach], own, apart, *analysis.workspace(), False, first, stop)

    def second_branch() -> tuple[float, Floats]:
        apart = np.zeros(end - starts[trunk, 2])  # both branches add to the trunk
        return run(middle, trunk, panels[: starts[trunk, 2]], apart), apart

    if trunk:
        log_det, (second, apart) = together(partial(run, 0, middle), second_branch, work)
        panels[starts[trunk, 2] : end] += apart
        log_det += second
    log_det += run(trunk, count)
    if count == len(starts) - 1 or np.isnan(log_det):
        return log_det, None
    root = analysis.root(panels)
    if analysis.schur and (series := Series(analysis.schur.read(panels), root)).accurate:
        return log_det + series.log_det, series
    return log_det + 2 * np.log(root.diagonal()).sum() if dense.cholesky(root) else np.nan, None


class Factor:
    """H = P L Lᵀ Pᵀ, where a series may stand for L's last panel. Nodes come and go in the caller's order."""

    def __init__(self, analysis: Analysis, panels: Floats, log_det: float, series: Series | None) -> None:
        if not np.isfinite(log_det):
            raise NotPositiveDefinite
        self._analysis, self.log_det, self._series = analysis, float(log_det), series
        self._inverse: Floats | None = None
        self._row_variances: Floats | None = None
        self._starts = analysis.layout.starts[: len(analysis.layout.starts) - (series is not None)]
        self._panels = panels[: self._starts[-1, 2]].copy() if series else panels
        self._unused = [panels] if series else []  # a series reads no panel, so its first inverse takes these

    def _substitute(self, forward: bool, x: Floats, rows: Ints, first: int, stop: int) -> None:
        count = prod(x.shape[1:])
        workspace = private(self._analysis.most_below * count), blas.scratch()
        substitute(self._starts, rows, self._panels, x.reshape(-1), count, forward, *workspace, first, stop)

    def _solving(self, x: Floats) -> float:
        """The work in one branch of a substitution."""
        branches = self._analysis.branches
        return min(branches.work, (5.0 + 2 * prod(x.shape[1:])) * branches.entries)

    def _forwards(self, right: Floats) -> Floats:
        analysis, size, count, work = self._analysis, len(right), len(self._starts) - 1, self._solving(right)
        (middle, trunk), right = analysis.split(count, work), np.ascontiguousarray(right, dtype=float)
        shared = self._starts[trunk, 0]
        # The second branch adds to a trunk of its own, at the end.
        x = np.empty((2 * size - shared if trunk else size, *right.shape[1:]))
        right.take(analysis.order[shared:], axis=0, out=x[shared:size], mode="clip")

        def branch(rows: Ints, first: int, stop: int) -> None:
            own = slice(self._starts[first, 0], self._starts[stop, 0])
            right.take(analysis.order[own], axis=0, out=x[own], mode="clip")
            self._substitute(True, x, rows, first, stop)

        if trunk:
            x[size:] = 0.0
            together(
                partial(branch, analysis.layout.rows, 0, middle),
                partial(branch, analysis.rows_apart, middle, trunk),
                work,
            )
            x[shared:size] += x[size:]
        self._substitute(True, x, analysis.layout.rows, trunk, count)
        return x[:size]

    def _backwards(self, x: Floats, by_series: Callable[[Series, Floats], Floats]) -> Floats:
        analysis, count, solved = self._analysis, len(self._starts) - 1, np.empty(x.shape)
        if self._series:
            root = x.reshape(len(x), prod(x.shape[1:]))[self._starts[-1, 0] :]
            root[:] = by_series(self._series, root)
            put(x.reshape(-1), analysis.order, solved.reshape(-1), self._starts[-1, 0], len(x))

        def run(first: int, stop: int) -> None:
            self._substitute(False, x, analysis.layout.rows, first, stop)
            put(x.reshape(-1), analysis.order, solved.reshape(-1), self._starts[first, 0], self._starts[stop, 0])

        analysis.downwards(run, count, self._solving(x))
        return solved

    def solve(self, right: Floats) -> Floats:
        """H⁻¹ times a vector or a matrix."""
        return self._backwards(self._forwards(right), Series.solve)

    def colour(self, noise: Floats) -> Floats:
        """P L⁻ᵀ z, which turns standard normal columns into draws with the covariance H⁻¹."""
        return self._backwards(np.array(noise, order="C"), Series.colour)

    @property
    def inverse(self) -> Floats:
        """H⁻¹ on the factor's pattern, in the same panels."""
        if (panels := self._inverse) is None:  # before Python 3.12, all of a class's cached properties wait on one lock
            analysis = self._analysis
            panels = self._with_schur(self._series) if self._series else np.empty(len(self._panels))
            whole = self._starts[analysis.looped, 2]
            panels[whole : len(self._panels)] = self._panels[whole:]

            def run(first: int, stop: int) -> None:
                own = slice(*self._starts[[first, stop], 2])
                panels[own] = self._panels[own]
                invert(*analysis.layout, panels, *analysis.workspace(), True, private(analysis.most_panel), first, stop)

            if whole < len(panels):
                (self._series.invert if self._series else dense.invert)(analysis.root(panels))
            analysis.downwards(run, analysis.looped, analysis.branches.work)
            self._inverse = panels
        return panels

    def _with_schur(self, series: Series) -> Floats:
        """Panels of which the last holds the matrix that a series stands for."""
        with suppress(IndexError):
            return self._unused.pop()
        panels = np.zeros(self._analysis.layout.starts[-1, 2])
        series.parts.write(self._analysis.root(panels))
        return panels

    def forget_inverse(self) -> None:
        """Free a large selected inverse, which is computed again if it is needed."""
        if self._analysis.layout.starts[-1, 2] > _LARGE:
            self._inverse = None

    def row_variances(self) -> Floats:
        """diag(A H⁻¹ Aᵀ) for the design that the pattern was analysed with, which the caller must not change."""
        if self._row_variances is None:
            self._row_variances = self._analysis.gram.variances(self.inverse)
        return self._row_variances

    def quadratic_forms(self, design: Design) -> Floats:
        """diag(A H⁻¹ Aᵀ) for any rows, within the pattern or not."""
        analysis, thin, size = self._analysis, design.sparse, len(self._analysis.order)
        ranked = sparse.csr_array((thin.data.copy(), analysis.ranks[thin.indices], thin.indptr), shape=thin.shape)
        ranked.sort_indices()
        forms, known = np.empty(design.shape[0]), (*analysis.layout, self._panels, self.inverse)
        budget = np.inf if self._series else _FAR
        pointers, *entries = _arrays(ranked)

        def of_rows(own: slice) -> None:
            workspace = np.empty((3, size), dtype=np.int64), np.empty((3, size))
            quadratic_forms(*known, pointers[own.start : own.stop + 1], *entries, *workspace, budget, forms[own])

        spread(of_rows, runs(len(forms), 2**12), 200.0 * len(ranked.data) * min(2**12 / (len(forms) + 1), 1))
        if (far := np.flatnonzero(forms == -np.inf)).size and not self._series:
            far = far[np.argsort(ranked.indices[ranked.indptr[far]], kind="stable")]  # neighbours share a path
            forms[far] = self._squared_norms(ranked[far])
        if design.border.size:  # the dense columns' part, from their columns of the inverse
            units = np.zeros((size, len(design.border)))
            units[design.border, np.arange(len(design.border))] = 1.0
            columns = self.solve(units)
            columns[design.border] /= 2
            forms += 2 * np.einsum("ij,ij->i", design @ columns, design.dense)
        return forms

    def _squared_norms(self, ranked: sparse.csr_array) -> Floats:
        """|L⁻¹a|² for rows that reach far up the tree, in blocks that BLAS takes."""
        analysis, (pointers, *entries), norms = self._analysis, _arrays(ranked), np.zeros(ranked.shape[0])

        def of_rows(first: int, stop: int) -> None:
            x, reached = np.zeros(ranked.shape[1] * _BLOCK), np.zeros(len(self._starts) - 1, dtype=np.uint8)
            workspace = x, reached, private(analysis.most_below * _BLOCK), blas.scratch(), True
            for start in range(first, stop, _BLOCK):
                own = norms[start : min(start + _BLOCK, stop)]
                squared_norms(*analysis.layout, self._panels, pointers[start:], *entries, *workspace, own)

        halves(of_rows, len(norms), 1e5 * len(norms))
        return norms


def _arrays(rows: sparse.csr_array) -> tuple[Ints, Ints, Floats]:
    return rows.indptr.astype(np.int64), rows.indices.astype(np.int32), rows.data

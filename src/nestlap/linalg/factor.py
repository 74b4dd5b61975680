"""A Cholesky factor, and what can be read from it."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from nestlap.arrays import Floats, Ints
from nestlap.linalg import blas
from nestlap.linalg.design import Design
from nestlap.linalg.gram import Gram
from nestlap.linalg.layout import Layout
from nestlap.linalg.substitution import quadratic_forms, substitute
from nestlap.linalg.supernodal import cholesky, invert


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

    def workspace(self) -> tuple[Floats, Ints, Ints]:
        """What the panel loops need for one run."""
        return np.empty(self.most_below**2), np.empty(self.most_below, dtype=np.uint64), blas.scratch()


def factorise(analysis: Analysis, panels: Floats) -> None:
    """Overwrite a matrix with its factor."""
    if not cholesky(*analysis.layout, panels, *analysis.workspace(), False):
        raise NotPositiveDefinite


class Factor:
    """H = P L Lᵀ Pᵀ. Nodes come and go in the caller's order."""

    def __init__(self, analysis: Analysis, panels: Floats) -> None:
        self._analysis, self._panels = analysis, panels
        self.log_det = 2 * float(np.log(panels[analysis.diagonal]).sum())
        if not np.isfinite(self.log_det):
            raise NotPositiveDefinite

    def _substitute(self, x: Floats, *directions: bool) -> Floats:
        analysis, count = self._analysis, x.size // max(len(x), 1)
        spare, scratch = np.empty(analysis.most_below * count), blas.scratch()
        for forward in directions:
            substitute(*analysis.layout[:2], self._panels, x.reshape(-1), count, forward, spare, scratch)
        return x.take(analysis.ranks, axis=0)

    def solve(self, right: Floats) -> Floats:
        """H⁻¹ times a vector or a matrix."""
        return self._substitute(
            np.ascontiguousarray(right.take(self._analysis.order, axis=0), dtype=float), True, False
        )

    def colour(self, noise: Floats) -> Floats:
        """P L⁻ᵀ z, which turns standard normal columns into draws with the covariance H⁻¹."""
        return self._substitute(np.array(noise, order="C"), False)

    @cached_property
    def inverse(self) -> Floats:
        """H⁻¹ on the factor's pattern, in the same panels."""
        panels, analysis = self._panels.copy(), self._analysis
        invert(*analysis.layout, panels, *analysis.workspace(), True, np.empty(analysis.most_panel))
        return panels

    def row_variances(self) -> Floats:
        """diag(A H⁻¹ Aᵀ) for the design that the pattern was analysed with."""
        return self._analysis.gram.variances(self.inverse)

    def quadratic_forms(self, design: Design) -> Floats:
        """diag(A H⁻¹ Aᵀ) for any rows, within the pattern or not."""
        analysis, thin, size = self._analysis, design.sparse, len(self._analysis.order)
        ranked = sparse.csr_array((thin.data.copy(), analysis.ranks[thin.indices], thin.indptr), shape=thin.shape)
        ranked.sort_indices()
        rows = ranked.indptr.astype(np.int64), ranked.indices.astype(np.int32), ranked.data
        forms = np.empty(design.shape[0])
        quadratic_forms(
            *analysis.layout,
            self._panels,
            self.inverse,
            *rows,
            np.empty((3, size), dtype=np.int64),
            np.empty((3, size)),
            forms,
        )
        if design.border.size:  # the dense columns' part, from their columns of the inverse
            units = np.zeros((size, len(design.border)))
            units[design.border, np.arange(len(design.border))] = 1.0
            columns = self.solve(units)
            forms += np.einsum("ij,ij->i", 2 * (thin @ columns) + design.dense @ columns[design.border], design.dense)
        return forms

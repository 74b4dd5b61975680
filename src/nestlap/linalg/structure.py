"""The one symbolic analysis of a pattern."""

import numpy as np
from scipy import sparse

from nestlap.arrays import Floats, Ints
from nestlap.linalg.cholmod import Cholmod
from nestlap.linalg.design import Design
from nestlap.linalg.factor import Analysis, Factor, factorise
from nestlap.linalg.gram import Gram
from nestlap.linalg.layout import analyse, branches, positions
from nestlap.linalg.ordering import graph, ranks_of
from nestlap.linalg.series import ERROR

_WIDE_ROOT = 3000  # columns, past which a dense factor takes seconds


class Structure:
    """The symmetric matrices M + AᵀWA, for one pattern of M and one design A, as flat arrays of panels.

    Parameters
    ----------
    size : int
    pattern : tuple of ndarray
        The rows and the columns of M's entries. The diagonal is always present.
    design : Design, optional
    solver : {"builtin", "cholmod"}

    Attributes
    ----------
    entries : int
        The length of an array of panels.
    diagonal : ndarray of int
        The diagonal's positions in it.
    flops : float
        Of one factorisation.
    undivided_flops : float
        The same, or 0 if two threads can share them.
    error : float
        The most that a log-determinant may be off, beyond rounding.
    """

    def __init__(
        self, size: int, pattern: tuple[Ints, Ints], design: Design | None = None, solver: str = "builtin"
    ) -> None:
        design = Design([sparse.csr_array((0, size))]) if design is None else design
        apart = pattern[0] != pattern[1]
        order, self._layout, self.flops = analyse(
            graph(size, pattern[0][apart], pattern[1][apart], design.sparse), design.border
        )
        self._ranks, self.entries = ranks_of(order, size), int(self._layout.starts[-1, 2])
        self.diagonal = self.positions(np.arange(size), np.arange(size))
        gram = Gram(design, self._layout, self._ranks, self.positions(design.border[:, None], design.border))
        widths, heights, areas = np.diff(self._layout.starts, axis=0).T
        most = int((heights - widths).max(initial=0)), int(areas.max(initial=0))
        split = branches(self._layout)
        wide_root = bool(solver == "builtin" and not split.work and len(widths) > 1 and widths[-1] >= _WIDE_ROOT)
        self.error = ERROR if wide_root else 0.0
        self._analysis = Analysis(order, self._ranks, self._layout, self.diagonal, gram, *most, split, wide_root)
        self.undivided_flops = 0.0 if split.work else self.flops
        self._factorise = Cholmod(self._analysis) if solver == "cholmod" and size else factorise

    def positions(self, rows: Ints, columns: Ints) -> Ints:
        """Where entries of the pattern, from either triangle, lie among the panels."""
        rows, columns = np.broadcast_arrays(rows, columns)
        found = np.empty(rows.size, dtype=np.intp)
        positions(*self._layout, self._ranks[rows.ravel()], self._ranks[columns.ravel()], found)
        return found.reshape(rows.shape)

    def zeros(self) -> Floats:
        """The zero matrix."""
        return np.zeros(self.entries)

    def gram(self, weights: Floats) -> Floats:
        """AᵀWA."""
        return self._analysis.gram.assemble(weights)

    def factor(self, panels: Floats) -> Factor:
        """Factorise a matrix, overwriting it. Raises `NotPositiveDefinite`."""
        return Factor(self._analysis, panels, self._factorise(self._analysis, panels))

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
from nestlap.linalg.schur import Schur
from nestlap.linalg.series import ERROR


class Structure:
    """The symmetric matrices M + AᵀWA, for one pattern of M and one design A, as flat arrays of panels.

    Parameters
    ----------
    size : int
    pattern : tuple of ndarray
        The rows and the columns of M's entries. The diagonal is always present.
    design : Design, optional
    solver : {"builtin", "cholmod"}
    cliques : csr_array, optional
        Further rows, whose nodes the pattern joins as it does those of the design's.

    Attributes
    ----------
    entries : int
        The length of an array of panels.
    diagonal : ndarray of int
        The diagonal's positions in it.
    flops : float
        Of one factorisation.
    gram_work : float
        The operations in AᵀWA.
    undivided_flops : float
        The flops, or 0 if two threads can share them.
    error : float
        The most that a log-determinant may be off, beyond rounding.
    """

    def __init__(
        self,
        size: int,
        pattern: tuple[Ints, Ints],
        design: Design | None = None,
        solver: str = "builtin",
        cliques: sparse.csr_array | None = None,
    ) -> None:
        design = Design([sparse.csr_array((0, size))]) if design is None else design
        apart = pattern[0] != pattern[1]
        joined = design.sparse if cliques is None else sparse.vstack([design.sparse, cliques], format="csr")
        links = graph(size, pattern[0][apart], pattern[1][apart], joined)
        order, self._layout, self.flops = analyse(links, design.border)
        starts, rows, _ = self._layout
        self._ranks, self.entries = ranks_of(order, size), int(starts[-1, 2])
        self.diagonal = self.positions(np.arange(size), np.arange(size))
        gram = Gram(design, self._layout, self._ranks, self.positions(design.border[:, None], design.border))
        self.gram_work = gram.work
        widths, heights, areas = np.diff(starts, axis=0).T
        most = int((heights - widths).max(initial=0)), int(np.where(heights > widths, areas, heights).max(initial=0))
        split = branches(self._layout)
        trunk = int(starts[split.trunk, 0])
        apart = rows + np.int32(size - trunk) * (rows >= trunk)
        schur = Schur.pattern(self._layout, links, order, len(design.border)) if solver == "builtin" else None
        self.error = ERROR if schur else 0.0
        self._analysis = Analysis(order, self._ranks, self._layout, self.diagonal, gram, *most, split, apart, schur)
        self.undivided_flops = 0.0 if split.work > 0.02 * self.flops or schur else self.flops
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
        return Factor(self._analysis, panels, *self._factorise(self._analysis, panels))

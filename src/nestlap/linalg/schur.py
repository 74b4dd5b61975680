"""The last panel once all the others are eliminated, S = H − B Bᵀ, kept as its two sparse parts."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from nestlap.arrays import Floats, Ints
from nestlap.compiled import kernel
from nestlap.linalg.layout import Layout
from nestlap.linalg.ordering import Graph
from nestlap.workers import halves, spread

_WIDE = 3000  # columns, past which a dense factor takes seconds
_SCATTER = 100  # the cost of one product in B Bᵀ, where a dense factor costs the cube of its columns
_RUN = 128  # columns in one task


@kernel
def _subtract_products(
    row_starts: Ints,
    columns: Ints,
    by_row: Floats,
    column_starts: Ints,
    rows: Ints,
    by_column: Floats,
    upper: Floats,
    first: int,
    stop: int,
) -> None:
    """Subtract B Bᵀ from some rows of an upper triangle. Each stays in cache while it is summed."""
    for j in range(first, stop):
        for place in range(row_starts[j], row_starts[j + 1]):
            column, weight = columns[place], by_row[place]
            for other in range(column_starts[column + 1] - 1, column_starts[column] - 1, -1):
                i = rows[np.uint64(other)]
                if i < j:
                    break
                upper[j, np.uint64(i)] -= weight * by_column[np.uint64(other)]


class Schur(NamedTuple):
    """H, B and Bᵀ. Those that `pattern` gives hold places among the panels, from which `read` takes the values."""

    own: sparse.csr_array
    by_row: sparse.csr_array
    by_column: sparse.csr_array

    @classmethod
    def pattern(cls, layout: Layout, graph: Graph, order: Ints, border: int) -> "Schur | None":
        """The places, if the last panel is wide and both parts are sparse."""
        starts, rows, owners = layout
        if len(starts) < 3 or (width := int(starts[-1, 0] - starts[-2, 0])) < _WIDE:
            return None
        first, _, entry = starts[-2]
        nodes, owners = order[first:], owners[:first]
        lengths = np.add.reduceat(rows >= first, starts[:-1, 1])[owners]
        if _SCATTER * lengths @ (lengths + 0.0) > width**3 or 8 * border > width or lengths.sum() >= 2**31:
            return None
        ends = sparse.vstack([sparse.csr_array((width - border, width)), sparse.csr_array(np.ones((border, width)))])
        own = graph.matrix()[nodes][:, nodes] + sparse.eye_array(width) + ends
        own = sparse.csr_array(own + own.T)
        if 4 * own.nnz > width**2:
            return None
        i, j = np.repeat(np.arange(width), np.diff(own.indptr)), own.indices.astype(np.intp)
        own.data = entry + width * np.minimum(i, j) + np.maximum(i, j)

        pointers = np.concatenate([[0], lengths.cumsum()], dtype=np.int32)
        back = np.arange(pointers[-1]) - np.repeat(pointers[1:], lengths)  # from the end of each column
        stops = layout.column_ends()[:first]
        local = rows[np.repeat(starts[owners + 1, 1], lengths) + back] - np.int32(first)
        by_column = sparse.csr_array((np.repeat(stops, lengths) + back, local, pointers), shape=(first, width))
        return cls(own, by_column.T.tocsr(), by_column)

    def read(self, panels: Floats) -> "Schur":
        """The values, from panels of which all but the last are factorised, and have left that untouched."""
        return Schur(*(sparse.csr_array((panels[m.data], m.indices, m.indptr), shape=m.shape) for m in self))

    def times(self, x: Floats) -> Floats:
        """S x."""
        whole = self.by_column

        def of_columns(first: int, stop: int) -> Floats:
            pointers, own = whole.indptr[first : stop + 1], slice(whole.indptr[first], whole.indptr[stop])
            parts = whole.data[own], whole.indices[own], pointers - pointers[0]
            some = sparse.csr_array(parts, shape=(stop - first, len(x)))
            return some.T @ (some @ x)

        return self.own @ x - sum(halves(of_columns, whole.shape[0], 20.0 * whole.nnz))

    def write(self, lower: Floats) -> None:
        """Write S into a lower triangle in Fortran's order, which is zero outside H's pattern."""
        own = sparse.tril(self.own)
        lower[own.row, own.col] = own.data
        parts = [array for matrix in self[1:] for array in (matrix.indptr, matrix.indices, matrix.data)]
        spread(
            lambda first: _subtract_products(*parts, lower.T, first, min(first + _RUN, len(lower))),
            range(0, len(lower), _RUN),
            np.inf,
        )

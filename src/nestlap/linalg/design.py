"""A matrix of sparse and dense columns."""

from collections.abc import Callable, Sequence
from copy import copy
from functools import cached_property, partial

import numpy as np
from scipy import sparse

from nestlap.arrays import Floats, Ints, Matrix
from nestlap.compiled import kernel
from nestlap.workers import halves, private, spread, together, worth_a_thread

_FEW = 4  # columns, up to which the loops for one vector are quicker than SciPy's for many


@kernel
def _times(
    pointers: Ints,
    nodes: Ints,
    entries: Floats,
    dense: Floats,
    x: Floats,
    border: Floats,
    out: Floats,
    first: int,
    stop: int,
) -> None:
    for row in range(np.uint64(first), np.uint64(stop)):
        total = 0.0
        for place in range(np.uint64(pointers[row]), np.uint64(pointers[row + np.uint64(1)])):
            total += entries[place] * x[np.uint64(nodes[place])]
        for k in range(np.uint64(len(border))):
            total += dense[row, k] * border[k]
        out[row] = total


@kernel
def _transpose_times(
    pointers: Ints,
    nodes: Ints,
    entries: Floats,
    dense: Floats,
    v: Floats,
    out: Floats,
    border: Floats,
    first: int,
    stop: int,
) -> None:
    for row in range(np.uint64(first), np.uint64(stop)):
        value = v[row]
        for place in range(np.uint64(pointers[row]), np.uint64(pointers[row + np.uint64(1)])):
            out[np.uint64(nodes[place])] += entries[place] * value
        for k in range(np.uint64(len(border))):
            border[k] += dense[row, k] * value


class Design:
    """Blocks side by side.

    Attributes
    ----------
    shape : tuple of int
    sparse : csr_array
        The sparse blocks, with the dense blocks' columns left empty.
    border : ndarray of int
        The columns of the dense blocks.
    dense : ndarray
        Their values.
    """

    def __init__(self, blocks: Sequence[Matrix]) -> None:
        rows, starts = blocks[0].shape[0], np.cumsum([0, *(block.shape[1] for block in blocks)])
        placed = list(zip(blocks, starts, strict=False))
        dense = [(block, start) for block, start in placed if isinstance(block, np.ndarray)]
        thin = [(block, start) for block, start in placed if not isinstance(block, np.ndarray)]
        self.shape = rows, int(starts[-1])
        self.dense = np.ascontiguousarray(np.hstack([np.zeros((rows, 0)), *(block for block, _ in dense)]))
        self.border = np.concatenate([starts[:0], *(start + np.arange(block.shape[1]) for block, start in dense)])

        pointers = sum((block.indptr for block, _ in thin), np.zeros(rows + 1, dtype=np.int32)).astype(np.int32)
        indices, data, free = np.empty(pointers[-1], dtype=np.int32), np.empty(pointers[-1]), pointers[:-1].copy()
        for block, start in thin:
            lengths = block.indptr[1:] - block.indptr[:-1]
            places = np.repeat(free - block.indptr[:-1], lengths) + np.arange(block.indptr[-1])
            indices[places], data[places] = block.indices + start, block.data
            free += lengths
        self.sparse = sparse.csr_array((data, indices, pointers), shape=self.shape)
        self.sparse.sum_duplicates()

    @property
    def _rows(self) -> tuple[Ints, Ints, Floats, Floats]:
        return self.sparse.indptr, self.sparse.indices, self.sparse.data, self.dense

    @property
    def _work(self) -> float:
        return 8.0 * (len(self.sparse.data) + self.dense.size)

    def __matmul__(self, x: Floats) -> Floats:
        if x.ndim > 1 and 0 < x.shape[1] <= _FEW and worth_a_thread(self._work):
            product = np.empty((x.shape[1], self.shape[0]))
            for column, out in zip(x.T, product, strict=True):
                self._times(column, out)
            return product.T
        if x.ndim > 1:
            product = self.sparse @ x
            border, size = x[self.border], max(2**17 // max(x.shape[1], 1), 1024)

            def add_dense(first: int) -> None:
                product[first : first + size] += self.dense[first : first + size] @ border

            spread(add_dense, range(0, len(product), size), size * x.shape[1] * (8.0 + len(border) / 3))
            return product
        return self._times(x, np.empty(self.shape[0]))

    def _times(self, x: Floats, out: Floats) -> Floats:
        vectors = np.require(x, float, ["C", "W"]), x[self.border]
        halves(partial(_times, *self._rows, *vectors, out), self.shape[0], self._work)
        return out

    def transpose_times(self, v: Floats) -> Floats:
        """Aᵀ v, for a vector or a matrix."""
        if v.ndim > 1:
            product = self.sparse.T @ v
            product[self.border] = self.dense.T @ v
            return product

        def of_rows(product: Floats, first: int, stop: int) -> Floats:
            by_border = private(len(self.border))
            _transpose_times(*self._rows, weights, product, by_border, first, stop)
            return by_border

        weights = np.require(v, float, ["C", "W"])
        product, by_border = self.accumulate(of_rows, self.shape[1], self._work)
        product[self.border] = by_border
        return product

    @cached_property
    def cut(self) -> tuple[int, bool]:
        """A row near the middle, and whether the rows before it share no sparse column with the rest."""
        pointers, nodes, middle = self.sparse.indptr, self.sparse.indices, self.shape[0] // 2
        seen, row = np.zeros(self.shape[1], dtype=bool), middle
        for _ in range(2):  # once more from the end of a group that straddles the middle
            seen[nodes[: pointers[row]]] = True
            if not (shared := np.flatnonzero(seen[nodes[pointers[row] :]])).size:
                return row, True
            if (row := int(np.searchsorted(pointers, pointers[row] + shared[-1], "right"))) > 1.2 * middle:
                break
        return middle, False

    def accumulate(self, task: Callable[[Floats, int, int], Floats], size: int, work: float) -> tuple[Floats, Floats]:
        """Sum over the rows, on both sides of the cut at once if that pays.

        ``task(total, first, stop)`` adds to the places that belong to its rows' sparse columns, and returns the
        rest of its sum. The result is both totals.
        """
        total, rows = np.zeros(size), self.shape[0]
        if not (worth_a_thread(work / 2) and worth_a_thread(work / 2 - (0 if self.cut[1] else 6.0 * size))):
            return total, task(total, 0, rows)
        (middle, clean), second = self.cut, total if self.cut[1] else np.zeros(size)
        rests = together(partial(task, total, 0, middle), partial(task, second, middle, rows), work / 2)
        if not clean:
            total += second
        return total, rests[0] + rests[1]

    def take(self, rows: Ints) -> "Design":
        """Some of the rows."""
        taken = copy(self)
        taken.__dict__.pop("cut", None)
        taken.sparse, taken.dense, taken.shape = self.sparse[rows], self.dense[rows], (len(rows), self.shape[1])
        return taken

    def tocsr(self) -> sparse.csr_array:
        """All the columns in one sparse matrix."""
        rows, width = self.dense.shape
        parts = self.dense.ravel(), np.tile(self.border, rows), width * np.arange(rows + 1)
        return self.sparse + sparse.csr_array(parts, shape=self.shape)

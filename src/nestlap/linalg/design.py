"""A matrix of sparse and dense columns."""

from collections.abc import Sequence
from copy import copy
from functools import cached_property

import numpy as np
from scipy import sparse

from nestlap.arrays import Floats, Ints, Matrix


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

    @cached_property
    def _transposed(self) -> sparse.csc_array:
        return self.sparse.T

    def __matmul__(self, x: Floats) -> Floats:
        product = self.sparse @ x
        product += self.dense @ x[self.border]
        return product

    def transpose_times(self, v: Floats) -> Floats:
        """Aᵀ v, for a vector or a matrix."""
        product = self._transposed @ v
        product[self.border] = self.dense.T @ v
        return product

    def take(self, rows: Ints) -> "Design":
        """Some of the rows."""
        taken = copy(self)
        taken.__dict__.pop("_transposed", None)
        taken.sparse, taken.dense, taken.shape = self.sparse[rows], self.dense[rows], (len(rows), self.shape[1])
        return taken

    def tocsr(self) -> sparse.csr_array:
        """All the columns in one sparse matrix."""
        rows, width = self.dense.shape
        parts = self.dense.ravel(), np.tile(self.border, rows), width * np.arange(rows + 1)
        return self.sparse + sparse.csr_array(parts, shape=self.shape)

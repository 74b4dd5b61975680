"""A model matrix whose mostly-zero columns are kept sparse."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from nestlap.arrays import Floats, Mask, Matrix


@dataclass(frozen=True, eq=False)
class ModelMatrix:
    """Columns in their formula's order, held in a dense part and a sparse one.

    Attributes
    ----------
    dense : ndarray
    dummies : csr_array or None
    is_dummy : ndarray of bool
        For each column, whether it is in `dummies`.
    """

    dense: Floats
    dummies: sparse.csr_array | None
    is_dummy: Mask

    @classmethod
    def join(cls, blocks: Sequence[Matrix], rows: int) -> "ModelMatrix":
        """Blocks of columns, side by side."""
        dense = [block for block in blocks if isinstance(block, np.ndarray)]
        dummies = [block for block in blocks if not isinstance(block, np.ndarray)]
        kinds = np.array([not isinstance(block, np.ndarray) for block in blocks], dtype=bool)
        return cls(
            np.hstack(dense) if dense else np.zeros((rows, 0)),
            sparse.csr_array(sparse.hstack(dummies, format="csr")) if dummies else None,
            np.repeat(kinds, [block.shape[1] for block in blocks]),
        )

    def keep(self, columns: Mask) -> "ModelMatrix":
        """The columns that a mask chooses."""
        if columns.all():
            return self
        chosen = np.flatnonzero(columns[self.is_dummy])
        dummies = self.dummies[:, chosen] if self.dummies is not None and len(chosen) else None
        return ModelMatrix(self.dense[:, columns[~self.is_dummy]], dummies, self.is_dummy[columns])

    def __matmul__(self, coefficients: Floats) -> Floats:
        product = self.dense @ coefficients[~self.is_dummy]
        return product if self.dummies is None else product + self.dummies @ coefficients[self.is_dummy]

    def transpose_times(self, values: Floats) -> Floats:
        """Xᵀ values."""
        product = np.empty(len(self.is_dummy))
        product[~self.is_dummy] = values @ self.dense
        if self.dummies is not None:
            product[self.is_dummy] = self.dummies.T @ values
        return product

    def toarray(self) -> Floats:
        """All the columns, dense."""
        if self.dummies is None:
            return self.dense
        full = np.empty((len(self.dense), len(self.is_dummy)))
        full[:, ~self.is_dummy], full[:, self.is_dummy] = self.dense, self.dummies.toarray()
        return full


def row_products(first: Matrix, second: Matrix) -> Matrix:
    """Every column of `first` times every column of `second`, the first varying fastest. Both are of one kind."""
    rows, width = first.shape[0], first.shape[1] * second.shape[1]
    if isinstance(first, np.ndarray) or isinstance(second, np.ndarray):
        return (second[:, :, None] * first[:, None, :]).reshape(rows, width)
    repeated = first[np.repeat(np.arange(rows), np.diff(second.indptr))]
    counts = np.diff(repeated.indptr)
    data = repeated.data * np.repeat(second.data, counts)
    indices = repeated.indices + first.shape[1] * np.repeat(second.indices, counts)
    return sparse.csr_array((data, indices, repeated.indptr[second.indptr]), shape=(rows, width))

"""The space that a model matrix spans: its independent columns, and least squares on them."""

import numpy as np
from scipy import linalg, sparse

from nestlap.arrays import Floats, Mask
from nestlap.data.matrix import ModelMatrix

_CHUNK = 8192  # rows factorised at a time, to stay in cache


class Span:
    """The columns of X that no earlier ones span, under weights W.

    Attributes
    ----------
    kept : ndarray of bool
    matrix : ModelMatrix
        Those columns.
    root : ndarray
        The upper triangle R with RᵀR = XᵀWX / Σw for those columns.
    """

    def __init__(self, matrix: ModelMatrix, weights: Floats) -> None:
        self._shares = weights / weights.sum()
        dense, roots = matrix.dense, np.sqrt(self._shares)
        root: Floats = np.zeros((dense.shape[1],) * 2)
        for first in range(0, len(dense) if dense.size else 0, _CHUNK):
            rows = slice(first, first + _CHUNK)
            root = triangle(np.vstack([root, roots[rows, None] * dense[rows]]))
        self.kept = np.ones(len(matrix.is_dummy), dtype=bool)
        self.kept[~matrix.is_dummy], self.root = _independent(root, self._shares @ dense)
        self.matrix = matrix.keep(self.kept)
        if self.matrix.dummies is not None:
            root = self._with_dummies(self.matrix.dummies)
            kept, self.root = _independent(root, self.matrix.transpose_times(self._shares))
            self.kept[self.kept.copy()], self.matrix = kept, self.matrix.keep(kept)

    def _with_dummies(self, dummies: sparse.csr_array) -> Floats:
        """The root for all the columns, from that of the dense ones and the Gram matrix of the sparse ones."""
        weighted = sparse.diags_array(self._shares) @ dummies
        shared = (weighted.T @ (self.matrix.dense @ np.linalg.inv(self.root))).T
        gram = (dummies.T @ weighted).toarray()
        norms = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1.0))
        # Pivoted Cholesky stops at the rank, so that rounding in the Gram matrix does not pass for a column.
        rest, order, rank, _ = linalg.lapack.dpstrf((gram - shared.T @ shared) / np.outer(norms, norms), tol=1e-11)
        rank *= rest[0, 0] ** 2 > 1e-11
        is_dummy, n_dense = self.matrix.is_dummy, len(self.root)
        root = np.zeros((len(is_dummy),) * 2)
        root[:n_dense, ~is_dummy], root[:n_dense, is_dummy] = self.root, shared
        root[n_dense : n_dense + rank, is_dummy] = np.triu(rest)[:rank, np.argsort(order)] * norms
        return triangle(root)

    def coordinates(self, values: Floats) -> Floats:
        """Rβ for the least-squares fit Xβ of one value a row."""
        return np.asarray(np.linalg.solve(self.root.T, self.matrix.transpose_times(self._shares * values)))

    def unexplained(self, values: Floats) -> float:
        """The root mean square of what least squares leaves."""
        return float(np.sqrt(self._shares @ self._residuals(values) ** 2))

    def _residuals(self, values: Floats) -> Floats:
        return values - self.matrix @ np.asarray(np.linalg.solve(self.root, self.coordinates(values)))

    def contains(self, values: Floats) -> bool:
        """Whether the columns span this one."""
        left = self.unexplained(self._residuals(values))  # a second pass removes the first one's rounding
        return bool(left <= _negligible(self._shares @ values**2, self._shares @ values, 1e-6))


def triangle(matrix: Floats) -> Floats:
    """R of the QR decomposition."""
    return np.asarray(np.linalg.qr(matrix, mode="r"))


def _negligible(mean_square: Floats | float, mean: Floats | float, share: float) -> Floats:
    """A residual that counts as none: a share of the column's sd, or the rounding in its values."""
    return share * np.sqrt(np.maximum(mean_square - np.square(mean), 0)) + 1e-11 * np.sqrt(mean_square)


def _independent(root: Floats, means: Floats) -> tuple[Mask, Floats]:
    """The columns of a square triangle that earlier ones do not span, and their own triangle."""
    least = _negligible(np.square(root).sum(axis=0), means, 1e-7)
    kept = np.ones(len(root), dtype=bool)
    while (aliased := np.flatnonzero(np.abs(root.diagonal()) <= least[kept])).size:
        kept[np.flatnonzero(kept)[aliased[0]]] = False
        root = linalg.qr_delete(np.eye(len(root)), root, aliased[0], which="col", check_finite=False)[1]
    return kept, root[: kept.sum()]

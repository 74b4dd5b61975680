"""The coefficients of the fixed effects, as a block of latent nodes with its prior."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import sparse

from nestlap.arrays import Floats, Matrix
from nestlap.data.matrix import ModelMatrix
from nestlap.latent import TETHER, LatentPrior, Precision
from nestlap.model.linear import LinearPart
from nestlap.model.priors import normal_or_number
from nestlap.model.span import triangle
from nestlap.parameters import COEFFICIENT_SD


class FixedEffects(LatentPrior):
    """β = centre + to_user @ x, where the nodes x have mean zero and well-conditioned columns.

    The dense columns are made orthonormal and the sparse ones are scaled, so units and origins do not
    matter. The default prior is N(β₀, (5s)² G⁻¹), where G = XᵀWX / Σw and Xβ₀ fits the constant m.
    It is built from the columns that have no prior of their own.

    Attributes
    ----------
    names : list of str
    centre : ndarray of shape (p,)
    to_user : ndarray of shape (p, size)
        A coefficient that a number fixes has a row of zeros.
    blocks : list
        The columns of the nodes for the observed rows: a sparse block, if any, and a dense one.
    """

    def __init__(
        self, linear: LinearPart, scale: float, level: float, priors: Mapping[str, Any], maximum_likelihood: bool
    ) -> None:
        self.names, span = linear.names, linear.span
        given = [normal_or_number(name, priors[name]) if name in priors else (0.0, np.inf) for name in self.names]
        self.centre, sds = np.reshape(given, (-1, 2)).T.copy()
        default, self._free = np.isinf(sds), sds > 0
        basis, default_root = np.linalg.qr(span.root[:, default])
        ones = span.coordinates(np.ones(len(linear.offset)))
        self.centre[default] = level * np.linalg.solve(default_root, basis.T @ ones)

        is_dummy = span.matrix.is_dummy
        dummies, dense = np.flatnonzero(self._free & is_dummy), np.flatnonzero(self._free & ~is_dummy)
        # Columns with priors of their own go last, where a tight prior binds the fewest nodes.
        dense = dense[np.argsort(~default[dense], kind="stable")]
        self.size, self._n_dummies = len(dummies) + len(dense), len(dummies)
        self._scales = 1 / np.linalg.norm(span.root[:, dummies], axis=0)
        dense_root = triangle(span.root[:, dense])
        rotation = np.linalg.inv(dense_root * np.sign(dense_root.diagonal())[:, None])
        self.to_user = np.zeros((len(self.names), self.size))
        self.to_user[dummies, np.arange(len(dummies))] = self._scales
        self.to_user[dense, len(dummies) :] = rotation
        self.blocks = self.blocks_of(span.matrix)

        self.pattern = np.tril_indices(self.size)
        entries, log_det = np.zeros(len(self.pattern[0])), 0.0
        if maximum_likelihood:
            self.maximised = np.arange(self.size)
            entries[self.pattern[0] == self.pattern[1]] = TETHER / scale**2
        else:
            own, default_root = self._free & ~default, default_root / (COEFFICIENT_SD * scale)
            root = np.vstack([default_root @ self.to_user[default], self.to_user[own] / sds[own, None]])
            diagonals = [default_root.diagonal(), 1 / sds[own], self._scales, rotation.diagonal()]
            entries, log_det = (root.T @ root)[self.pattern], 2 * np.log(np.abs(np.concatenate(diagonals))).sum()
        self._precision = Precision(entries, float(log_det), np.zeros((0, len(entries))), np.zeros(0))

    def precision(self, values: Floats) -> Precision:
        return self._precision

    def blocks_of(self, matrix: ModelMatrix) -> list[Matrix]:
        """The columns of the nodes, from the user's columns for any rows."""
        dense = matrix.dense @ self.to_user[~matrix.is_dummy, self._n_dummies :]
        dummies = matrix.keep(self._free).dummies
        if dummies is None:
            return [dense]
        scaled = dummies.data * self._scales[dummies.indices], dummies.indices, dummies.indptr
        return [sparse.csr_array(scaled, shape=dummies.shape), dense]

"""The numeric factorisation by CHOLMOD, in the same order and into the same panels."""

import threading

import numpy as np
from scipy import sparse

from nestlap.arrays import Floats
from nestlap.errors import ModelError
from nestlap.linalg.factor import Analysis, NotPositiveDefinite
from nestlap.linalg.layout import positions


class Cholmod:
    """Overwrites a matrix with its factor, as `factorise` does."""

    def __init__(self, analysis: Analysis) -> None:
        try:
            from sksparse import cholmod
        except ImportError:
            raise ModelError(
                "solver='cholmod' needs scikit-sparse. Install SuiteSparse and nestlap's cholmod extra."
            ) from None
        self._indefinite, self._lock = cholmod.CholmodNotPositiveDefiniteError, threading.Lock()
        starts, rows, owners = analysis.layout
        within = np.arange(len(owners)) - starts[owners, 0]
        lengths = np.diff(starts[:, 1])[owners] - within
        pointers = np.concatenate([[0], lengths.cumsum()])
        down = np.arange(pointers[-1]) - np.repeat(pointers[:-1], lengths)
        self._places = np.repeat(analysis.diagonal[analysis.order], lengths) + down
        self._pattern = rows[np.repeat(starts[owners, 1] + within, lengths) + down], pointers.astype(np.int32)
        # The supernodal code always gives L Lᵀ, and raises on an indefinite matrix.
        self._symbolic = cholmod.analyze(
            self._matrix(np.ones(starts[-1, 2])), mode="supernodal", ordering_method="natural"
        )

    def _matrix(self, panels: Floats) -> sparse.csc_matrix:
        size = len(self._pattern[1]) - 1
        return sparse.csc_matrix((panels[self._places], *self._pattern), shape=(size, size))

    def __call__(self, analysis: Analysis, panels: Floats) -> tuple[float, None]:
        try:
            with self._lock:  # the factors of one analysis share CHOLMOD's workspace
                lower = self._symbolic.cholesky(self._matrix(panels)).L().tocoo()
        except self._indefinite:
            raise NotPositiveDefinite from None
        lower.eliminate_zeros()  # its own supernodes hold zeros outside our pattern
        places = np.empty(lower.nnz, dtype=np.intp)
        positions(*analysis.layout, lower.row.astype(np.int32), lower.col.astype(np.int32), places)
        panels[:] = 0.0
        panels[places] = lower.data
        return 2 * np.log(lower.diagonal()).sum(), None

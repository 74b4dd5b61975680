"""Small parts that several terms are made of."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator

from nestlap import limits
from nestlap.arrays import Floats, Ints
from nestlap.latent import Precision


def one_hot(nodes: Ints, size: int) -> sparse.csr_array:
    """The design in which row i reads node ``nodes[i]``."""
    rows = len(nodes)
    return sparse.csr_array((np.ones(rows), nodes, np.arange(rows + 1)), shape=(rows, size))


def weighted_rows(nodes: Ints, weights: Floats, size: int) -> sparse.csr_array:
    """The design in which row i is ``Σ_j weights[i, j] · u[nodes[i, j]]``.

    Places with a weight of zero are left out, whatever node they name.
    """
    used = weights != 0
    starts = np.concatenate([[0], np.cumsum(used.sum(axis=1))])
    return sparse.csr_array((weights[used], nodes[used], starts), shape=(len(nodes), size))


def entry_products(left: sparse.csr_array, right: sparse.csr_array) -> tuple[Ints, Ints, Ints, Floats]:
    """Every product of two entries in the same row: its row, its column on each side, and its value."""
    widths = np.diff(right.indptr).astype(np.intp)
    counts = np.diff(left.indptr) * widths
    limits.require_memory(80.0 * counts.sum(), "This term's products", "Use fewer sites, times or copies.")
    rows = np.repeat(np.arange(len(counts)), counts)
    i, j = np.divmod(np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows], widths[rows])
    i, j = i + left.indptr[rows], j + right.indptr[rows]
    return rows, left.indices[i].astype(np.intp), right.indices[j].astype(np.intp), left.data[i] * right.data[j]


def as_operator(shape: tuple[int, ...], draw: Callable[[Floats], Floats]) -> LinearOperator:
    """The linear map that `draw` applies to each column of a matrix."""
    return LinearOperator(shape, matvec=lambda normals: draw(normals.reshape(-1, 1)), matmat=draw, dtype=float)


@dataclass(frozen=True)
class ScaledStructure:
    """The precision R / sd² of a term whose only parameter is its sd.

    Attributes
    ----------
    entries : ndarray
        R at the places of the term's pattern.
    log_det : float
        log |R| on the values that meet the constraints.
    rank : int
        The number of nodes less the number of constraints.
    """

    entries: Floats
    log_det: float
    rank: int

    def precision(self, sd: float) -> Precision:
        """Q and its derivatives by the sd."""
        entries = self.entries / sd**2
        log_det = self.log_det - 2 * self.rank * np.log(sd)
        return Precision(entries, log_det, (-2 / sd * entries)[None], np.array([-2 * self.rank / sd]))

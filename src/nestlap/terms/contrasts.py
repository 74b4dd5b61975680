"""A change to sparse contrasts, which meet a term's constraints by construction.

The contrasts are wavelets: Haar's for a sum that is zero, and Alpert's for several constraints on the same
nodes. Being orthonormal, they leave the precision's determinant and condition as they were, where plain
differences would square the condition of a long walk. A node lies in about log₂ n of them.
"""

from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse import csgraph

from nestlap.arrays import Floats, Ints
from nestlap.latent import Constraints, Precision
from nestlap.terms.pieces import entry_products, weighted_rows
from nestlap.terms.protocol import Effects, Extension, Term, TermSpec


def constraint_count(term: Term) -> int:
    """How many constraints a term has."""
    return 0 if term.constraints is None else term.constraints.matrix.shape[0]


def with_fewer_constraints(term: Term, most: int) -> Term:
    """The same term, with at most so many constraints left: those on the most nodes."""
    if term.constraints is None or constraint_count(term) <= most:
        return term
    return Contrasts(term, term.constraints, most)


class Contrasts(Term):
    """A term whose own nodes are ``basis @ nodes``."""

    def __init__(self, term: Term, constraints: Constraints, most: int) -> None:
        self.term, self.name, self.parameters = term, term.name, term.parameters
        self.notes, self.subjects = term.notes, term.subjects
        matrix, anchors = constraints
        # A block is a set of constraints together with the nodes that they share.
        _, blocks = csgraph.connected_components(sparse.block_array([[None, matrix], [matrix.T, None]]), directed=False)
        row_block, node_block = np.split(blocks, [matrix.shape[0]])
        counts = np.bincount(row_block, minlength=blocks.max() + 1)
        largest = np.argsort(-np.bincount(node_block), kind="stable")
        removed = counts > 0
        removed[largest[np.cumsum(counts[largest]) <= most]] = False

        links = sparse.csr_array((np.ones(len(term.pattern[0])), term.pattern), shape=(term.size, term.size))
        nearby = csgraph.reverse_cuthill_mckee(links)
        nearby = nearby[removed[node_block[nearby]]]
        nodes = nearby[np.argsort(node_block[nearby], kind="stable")]
        rows = np.argsort(row_block, kind="stable")
        slots = weighted_rows(_places(row_block[rows])[:, None], np.ones((len(rows), 1)), counts.max())
        moments = (matrix[rows].T @ slots).toarray()[nodes]

        identity, untouched = sparse.eye_array(term.size, format="csr"), np.flatnonzero(~removed[node_block])
        wavelets = _wavelets(identity[nodes], moments, node_block[nodes], counts)
        self.basis = sparse.vstack([identity[untouched], *wavelets]).T.tocsr()
        self.size, self.design = self.basis.shape[1], term.design @ self.basis
        kept, tied = np.flatnonzero(~removed[row_block]), anchors[~removed[node_block[anchors]]]
        if len(kept):
            self.constraints = Constraints(matrix[kept] @ self.basis, np.searchsorted(untouched, tied))
        self.pattern, self._entries = _congruence(term.pattern, self.basis)

    def precision(self, values: Floats) -> Precision:
        entries, log_det, d_entries, d_log_det = self.term.precision(values)
        return Precision(self._entries @ entries, log_det, (self._entries @ d_entries.T).T, d_log_det)

    def effects(self) -> Effects:
        labels, design = self.term.effects()
        return Effects(labels, design @ self.basis)

    def extend(self, frame: pd.DataFrame) -> Callable[[Floats], Extension]:
        plain = self.term.extend(frame)

        def extension(values: Floats) -> Extension:
            design, variance, root = plain(values)
            return Extension(design @ self.basis, variance, root)

        return extension

    def refined(self, values: Floats, information: Floats) -> TermSpec | None:
        return self.term.refined(values, information)


def _places(blocks: Ints) -> Ints:
    """Each item's place in its block, for sorted blocks."""
    return np.arange(len(blocks)) - np.searchsorted(blocks, blocks)


def _wavelets(vectors: sparse.csr_array, moments: Floats, blocks: Ints, counts: Ints) -> list[sparse.csr_array]:
    """Orthonormal rows that span the combinations of `vectors` whose k moments vanish in every block.

    Each round rotates runs of 2k vectors into k that carry the moments, and go on, and k that have none.
    `counts` says how many of the k moments each block uses.
    """
    k, found = moments.shape[1], []
    while len(blocks):
        place = _places(blocks) % (2 * k)
        starts, run = np.flatnonzero(place == 0), np.cumsum(place == 0) - 1
        padded = np.zeros((len(starts), 2 * k, k))
        padded[run, place] = moments
        rotation, triangle = np.linalg.qr(padded, mode="complete")
        members = starts[run, None] + np.arange(2 * k)
        weights = rotation[run, :, place] * (np.arange(2 * k) < np.bincount(run)[run, None])
        vectors = weighted_rows(members, weights, len(blocks)) @ vectors
        carries, last_round = place < counts[blocks], np.bincount(blocks)[blocks] <= 2 * k
        found.append(vectors[np.flatnonzero(~carries)])
        onward = np.flatnonzero(carries & ~last_round)
        vectors, moments, blocks = vectors[onward], triangle[run, place][onward], blocks[onward]
    return found


def _congruence(pattern: tuple[Ints, Ints], basis: sparse.csr_array) -> tuple[tuple[Ints, Ints], sparse.csr_array]:
    """The pattern of BᵀQB, and the linear map from the entries of Q to its own."""
    rows, columns = pattern
    source, i, j, weights = entry_products(basis[rows], basis[columns])
    # An entry off the diagonal stands for two, and one on it would reach each new place twice.
    weights *= np.where(i == j, 2.0, 1.0) * np.where(rows == columns, 0.5, 1.0)[source]
    size = basis.shape[1]
    places, target = np.unique(np.maximum(i, j) * size + np.minimum(i, j), return_inverse=True)
    return np.divmod(places, size), sparse.csr_array((weights, (target, source)), shape=(len(places), len(rows)))

"""The two passes over a design's rows: AᵀWA into the panels, and diag(A Σ Aᵀ) out of them."""

from functools import partial

import numpy as np

from nestlap import limits
from nestlap.arrays import Floats, Ints
from nestlap.compiled import kernel
from nestlap.linalg.design import Design
from nestlap.linalg.layout import Layout, position
from nestlap.workers import halves, private

_NARROW = 6  # border columns up to which the fused loop is quicker than BLAS


@kernel
def _pair_positions(starts: Ints, rows: Ints, owners: Ints, pointers: Ints, nodes: Ints, out: Ints) -> None:
    pair = 0
    for row in range(len(pointers) - 1):
        for a in range(pointers[row], pointers[row + 1]):
            for b in range(pointers[row], a + 1):
                out[pair] = position(starts, rows, owners, np.int64(nodes[a]), np.int64(nodes[b]))
                pair += 1


@kernel
def _pass(
    pointers: Ints,
    edges: Ints,
    entries: Floats,
    pairs: Ints,
    dense: Floats,
    corner: Floats,
    panels: Floats,
    by_row: Floats,
    reading: bool,
    first_row: int,
    stop: int,
    first_pair: int,
) -> None:
    """Add the rows' outer products, weighted by `by_row`, to the panels and the corner, or read their forms into it."""
    pair, one, width = np.uint64(first_pair), np.uint64(1), np.uint64(dense.shape[1])
    for row in range(np.uint64(first_row), np.uint64(stop)):
        first, weight, total = np.uint64(pointers[row]), by_row[row], 0.0
        for a in range(first, np.uint64(pointers[row + one])):
            edge = np.uint64(edges[a])
            if reading:
                across = 0.0
                for b in range(first, a):
                    across += panels[pairs[pair + b - first]] * entries[b]
                for k in range(width):
                    across += panels[edge + k] * dense[row, k]
                total += entries[a] * (2 * across + entries[a] * panels[pairs[pair + a - first]])
            else:
                scaled = weight * entries[a]
                for b in range(first, a + one):
                    panels[pairs[pair + b - first]] += scaled * entries[b]
                for k in range(width):
                    panels[edge + k] += scaled * dense[row, k]
            pair += a + one - first
        for j in range(np.uint64(len(corner))):
            for k in range(j + one):
                if reading:
                    total += corner[j, k] * dense[row, j] * dense[row, k]
                else:
                    corner[j, k] += weight * dense[row, j] * dense[row, k]
        if reading:
            by_row[row] = total


class Gram:
    """Where the products within each row of a design lie among the panels.

    Only pairs of sparse entries are listed. The border ends every panel's column, so one offset a
    node finds all its products with the border.
    """

    def __init__(self, design: Design, layout: Layout, ranks: Ints, corner: Ints) -> None:
        self.design, self.dense, self.corner, self.entries = design, design.dense, corner, int(layout.starts[-1, 2])
        pointers, nodes = design.sparse.indptr.astype(np.int32), ranks[design.sparse.indices]
        lengths = np.diff(pointers)
        count, before = (int(some @ (some + 1.0)) // 2 for some in (lengths, lengths[: design.cut[0]]))
        self.first_pairs = {design.cut[0]: before, 0: 0}
        self.work = 8.0 * (count + (len(nodes) + len(lengths)) * len(corner)) + self.dense.size * len(corner) / 6
        limits.require_memory(4.0 * count, "The pairs of latent nodes in each row", "Use fewer latent terms.")
        pairs = np.empty(count, dtype=np.uint32)
        _pair_positions(*layout, pointers, nodes, pairs)
        ends = layout.column_ends()
        self.rows = pointers, (ends - len(corner)).astype(np.uint32)[nodes], design.sparse.data, pairs, design.dense
        self.narrow, self.lower = len(corner) <= _NARROW, np.tri(len(corner), dtype=bool)

    def assemble(self, weights: Floats) -> Floats:
        """AᵀWA in a new array of panels."""
        of_rows = partial(self._assemble, np.require(weights, float, ["C", "W"]))
        panels, corner = self.design.accumulate(of_rows, self.entries, self.work)
        panels[self.corner[self.lower]] = corner[self.lower]
        return panels

    def _assemble(self, weights: Floats, panels: Floats, first: int, stop: int) -> Floats:
        corner = private(self.corner.size).reshape(self.corner.shape)
        fused = corner if self.narrow else np.zeros((0, 0))
        _pass(*self.rows, fused, panels, weights, False, first, stop, self.first_pairs[first])
        for part in self._wide_parts(first, stop):
            # A matrix times its own transpose takes half the flops.
            rooted, negative = self.dense[part] * np.sqrt(np.abs(weights[part, None])), weights[part] < 0
            corner += rooted.T @ rooted
            if negative.any():
                corner -= 2 * rooted[negative].T @ rooted[negative]
        return corner

    def variances(self, inverse: Floats) -> Floats:
        """diag(A Σ Aᵀ), from the selected inverse."""
        variances, corner = np.empty(len(self.dense)), inverse[self.corner]
        fused = corner * (2 - np.eye(len(corner))) if self.narrow else np.zeros((0, 0))

        def of_rows(first: int, stop: int) -> None:
            _pass(*self.rows, fused, inverse, variances, True, first, stop, self.first_pairs[first])
            for part in self._wide_parts(first, stop):
                variances[part] += np.einsum("ij,ij->i", self.dense[part] @ corner, self.dense[part])

        halves(of_rows, len(variances), self.work, self.design.cut[0])
        return variances

    def _wide_parts(self, first: int, stop: int) -> list[slice]:
        """The blocks of rows in which BLAS takes a wide border's own products."""
        return [] if self.narrow else [slice(start, min(start + 2048, stop)) for start in range(first, stop, 2048)]

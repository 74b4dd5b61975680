"""The nearest-neighbour field: Vecchia's approximation, in which each site depends on a few earlier ones."""

from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse

from nestlap.arrays import Floats, Ints
from nestlap.compiled import kernel
from nestlap.limits import require_memory
from nestlap.terms.gp.field import Field, UnitPrecision
from nestlap.terms.gp.layout import Layout
from nestlap.terms.pieces import weighted_rows
from nestlap.terms.protocol import Context

if TYPE_CHECKING:
    from nestlap.terms.gp.spec import GaussianProcess

_BYTES_PER_NEIGHBOUR = 300


def default_neighbours(sites: int) -> int:
    """Fewer neighbours for more sites, since the factor's cost grows as sites^1.5 · neighbours^3."""
    return int(np.clip(round(40 * (3000 / sites) ** 0.45), 8, 40))


class NeighbourField(Field):
    """Q = Σ_i (e_i − b_i)(e_i − b_i)ᵀ / v_i, for site i's kriging weights b_i and variance v_i."""

    def __init__(self, spec: "GaussianProcess", layout: Layout, context: Context) -> None:
        super().__init__(spec, layout, context)
        largest = int(layout.group_sizes.max())
        wanted = spec.neighbours or default_neighbours(largest)
        count = max(1, min(wanted, largest - 1))
        require_memory(
            _BYTES_PER_NEIGHBOUR * self.size * count,
            f"{self.name} with {count} neighbours for each of {self.size:,} sites",
            "Use fewer neighbours=, approx='spde', or cf().",
        )
        self.kriging_neighbours = (min(max(wanted, 12), largest), max(count // 2 - 2, 2))
        self._neighbours = self.support.earlier(count)
        self._cliques = np.column_stack([np.arange(self.size, dtype=np.int32), self._neighbours])
        # For each node, the places in the flattened cliques at which it appears.
        places = 1 + np.arange(self._cliques.size, dtype=float).reshape(self._cliques.shape)
        members = weighted_rows(self._cliques, places * (self._cliques >= 0), self.size).T.tocsr()
        self._member_starts, self._member_places = members.indptr.astype(np.int64), members.data.astype(np.int64) - 1
        present = members.astype(bool)
        lower = sparse.tril(present @ present.T, format="csr")
        self._starts, self._columns = lower.indptr.astype(np.int64), lower.indices.astype(np.int32)
        self.pattern = (np.repeat(np.arange(self.size), np.diff(self._starts)), self._columns)
        self.design = self.at_sites(layout.codes)
        self.describe(f"by {count} nearest neighbours at {self.size:,} sites")

    def unit_precision(self, range_: float) -> UnitPrecision:
        points = self.layout.sites.points
        b, variance, d_b, d_variance = self.matern.conditionals(
            points, points, self._neighbours, range_, derivatives=True
        )
        scale, growth = variance[:, None] ** -0.5, d_variance / variance
        root = scale * np.column_stack([np.ones(self.size), -b])
        d_root = -0.5 * growth[:, None] * root
        d_root[:, 1:] -= scale * d_b
        entries, d_entries = _outer_sums(
            self._cliques, root, d_root, self._member_starts, self._member_places, self._starts, self._columns
        )
        return UnitPrecision(entries, -np.log(variance).sum(), d_entries, -growth.sum())


@kernel
def _outer_sums(
    cliques: Ints, root: Floats, d_root: Floats, member_starts: Ints, member_places: Ints, starts: Ints, columns: Ints
) -> tuple[Floats, Floats]:
    """The lower triangle of rootᵀ·root and its derivative, one row at a time in a dense workspace."""
    size, width = cliques.shape
    entries, d_entries = np.empty(len(columns)), np.empty(len(columns))
    work = np.zeros((size + 1, 2))  # padding lands in the last row
    for node in range(size):
        for entry in range(starts[node], starts[node + 1]):
            work[columns[entry], 0] = work[columns[entry], 1] = 0.0
        for member in range(member_starts[node], member_starts[node + 1]):
            site, slot = divmod(member_places[member], width)
            value, slope = root[site, slot], d_root[site, slot]
            for other in range(width):
                column = cliques[site, other]
                work[column, 0] += value * root[site, other]
                work[column, 1] += slope * root[site, other] + value * d_root[site, other]
        for entry in range(starts[node], starts[node + 1]):
            entries[entry], d_entries[entry] = work[columns[entry], 0], work[columns[entry], 1]
    return entries, d_entries

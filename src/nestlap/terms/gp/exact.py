"""The exact field: a dense precision for each group."""

from collections.abc import Callable
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
from scipy import linalg
from scipy.spatial.distance import cdist

from nestlap.arrays import Floats, Matrix
from nestlap.limits import require_memory
from nestlap.linalg import dense
from nestlap.terms.gp.field import Field, UnitPrecision
from nestlap.terms.gp.layout import Layout, Places
from nestlap.terms.gp.matern import NUGGET
from nestlap.terms.pieces import weighted_rows
from nestlap.terms.protocol import Context

if TYPE_CHECKING:
    from nestlap.terms.gp.spec import GaussianProcess

_BYTES_PER_PAIR = 160  # the matrices of one evaluation, with the pattern, the factor and its inverse
_CHUNK = 2**18  # correlations held at once


class ExactField(Field):
    """The inverse of the sites' correlation matrix."""

    def __init__(self, spec: "GaussianProcess", layout: Layout, context: Context) -> None:
        super().__init__(spec, layout, context)
        sizes = layout.group_sizes
        require_memory(
            _BYTES_PER_PAIR * np.sum(sizes.astype(float) ** 2),
            f"The exact {self.name} on {self.size:,} sites",
            "Use approx='auto' or approx='nngp'.",
        )
        self._starts = np.concatenate([[0], np.cumsum(sizes)])
        self._blocks = [layout.sites.points[start:stop] for start, stop in pairwise(self._starts)]
        self._lower = {size: np.tri(size, dtype=bool) for size in np.unique(sizes)}
        places = [
            start + np.array(self._lower[size].nonzero()) for start, size in zip(self._starts, sizes, strict=False)
        ]
        rows, columns = np.hstack(places)
        self.pattern, self.design = (rows, columns), self.at_sites(layout.codes)
        self.describe(f"exact at {self.size:,} sites")

    def unit_precision(self, range_: float) -> UnitPrecision:
        entries, d_entries, log_det, d_log_det = [], [], 0.0, 0.0
        for points in self._blocks:
            correlation, slopes = self.matern.matrix(points, range_)
            factor = linalg.cholesky(correlation.T, overwrite_a=True, check_finite=False)
            log_det -= 2 * np.log(factor.diagonal()).sum()
            half = linalg.lapack.dpotri(factor, overwrite_c=True)[0]
            lower = self._lower[len(points)]
            inverse = np.where(lower, half.T, half)
            product = inverse @ slopes
            d_log_det -= np.trace(product)
            # The product's rounding errors cancel in the engine's traces only if both triangles are kept.
            change = product @ inverse
            entries.append(inverse[lower])
            d_entries.append(-0.5 * (change + change.T)[lower])
        return UnitPrecision(np.concatenate(entries), log_det, np.concatenate(d_entries), d_log_det)

    def kriging(self, targets: Places) -> Callable[[float], tuple[Matrix, Floats]]:
        count, width = len(targets.groups), max(self._lower)
        order = np.argsort(targets.groups, kind="stable")
        members = np.split(order, np.searchsorted(targets.groups[order], 1 + np.arange(len(self._blocks))))

        def krige(range_: float) -> tuple[Matrix, Floats]:
            weights, variance = np.zeros((count, width)), np.full(count, 1 + NUGGET)
            for points, rows in zip(self._blocks, members, strict=False):
                if not len(rows):
                    continue
                factor = np.asfortranarray(np.linalg.cholesky(self.matern.matrix(points, range_)[0]))
                for chunk in np.array_split(rows, 1 + len(rows) * len(points) // _CHUNK):
                    across = self.matern.correlation(cdist(targets.points[chunk], points), range_)[0]
                    dense.solve(factor, across.T, transposed=False)
                    variance[chunk] -= np.einsum("ij,ij->i", across, across)
                    dense.solve(factor, across.T, transposed=True)
                    weights[chunk, : len(points)] = across
            if len(self._blocks) == 1:
                return weights, variance
            nodes = self._starts.take(targets.groups, mode="clip")[:, None] + np.arange(width)
            return weighted_rows(nodes, weights, self.size), variance

        return krige

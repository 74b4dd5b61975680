"""What a chain's nodes leave open at other times, drawn jointly at a cost that is linear in the rows."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy import sparse
from scipy.linalg import lapack
from scipy.sparse.linalg import LinearOperator

from nestlap.arrays import Floats, Ints, Mask
from nestlap.terms.pieces import as_operator, weighted_rows
from nestlap.terms.protocol import Extension
from nestlap.terms.temporal.chains import Places

Bridge: TypeAlias = Callable[[Floats, Floats], tuple[Floats, Floats, Floats]]
"""From the time since one value and until another, the weights of those two and the variance that is left."""


class Runs(NamedTuple):
    """The distinct points among some rows, in order within each stretch.

    Attributes
    ----------
    rows : ndarray of int
        One row for each point.
    points : ndarray of int
        Each row's point.
    continues : ndarray of bool
        Whether a point shares its stretch with the point before it.
    """

    rows: Ints
    points: Ints
    continues: Mask


def runs(stretch: Ints, position: Floats) -> Runs:
    """Sort rows into runs."""
    order = np.lexsort((position, stretch))
    continues = np.diff(stretch[order], prepend=-1) == 0
    distinct = ~continues | (np.diff(position[order], prepend=0.0) != 0)
    points = np.empty(len(order), dtype=np.intp)
    points[order] = np.cumsum(distinct) - 1
    return Runs(order[distinct], points, continues[distinct])


def recur(carried: Floats | Mask, shocks: Floats) -> Floats:
    """Run x[i] = carried[i] · x[i − 1] + shocks[i] down each column."""
    if not shocks.size:
        return shocks
    band = np.zeros((2, len(carried)))
    band[1, :-1] = -1.0 * carried[1:]
    return lapack.dtbtrs(band, shocks, uplo="L", diag="U")[0]


def operator(rows: Mask, normals: int, draw: Callable[[Floats], Floats]) -> LinearOperator | sparse.csr_array:
    """The map that fills some rows by `draw`, from a matrix of normals, and leaves the others zero."""
    if not normals:
        return sparse.csr_array((len(rows), 0))

    def fill(z: Floats) -> Floats:
        result = np.zeros((len(rows), z.shape[1]))
        result[rows] = draw(z)
        return result

    return as_operator((len(rows), normals), fill)


def markov_extension(places: Places, bridge: Bridge, size: int, sd: float) -> Extension:
    """The extension of a first-order process, which depends only on the node to each side."""
    left, right, variance = bridge(places.since, places.until)
    nodes = np.column_stack([places.left, places.right])
    design = weighted_rows(nodes, np.column_stack([left, right]) * (nodes >= 0), size)

    def root() -> LinearOperator | sparse.csr_array:
        # Each new point is a bridge from the new point before it to the next node.
        unsettled = places.take(variance > 0)
        order = runs(unsettled.stretch, unsettled.position)
        points = unsettled.take(order.rows)
        since = np.where(order.continues, np.diff(points.position, prepend=0.0), points.since)
        carried, _, fresh = bridge(since, points.until)
        shock = sd * np.sqrt(fresh)[:, None]
        return operator(variance > 0, len(since), lambda z: recur(carried * order.continues, shock * z)[order.points])

    return Extension(design, sd**2 * variance, root)

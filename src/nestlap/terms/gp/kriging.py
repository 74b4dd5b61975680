"""Joint draws of what kriging leaves open."""

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import LinearOperator, aslinearoperator, spsolve_triangular

from nestlap.arrays import Floats, Matrix
from nestlap.data.sites import distinct_sites
from nestlap.terms.gp.layout import Places, distinct_places
from nestlap.terms.gp.matern import Matern
from nestlap.terms.gp.neighbours import Neighbourhoods
from nestlap.terms.pieces import as_operator, one_hot, weighted_rows

_DENSE = 2000
_NEIGHBOURS = 30


def error_root(
    matern: Matern, range_: float, targets: Places, support: Places, weights: Matrix, extent: float
) -> LinearOperator:
    """A root of the covariance of the kriging errors at `targets`, for a field of unit variance.

    It draws a field from the prior at the support and the targets, and takes the errors of kriging that draw.
    """
    used = np.flatnonzero(abs(weights).sum(axis=0))
    new, codes, _ = distinct_places(distinct_sites(targets.points, extent), targets.groups)
    both = Places(np.vstack([support.points[used], new.points]), np.concatenate([support.groups[used], new.groups]))
    size = len(both.groups)
    known = aslinearoperator(weights[:, used]) @ aslinearoperator(sparse.eye_array(len(used), size))
    return (aslinearoperator(one_hot(len(used) + codes, size)) - known) @ _prior_root(matern, range_, both, extent)


def _prior_root(matern: Matern, range_: float, places: Places, extent: float) -> LinearOperator:
    points, groups = places
    size = len(groups)
    if size <= _DENSE:
        correlation = matern.matrix(points, range_)[0] * (groups[:, None] == groups)
        return aslinearoperator(linalg.cholesky(correlation, lower=True))

    search = Neighbourhoods(places, extent)
    neighbours, rank = search.earlier(_NEIGHBOURS)[search.order], np.argsort(search.order)
    weights, variance, _, _ = matern.conditionals(points[search.order], points, neighbours, range_, derivatives=False)
    steps = sparse.eye_array(size, format="csr") - weighted_rows(rank[neighbours], weights, size)
    steps.indices, steps.indptr = sparse.safely_cast_index_arrays(steps)  # SuperLU takes 32-bit indices

    def colour(normals: Floats) -> Floats:
        return spsolve_triangular(steps, (np.sqrt(variance) * normals.T).T, unit_diagonal=True)[rank]

    return as_operator((size, size), colour)

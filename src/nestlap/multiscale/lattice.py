"""Nested lattices of quadratic B-splines, with knots only where there are sites.

Points lie in the unit cube. Layer r has cells of side 2⁻ʳ, and a point in cell c meets the knots
c, c + 1 and c + 2 along each axis. A cell or a knot is named by one integer, its key.
"""

from functools import reduce
from itertools import product

import numpy as np
from scipy import sparse

from nestlap.arrays import Floats, Ints

_MARGIN = np.pi / 100  # irrational, so that gridded sites do not sit on the borders of cells
_OUTSIDE = 3  # a cell this far outside the cube meets no knot


def bounding_cube(points: Floats) -> tuple[Floats, float]:
    """The corner and the side of a cube around the points."""
    low = points.min(axis=0)
    extent = float((points.max(axis=0) - low).max()) or 1.0
    return low - _MARGIN * extent, (1 + np.e * _MARGIN) * extent


def site_keys(unit: Floats) -> Ints:
    """Keys that are equal for points which differ by rounding noise alone."""
    return _pack(_cells(unit, _site_level(unit.shape[1]))[0])


def site_points(keys: Ints, dimensions: int) -> Floats:
    """The points that site keys stand for."""
    return (_unpack(keys, dimensions) + 0.5) / 2.0 ** _site_level(dimensions)


def lookup(keys: Ints, wanted: Ints) -> tuple[Ints, Floats]:
    """Positions among sorted keys, with 1 where the key is there and 0 where it is not."""
    positions = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
    return positions, (keys[positions] == wanted).astype(float)


def basis(unit: Floats, level: int, knots: Ints) -> sparse.csr_array:
    """The splines of a layer at any points: one row a point, one column a knot."""
    cells, t = _cells(unit, level)
    occupied, cell = np.unique(_pack(cells), return_inverse=True)
    positions, present = lookup(knots, occupied[:, None] + _block(3, unit.shape[1]))
    weights = _tensor([np.column_stack([(1 - s) ** 2 / 2, 0.5 + s * (1 - s), s**2 / 2]) for s in t.T])
    if not present.all():
        weights *= present[cell]
    return _rows(weights, positions.astype(np.int32)[cell], len(knots))


class Lattice:
    """The layers over distinct sites. The coefficients of all layers are stacked, the broadest first.

    A spline is a sum of splines of the next layer, so a field passes down the layers at a cost
    that is linear in the knots, and meets the sites once.

    Attributes
    ----------
    knots : list of ndarray
        The sorted keys of each layer.
    layers : list of slice
        The place of each layer in the stack.
    """

    def __init__(self, sites: Floats, least_knots: float) -> None:
        self.sites = sites
        self.knots: list[Ints] = []
        self.layers: list[slice] = []
        self._finer: list[sparse.csr_array] = []
        self._separated = False
        while len(self.knots) < 2 or (len(self.knots[-1]) < least_knots and self.can_deepen):
            self._add_layer()
        self._connect()

    @property
    def size(self) -> int:
        return self.layers[-1].stop

    @property
    def can_deepen(self) -> bool:
        """Whether a narrower layer would be more than an independent effect for each site."""
        return not self._separated and len(self.knots) < _site_level(self.sites.shape[1]) - 2

    def deepen(self) -> None:
        """Add a layer."""
        self._add_layer()
        self._connect()

    def per_knot(self, per_layer: Floats) -> Floats:
        """One value for each knot, from one for each layer."""
        return np.repeat(per_layer, [len(knots) for knots in self.knots])

    def per_layer(self, per_knot: Floats) -> Floats:
        """Sums over the knots of each layer."""
        return np.add.reduceat(per_knot, [layer.start for layer in self.layers])

    def down(self, level: int, values: Floats) -> Floats:
        """A layer's spline as one of the next layer, or for the last layer as values at the sites."""
        return self._down[level] @ values

    def up(self, level: int, values: Floats) -> Floats:
        """The transpose of `down`."""
        return self._up[level] @ values

    def field(self, coefficients: Floats) -> Floats:
        """The sum of all layers at the sites."""
        total = self.down(0, coefficients[self.layers[0]])
        for level, layer in enumerate(self.layers[1:], 1):
            total += coefficients[layer]
            total = self.down(level, total)
        return total

    def gather(self, values: Floats) -> Floats:
        """The transpose of `field`."""
        result = np.empty((self.size, *values.shape[1:]))
        for level in reversed(range(len(self.layers))):
            values = result[self.layers[level]] = self.up(level, values)
        return result

    def _add_layer(self) -> None:
        level, dimensions = len(self.knots), self.sites.shape[1]
        occupied = _distinct(_pack(_cells(self.sites, level)[0]))
        knots = _distinct(occupied[:, None] + _block(3, dimensions))
        start = self.size if level else 0
        if level:
            self._finer.append(_refinement(self.knots[-1], knots, dimensions))
        self.knots.append(knots)
        self.layers.append(slice(start, start + len(knots)))
        self._separated = len(occupied) > 0.75 * len(self.sites)

    def _connect(self) -> None:
        self._down = [*self._finer, basis(self.sites, len(self.knots) - 1, self.knots[-1])]
        self._up = [matrix.T for matrix in self._down]


def _refinement(coarse: Ints, fine: Ints, dimensions: int) -> sparse.csr_array:
    """Chaikin's rule: along each axis, knot m lies ¼ or ¾ of the way between knots ⌊m/2⌋ and ⌊m/2⌋ + 1."""
    half, odd = np.divmod(_unpack(fine, dimensions), 2)
    weights = _tensor([np.column_stack([0.75 - s / 2, 0.25 + s / 2]) for s in odd.T])
    parents = np.searchsorted(coarse, _pack(half)[:, None] + _block(2, dimensions))
    return _rows(weights, parents.astype(np.int32), len(coarse))


def _site_level(dimensions: int) -> int:
    return min(26, 63 // dimensions - 1)


def _cells(unit: Floats, level: int) -> tuple[Ints, Floats]:
    """Each point's cell, and its place within it."""
    scaled = np.clip(unit * 2.0**level, -_OUTSIDE, 2.0**level + _OUTSIDE)
    cells = np.floor(scaled)
    return cells.astype(np.int64), scaled - cells


def _shifts(dimensions: int) -> Ints:
    return (63 // dimensions) * np.arange(dimensions, dtype=np.int64)[::-1]


def _pack(cells: Ints) -> Ints:
    return sum((axis + _OUTSIDE) << shift for axis, shift in zip(cells.T, _shifts(cells.shape[1]), strict=True))


def _unpack(keys: Ints, dimensions: int) -> Ints:
    return ((keys[:, None] >> _shifts(dimensions)) & (2 ** (63 // dimensions) - 1)) - _OUTSIDE


def _block(side: int, dimensions: int) -> Ints:
    """What to add to a key to reach each knot of the block that starts there."""
    return (np.array(list(product(range(side), repeat=dimensions))) << _shifts(dimensions)).sum(axis=1)


def _distinct(keys: Ints) -> Ints:
    keys = np.sort(keys, axis=None)  # many times faster than the hashing in np.unique
    return keys[np.r_[True, keys[1:] != keys[:-1]]]


def _tensor(factors: list[Floats]) -> Floats:
    return reduce(lambda a, b: (a[:, :, None] * b[:, None, :]).reshape(len(a), -1), factors)


def _rows(weights: Floats, columns: Ints, width: int) -> sparse.csr_array:
    count, each = weights.shape
    starts = np.arange(0, count * each + 1, each, dtype=np.int32)
    return sparse.csr_array((weights.ravel(), columns.ravel(), starts), shape=(count, width))

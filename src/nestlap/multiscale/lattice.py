"""Nested lattices of quadratic B-splines, with knots only where there are sites.

Points lie in the unit square. Layer r has cells of side 2⁻ʳ, and a point in cell c meets the knots
c, c + 1 and c + 2 along each axis. A cell or a knot is named by one integer, its key.
"""

import numpy as np
from scipy import sparse

from nestlap.arrays import Floats, Ints

MEAN_SQUARES = (11 / 20) ** 2  # the mean over a cell of `sum_of_squares`

_MARGIN = np.pi / 100  # irrational, so that gridded sites do not sit on the borders of cells
_OUTSIDE = 3  # a cell this far outside the square meets no knot
_SITE_LEVEL = 26  # points that share a cell of this layer are one site
_MOST_LAYERS = 24
_ROW = 2**32


def bounding_square(points: Floats) -> tuple[Floats, float]:
    """The corner and the side of a square around the points."""
    low = points.min(axis=0)
    extent = float((points.max(axis=0) - low).max()) or 1.0
    return low - _MARGIN * extent, (1 + np.e * _MARGIN) * extent


def site_keys(unit: Floats) -> Ints:
    """Keys that are equal for points which differ by rounding noise alone."""
    return _pack(_cells(unit, _SITE_LEVEL)[0])


def site_points(keys: Ints) -> Floats:
    """The points that site keys stand for."""
    return (_unpack(keys) + 0.5) / 2.0**_SITE_LEVEL


def lookup(keys: Ints, wanted: Ints) -> tuple[Ints, Floats]:
    """Positions among sorted keys, with 1 where the key is there and 0 where it is not."""
    positions = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
    return positions, (keys[positions] == wanted).astype(float)


def basis(unit: Floats, level: int, knots: Ints) -> sparse.csr_array:
    """The splines of a layer at any points: one row a point, one column a knot."""
    cells, places = _cells(unit, level)
    occupied, cell = np.unique(_pack(cells), return_inverse=True)
    positions, present = lookup(knots, occupied[:, None] + _block(3))
    weights = _tensor(*map(_splines, places.T))
    if not present.all():
        weights *= present[cell]
    return _rows(weights, positions.astype(np.int32)[cell], len(knots))


def sum_of_squares(unit: Floats, level: int) -> Floats:
    """The sum of the squared splines of a full lattice: a layer's variance at a point over that of its knots."""
    across, along = ((_splines(places) ** 2).sum(axis=1) for places in _cells(unit, level)[1].T)
    return across * along


class Lattice:
    """The layers over distinct sites. The values of all layers' knots are stacked, the broadest first.

    A spline is a sum of splines of the next layer, so a field passes down the layers at a cost
    that is linear in the knots, and meets the sites once.

    Parameters
    ----------
    sites : ndarray of shape (sites, 2)
    least_knots : float
        Layers are added until one has this many knots.

    Attributes
    ----------
    knots : list of ndarray
        The sorted keys of each layer.
    layers : list of slice
        The place of each layer in the stack.
    can_deepen : bool
        Whether a narrower layer would be more than an independent effect for each site.
    """

    def __init__(self, sites: Floats, least_knots: float) -> None:
        self.sites = sites
        self.knots: list[Ints] = []
        self.layers: list[slice] = []
        self.can_deepen = True
        self._finer: list[sparse.csr_array] = []
        while len(self.knots) < 3 or (len(self.knots[-1]) < least_knots and self.can_deepen):
            self._add_layer()
        self._connect()

    @property
    def size(self) -> int:
        return self.layers[-1].stop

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

    def field(self, knots: Floats) -> Floats:
        """The sum of all layers at the sites."""
        total = self.down(0, knots[self.layers[0]])
        for level, layer in enumerate(self.layers[1:], 1):
            total += knots[layer]
            total = self.down(level, total)
        return total

    def separately(self, knots: Floats) -> list[Floats]:
        """Each layer at the sites."""
        return [self.field(knots * self.per_knot(chosen)) for chosen in np.eye(len(self.layers))]

    def gather(self, values: Floats) -> Floats:
        """The transpose of `field`."""
        result = np.empty((self.size, *values.shape[1:]))
        for level in reversed(range(len(self.layers))):
            values = result[self.layers[level]] = self.up(level, values)
        return result

    def _add_layer(self) -> None:
        level = len(self.knots)
        occupied = _distinct(_pack(_cells(self.sites, level)[0]))
        knots = _distinct(occupied[:, None] + _block(3))
        start = self.size if level else 0
        if level:
            self._finer.append(_refinement(self.knots[-1], knots))
        self.knots.append(knots)
        self.layers.append(slice(start, start + len(knots)))
        self.can_deepen = len(occupied) < 0.75 * len(self.sites) and len(self.knots) < _MOST_LAYERS

    def _connect(self) -> None:
        self._down = [*self._finer, basis(self.sites, len(self.knots) - 1, self.knots[-1])]
        self._up = [matrix.T for matrix in self._down]


def _refinement(coarse: Ints, fine: Ints) -> sparse.csr_array:
    """Chaikin's rule: along each axis, knot m lies ¼ or ¾ of the way between knots ⌊m/2⌋ and ⌊m/2⌋ + 1."""
    half, odd = np.divmod(_unpack(fine), 2)
    weights = _tensor(*(np.column_stack([0.75 - each / 2, 0.25 + each / 2]) for each in odd.T))
    parents = np.searchsorted(coarse, _pack(half)[:, None] + _block(2))
    return _rows(weights, parents.astype(np.int32), len(coarse))


def _splines(t: Floats) -> Floats:
    return np.column_stack([(1 - t) ** 2 / 2, 0.5 + t * (1 - t), t**2 / 2])


def _cells(unit: Floats, level: int) -> tuple[Ints, Floats]:
    """Each point's cell, and its place within it."""
    scaled = np.clip(unit * 2.0**level, -_OUTSIDE, 2.0**level + _OUTSIDE)
    cells = np.floor(scaled)
    return cells.astype(np.int64), scaled - cells


def _pack(cells: Ints) -> Ints:
    return (cells[:, 0] + _OUTSIDE) * _ROW + cells[:, 1] + _OUTSIDE


def _unpack(keys: Ints) -> Ints:
    return np.column_stack(np.divmod(keys, _ROW)) - _OUTSIDE


def _block(side: int) -> Ints:
    """What to add to a key to reach each knot of the block that starts there."""
    steps = np.arange(side, dtype=np.int64)
    return np.add.outer(steps * _ROW, steps).ravel()


def _distinct(keys: Ints) -> Ints:
    keys = np.sort(keys, axis=None)  # faster than the hashing in np.unique
    return keys[np.r_[True, keys[1:] != keys[:-1]]]


def _tensor(across: Floats, along: Floats) -> Floats:
    return (across[:, :, None] * along[:, None, :]).reshape(len(across), -1)


def _rows(weights: Floats, columns: Ints, width: int) -> sparse.csr_array:
    count, each = weights.shape
    starts = np.arange(0, count * each + 1, each, dtype=np.int32)
    return sparse.csr_array((weights.ravel(), columns.ravel(), starts), shape=(count, width))

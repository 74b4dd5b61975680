"""Fields that are sums of basis functions over a box, and the resolution that they need."""

from abc import abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from scipy import special
from scipy.spatial import KDTree

from nestlap.arrays import Floats, Ints, Mask, Matrix
from nestlap.errors import warn
from nestlap.terms.gp.field import Field
from nestlap.terms.gp.layout import Layout, Places
from nestlap.terms.gp.neighbours import Neighbourhoods
from nestlap.terms.protocol import Context

if TYPE_CHECKING:
    from nestlap.terms.gp.spec import GaussianProcess

_MARGIN = 0.02  # of the box's length
_FLAT = 3000.0  # kilometres across which a map projection is within 1% of the chords
_NODES_PER_SITE = 2  # past which neighbours are the better choice
_EXACT_SITES = 1000  # on which the exact field costs less than a large basis
_SLACK = 1.15  # a shortfall that is not worth a refit


class Box:
    """The tightest box around the sites, in its own axes, with its corner at the origin.

    Attributes
    ----------
    sides : ndarray
    length : float
        The longest side.
    """

    def __init__(self, layout: Layout) -> None:
        self._coordinates = layout.coordinates
        self._flat = self.dimensions(layout) < layout.sites.points.shape[1]
        points = self._flatten(layout.sites.points)
        self._axes = np.eye(points.shape[1])
        if points.shape[1] == 2:
            angles = np.radians(np.arange(0, 90, 7.5))
            turns = [
                np.array([[cos, -sin], [sin, cos]]) for cos, sin in zip(np.cos(angles), np.sin(angles), strict=True)
            ]
            areas = np.array([np.prod(np.ptp(turn.T @ points.T, axis=1) + 0.1 * layout.diameter) for turn in turns])
            self._axes = turns[np.argmax(areas < 1.01 * areas.min())]
        points = points @ self._axes
        spans = np.ptp(points, axis=0)
        self._corner = points.min(axis=0) - _MARGIN * spans.max()
        self.sides: Floats = spans + 2 * _MARGIN * spans.max()
        self.length = float(self.sides.max())

    @staticmethod
    def dimensions(layout: Layout) -> int:
        """The number of axes: two for longitude and latitude, unless the Earth's curvature counts."""
        coordinates = layout.coordinates
        return 2 if coordinates.lonlat and layout.diameter < _FLAT else coordinates.points.shape[1]

    def local(self, points: Floats) -> Floats:
        """Points in the box's axes."""
        return self._flatten(points) @ self._axes - self._corner

    def grid(self, cells: int) -> Floats:
        """Points that cover the box evenly, with `cells` steps along its length."""
        ticks = [np.linspace(0, side, 1 + steps(cells * side / self.length)) for side in self.sides]
        local = np.stack(np.meshgrid(*ticks, indexing="ij"), axis=-1).reshape(-1, len(ticks))
        points = (local + self._corner) @ self._axes.T
        return self._coordinates.from_planar(points) if self._flat else points

    def _flatten(self, points: Floats) -> Floats:
        return self._coordinates.planar(points) if self._flat else points


def steps(length: float) -> int:
    """A length rounded up, where rounding noise on a whole number does not count."""
    return int(np.ceil(length - 1e-6))


class BasisField(Field):
    """A field whose nodes are coefficients. Inside its box it is their sum, and outside it is kriged.

    Attributes
    ----------
    resolution : int
        The number of half-waves along the box that the basis resolves.
    buffer : float
        How far the basis reaches beyond the box, in lengths of the box.
    """

    oversampling: float
    ranges_in_buffer: float
    most_nodes: int
    most_beyond_sites: int  # nodes, past which the exact field on fewer sites is cheaper
    most_products = np.inf  # rows × nodes² of a dense design, past which a fit would take minutes

    def __init__(self, spec: "GaussianProcess", layout: Layout, context: Context) -> None:
        super().__init__(spec, layout, context)
        self.box, self.copies = Box(layout), len(layout.group_sizes)
        resolution, buffer = self.first_guess()
        self.resolution, self.buffer = spec.resolution or resolution, spec.buffer or buffer
        self.size = self.count(self.resolution, self.buffer)

    @abstractmethod
    def first_guess(self) -> tuple[int, float]:
        """The resolution and buffer to start from."""

    @abstractmethod
    def count(self, resolution: int, buffer: float) -> int:
        """The number of nodes at this resolution and buffer, over all copies."""

    @abstractmethod
    def basis(self, local: Floats, groups: Ints, wanted: Mask) -> Matrix:
        """The design at points of the box, which is zero in the rows that are not wanted."""

    def at_sites(self, sites: Ints) -> Matrix:
        return self._inside(self.layout.sites.take(sites))

    def _inside(self, places: Places) -> Matrix:
        return self.basis(self.box.local(places.points), places.groups, np.ones(len(places.groups), dtype=bool))

    def read(self, places: Places) -> tuple[Mask, Matrix]:
        local = self.box.local(places.points)
        known = ((local >= 0) & (local <= self.box.sides)).all(axis=1) & (places.groups < self.copies)
        return known, self.basis(local.clip(0, self.box.sides), np.where(known, places.groups, 0), known)

    @cached_property
    def support(self) -> Neighbourhoods:
        points = self.box.grid(self.resolution)
        places = Places(np.tile(points, (self.copies, 1)), np.repeat(np.arange(self.copies), len(points)))
        return Neighbourhoods(places, self.layout.coordinates.extent)

    def onto_nodes(self, weights: Matrix) -> Matrix:
        used = np.flatnonzero(abs(weights).sum(axis=0))
        return weights[:, used] @ self._inside(self.support.places.take(used))

    def refined(self, values: Floats, information: Floats) -> "GaussianProcess | None":
        sd, range_ = values
        precision = sd**2 * np.maximum(information, 0)
        wanted = self.oversampling * self._needed_frequency(range_, precision) * self.box.length / np.pi
        reach = self.ranges_in_buffer * range_ / self.box.length
        if wanted <= _SLACK * self.resolution and reach <= _SLACK * self.buffer:
            return None
        resolution = steps(wanted) if reach > self.buffer else max(self.resolution, steps(wanted))
        buffer = steps(20 * reach) / 20
        sites = len(self.layout.sites.groups)
        if self.spec.approx == "auto":
            if self.count(resolution, buffer) > _NODES_PER_SITE * sites:
                return replace(self.spec, approx="nngp", resolution=None, buffer=None)
        elif self.count(resolution, buffer) > max(sites, self.most_beyond_sites) and sites <= _EXACT_SITES:
            return replace(self.spec, approx="exact", resolution=None, buffer=None)
        elif len(information) * float(self.count(resolution, buffer)) ** 2 > self.most_products:
            return replace(self.spec, approx="auto", resolution=None, buffer=None)
        elif self.count(resolution, buffer) > self.most_nodes:
            while resolution > 1 and self.count(resolution, buffer) > self.most_nodes:
                resolution = int(0.97 * resolution)
            if resolution <= _SLACK * self.resolution and buffer <= _SLACK * self.buffer:
                warn(
                    f"approx={self.spec.approx!r} may be too coarse for {self.name} at its fitted range of "
                    f"{range_:.3g}, but is not refined past {self.most_nodes:,} nodes. "
                    "Use approx='auto' or approx='nngp', or set a higher resolution=."
                )
                return None
        return replace(self.spec, resolution=resolution, buffer=buffer)

    def _needed_frequency(self, range_: float, precision: Floats) -> float:
        """The frequency above which the field matters neither to the posterior's sds nor to the evidence.

        `precision` is each row's, in units of the field's variance. The data are taken as locally stationary.
        """
        dimensions, kappa = len(self.box.sides), self.matern.kappa(range_)
        precision = np.bincount(self.layout.codes, precision).astype(float)
        sites = len(precision)
        if sites < 2000:
            range_ *= 1 - 2 / np.sqrt(sites + 20)  # few sites leave shorter ranges plausible
        frequency = kappa * np.exp(np.arange(-4, 9, 0.02))
        spectrum = self.matern.spectrum(frequency**2, dimensions, range_)[0]
        ball = np.pi ** (dimensions / 2) / special.gamma(dimensions / 2 + 1)
        variance = spectrum * 0.02 * dimensions * ball * (frequency / (2 * np.pi)) ** dimensions
        density, typical = 1 / (ball * self._crowding), precision.mean()

        lost = np.cumsum(variance[::-1])[::-1]
        posterior = min(np.sum(variance / (1 + spectrum * density * typical)), 1 / (1 + typical))
        # The divergence between the two marginal likelihoods: from each site's own variance, and from pairs of sites.
        divergence = np.sum(precision**2) / 4 * (lost**2 + density * np.cumsum((variance * spectrum)[::-1])[::-1])
        # Small fields can afford the evidence to a fraction of a unit; large ones get one unit in 10,000 sites.
        lenience = np.clip(sites / 2000, 1, 5)
        enough = (lost < 0.025 * lenience**0.5 * posterior) & (divergence < 0.02 * lenience**1.5 * max(1, sites / 2000))
        return float(frequency[min(np.count_nonzero(~enough), len(frequency) - 1)])

    @cached_property
    def _crowding(self) -> float:
        """The typical radius^dimensions of the ball that holds one site of a copy."""
        local = self.box.local(self.layout.sites.points)
        local = np.column_stack([local, 2 * self.box.length * self.layout.sites.groups])
        count = min(8, len(local) - 1)
        radii = KDTree(local, balanced_tree=False).query(local[:: 1 + len(local) // 5000], k=count + 1)[0][:, -1]
        return float(np.median(radii) ** len(self.box.sides) / count)

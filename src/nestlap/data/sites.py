"""Coordinate columns as points in Euclidean space, and the distinct sites among them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from nestlap.arrays import Floats, Ints
from nestlap.data import numeric
from nestlap.errors import ModelError, show, warn

EARTH_RADIUS = 6371.0088  # the mean radius, in kilometres
SAME_SITE = 1e-7  # of the extent: rounding noise, and closer than any covariance can tell apart
_FAR = 3.0  # extents beyond the fitted sites
_LONGITUDE = {"lon", "long", "lng", "longitude"}
_LATITUDE = {"lat", "latitude"}


class Coordinates:
    """The map from one to three coordinate columns to points whose Euclidean distances are the model's.

    Parameters
    ----------
    frame : DataFrame
        Rows with no missing coordinate.
    columns : sequence of str
    lonlat : bool, optional
        Whether the columns are degrees of longitude and latitude, in that order unless their names
        say otherwise. By default they are if they are named so and lie in range.

    Attributes
    ----------
    columns : tuple of str
    lonlat : bool
    lon_lat_order : list of int
        The places of longitude and latitude among `columns`, if `lonlat`.
    points : ndarray of shape (rows, dimensions)
        Centred on their bounding box. Degrees become kilometres in three dimensions, so that
        distances are chords.
    extent : float
        The diagonal of that box.
    """

    def __init__(self, frame: pd.DataFrame, columns: Sequence[str], lonlat: bool | None = None) -> None:
        self.columns = tuple(columns)
        if lonlat and len(self.columns) != 2:
            raise ModelError(f"lonlat=True needs two columns, longitude and latitude, but got {show(self.columns)}.")
        values = self.read(frame)
        longitude = [_named(column, _LONGITUDE) for column in self.columns]
        latitude = [_named(column, _LATITUDE) for column in self.columns]
        self.lon_lat_order = [1, 0] if latitude[0] or longitude[-1] else [0, 1]
        if lonlat is None:
            named = len(self.columns) == 2 and longitude[self.lon_lat_order[0]] and latitude[self.lon_lat_order[1]]
            lonlat = named and not self._not_degrees(values)
        self.lonlat = bool(lonlat)
        points = self._embed(values)
        low, high = points.min(axis=0), points.max(axis=0)
        self._centre, self._half_widths = (low + high) / 2, (high - low) / 2
        self.points: Floats = points - self._centre
        self.extent = float(np.linalg.norm(high - low))

    def read(self, frame: pd.DataFrame) -> Floats:
        """The coordinates in the user's own units, one column each."""
        values = np.column_stack([numeric(frame[column]) for column in self.columns])
        for column, finite in zip(self.columns, np.isfinite(values).T, strict=True):
            if not finite.all():
                raise ModelError(
                    f"The coordinate {column!r} is not finite in {np.count_nonzero(~finite):,} rows "
                    f"({show(frame[column][~finite])}). Correct or drop those rows."
                )
        return values

    def locate(self, frame: pd.DataFrame) -> Floats:
        """The points of other rows, with a warning if some lie far outside the fitted ones."""
        points = self._embed(self.read(frame)) - self._centre
        beyond = np.linalg.norm(np.maximum(np.abs(points) - self._half_widths, 0), axis=1)
        if self.extent > 0 and (beyond > _FAR * self.extent).any():
            warn(
                f"Some new sites lie far outside the fitted extent of {show(self.columns)}, where the data say "
                "nothing about the field. Check that the new coordinates have the same units and order."
            )
        return points

    def planar(self, points: Floats) -> Floats:
        """Longitude and latitude as kilometres east and north of the data's centre; other points as they are.

        The projection is azimuthal equidistant: it stretches distances by 0.4% at 1,000 km from the centre.
        """
        if not self.lonlat:
            return points
        local = (points + self._centre) @ self._tangent_axes()
        arc = EARTH_RADIUS * np.arctan2(np.hypot(local[:, 0], local[:, 1]), local[:, 2])
        bearing = np.arctan2(local[:, 1], local[:, 0])
        return np.column_stack([arc * np.cos(bearing), arc * np.sin(bearing)])

    def from_planar(self, planar: Floats) -> Floats:
        """The points of longitude and latitude that `planar` projects to these."""
        angle = np.linalg.norm(planar, axis=1, keepdims=True) / EARTH_RADIUS
        local = np.hstack([planar * np.sinc(angle / np.pi), EARTH_RADIUS * np.cos(angle)])
        return local @ self._tangent_axes().T - self._centre

    def _tangent_axes(self) -> Floats:
        """East, north and up at the data's centre, as columns."""
        x, y, z = self._centre
        lon, lat = np.arctan2(y, x), np.arctan2(z, np.hypot(x, y))
        east = np.array([-np.sin(lon), np.cos(lon), 0.0])
        up = np.array([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)])
        return np.column_stack([east, np.cross(up, east), up])

    def _not_degrees(self, values: Floats) -> str:
        """What keeps these values from being longitude and latitude, if anything."""
        for i, what, limit in zip(self.lon_lat_order, ("longitude", "latitude"), (360, 90), strict=True):
            outside = values[np.abs(values[:, i]) > limit, i]
            if outside.size:
                return f"{self.columns[i]!r} is read as degrees of {what}, but holds {show(outside)}."
        return ""

    def _embed(self, values: Floats) -> Floats:
        if not self.lonlat:
            return values
        if fault := self._not_degrees(values):
            raise ModelError(f"{fault} Give longitude and then latitude, or fit with lonlat=False if they are planar.")
        lon, lat = np.radians(values[:, self.lon_lat_order]).T
        return EARTH_RADIUS * np.column_stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)])


def checked_lonlat(lonlat: object) -> bool | None:
    """A term's `lonlat=` as True, False or None."""
    if not isinstance(lonlat, bool | np.bool_ | None):
        raise ModelError(f"lonlat must be True or False, and was given {lonlat!r:.60}.")
    return None if lonlat is None else bool(lonlat)


def _named(column: str, names: set[str]) -> bool:
    """Whether one of the words in a name such as `site_lon` or `decimalLatitude` is among `names`."""
    return any(word.lower() in names for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", column))


class Sites(NamedTuple):
    """The distinct sites among some rows, in an order that does not depend on the rows'.

    Attributes
    ----------
    points : ndarray of shape (sites, dimensions)
    codes : ndarray of shape (rows,)
        Each row's site.
    rows : ndarray of shape (sites,)
        A row that lies exactly at each site.
    """

    points: Floats
    codes: Ints
    rows: Ints


def distinct_sites(points: Floats, extent: float) -> Sites:
    """Merge the points that are equal but for rounding noise, relative to `extent`, and sort them."""
    # Snapping first leaves each cell a bounded number of close pairs, however many rows share a site.
    cells = np.rint(points / (SAME_SITE * extent or 1.0))
    order = np.lexsort([*points.T[::-1], *cells.T[::-1]])
    cells = cells[order]
    opens = np.ones(len(order), dtype=bool)
    opens[1:] = (cells[1:] != cells[:-1]).any(axis=1)
    codes = np.empty(len(order), dtype=np.intp)
    codes[order] = np.cumsum(opens) - 1
    rows = order[opens]
    touching = KDTree(cells[opens], balanced_tree=False).query_pairs(1.9, output_type="ndarray")
    if len(touching):
        graph = sparse.coo_array((np.ones(len(touching)), tuple(touching.T)), shape=(len(rows), len(rows)))
        site = connected_components(graph, directed=False)[1].astype(np.intp)
        codes, rows = site[codes], rows[np.unique(site, return_index=True)[1]]
    return Sites(points[rows], codes, rows)

"""Where a field's rows lie: its distinct sites, in each of its groups."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from nestlap.arrays import Floats, Ints
from nestlap.data import Levels
from nestlap.data.sites import Coordinates, Sites, distinct_sites
from nestlap.errors import ModelError, show


class Places(NamedTuple):
    """Points, each with the group whose copy of the field it reads."""

    points: Floats
    groups: Ints

    def take(self, index: Ints | slice) -> "Places":
        return Places(self.points[index], self.groups[index])


def distinct_places(sites: Sites, groups: Ints) -> tuple[Places, Ints, Ints]:
    """The rows' distinct pairs of group and site, sorted by group; each row's pair; and a row at each pair's site."""
    pairs, codes = np.unique(groups.astype(np.int64) * len(sites.rows) + sites.codes, return_inverse=True)
    group, site = np.divmod(pairs, len(sites.rows))
    return Places(sites.points[site], group), codes, sites.rows[site]


class Layout:
    """The fitted rows of a field.

    Attributes
    ----------
    coordinates : Coordinates
    sites : Places
        The distinct pairs of group and site, sorted by group.
    codes : ndarray of shape (rows,)
        Each row's entry of `sites`.
    group_sizes : ndarray
        The number of sites in each group.
    nearest, diameter : float
        The median distance to the nearest other site, and twice the largest from the sites' mean.
    """

    def __init__(self, frame: pd.DataFrame, columns: tuple[str, ...], lonlat: bool | None, group: str | None) -> None:
        self.coordinates = Coordinates(frame, columns, lonlat)
        self.levels = Levels(frame[[group]]) if group else None
        self._group, self._frame = group, frame
        distinct = distinct_sites(self.coordinates.points, self.coordinates.extent)
        points = distinct.points
        if len(points) < 2:
            raise ModelError(f"Every row has the same {show(columns)}, so there is no field to fit. Remove the term.")
        groups = self.levels.codes if self.levels else np.zeros(len(frame), dtype=np.intp)
        self.sites, self.codes, self._rows = distinct_places(distinct, groups)
        self.group_sizes = np.bincount(self.sites.groups)
        self.nearest = float(np.median(KDTree(points, balanced_tree=False).query(points, k=2)[0][:, 1]))
        self.diameter = float(2 * np.linalg.norm(points - points.mean(axis=0), axis=1).max())

    def place(self, frame: pd.DataFrame) -> Places:
        """Where other rows lie. New groups are numbered after the fitted ones."""
        groups = self.levels.locate(frame[[self._group]]) if self.levels else np.zeros(len(frame), dtype=np.intp)
        return Places(self.coordinates.locate(frame), groups)

    @cached_property
    def listing(self) -> tuple[pd.Index, Ints]:
        """The user's labels of the sites, sorted by group and coordinates, and the site that each names."""
        values = self.coordinates.read(self._frame)[self._rows]
        order = np.lexsort([*values.T[::-1], self.sites.groups])
        keys = [pd.Index(values[order, i], name=name) for i, name in enumerate(self.coordinates.columns)]
        if self.levels:
            keys.insert(0, self.levels.index[self.sites.groups[order]])
        return (pd.MultiIndex.from_arrays(keys) if len(keys) > 1 else keys[0]), order

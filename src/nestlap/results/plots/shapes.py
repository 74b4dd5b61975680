"""Values on a map: as dots, as a raster where dots would be too many, or as polygons."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.path import Path
from scipy import ndimage

from nestlap.arrays import Floats, Ints
from nestlap.data import canonical
from nestlap.data.sites import Coordinates
from nestlap.errors import ModelError, show, warn
from nestlap.results.plots.canvas import NEUTRAL, evenly, plain

# Draws the values of some rows with a colour map and its norm.
Painter = Callable[[Axes, Ints, Floats, dict[str, Any]], None]

_MOST_DOTS, _MOST_POLYGONS, _MOST_PIXELS = 4000, 10_000, 400**2


def site_painter(sites: pd.DataFrame, lonlat: bool | None) -> Painter:
    """The painter of rows that have coordinates. A third coordinate is not shown."""
    coordinates = Coordinates(sites.iloc[evenly(len(sites), 100)], list(sites.columns), lonlat)
    names = sites.columns[coordinates.lon_lat_order if coordinates.lonlat else [0, 1]]
    points = coordinates.read(sites)[:, sites.columns.get_indexer(names)]
    low, high = points.min(axis=0), points.max(axis=0)

    def paint(ax: Axes, rows: Ints, values: Floats, colours: dict[str, Any]) -> None:
        _paint_points(ax, points[rows], values, colours)
        _frame(ax, low, high, coordinates.lonlat)
        ax.locator_params(nbins=4)
        ax.set(xlabel=plain(names[0]), ylabel=plain(names[1]))

    return paint


def _paint_points(ax: Axes, points: Floats, values: Floats, colours: dict[str, Any]) -> None:
    if len(points) <= _MOST_DOTS:
        size, edge = np.clip(24_000 / len(points), 6, 70), 0.3 * (len(points) < 400)
        ax.scatter(points[:, 0], points[:, 1], c=values, s=size, edgecolors=NEUTRAL, linewidths=edge, **colours)
        return
    low, high = points.min(axis=0), points.max(axis=0)
    spans = np.where(high > low, high - low, 1.0)
    pixels, shape = min(len(points) / 5, _MOST_PIXELS), np.clip(spans[0] / spans[1], 0.1, 10)
    across, up = counts = np.sqrt(pixels * np.array([shape, 1 / shape])).astype(int)
    cells = np.minimum(((points - low) / spans * counts).astype(int), counts - 1) @ [1, across]
    totals = np.array([np.bincount(cells, each, across * up).reshape(up, across) for each in (values, None)])
    # A pixel that is empty by chance takes the mean of those around it. Wider gaps stay empty.
    pinholes = (totals[1] == 0) & (ndimage.uniform_filter((totals[1] > 0) * 1.0, 3) > 0.6)
    sums, filled = np.where(pinholes, ndimage.uniform_filter(totals, (1, 3, 3)), totals)
    means = sums / np.where(filled, filled, np.nan)
    extent = low[0], low[0] + spans[0], low[1], low[1] + spans[1]
    ax.imshow(means, origin="lower", extent=extent, interpolation="nearest", **colours)


def _frame(ax: Axes, low: Floats, high: Floats, degrees: bool) -> None:
    """Fit the view to a box, true to scale unless the box is too thin to see."""
    spans = high - low
    margin = 0.04 * np.where(spans > 0, spans, 1.0)
    ax.set(xlim=(low[0] - margin[0], high[0] + margin[0]), ylim=(low[1] - margin[1], high[1] + margin[1]))
    stretch = 1 / max(np.cos(np.radians(low[1] + high[1]) / 2), 0.1) if degrees else 1.0
    ax.set_aspect(stretch if spans.min() > spans.max() / 10 else "auto")


def region_painter(labels: pd.Series, regions: Any) -> Painter:
    """The painter of rows that name a region of a GeoDataFrame. A polygon with no value is left empty."""
    if not hasattr(regions, "geom_type"):
        raise ModelError(f"regions= takes a GeoDataFrame of polygons, not a {type(regions).__name__}.")
    if not regions.geom_type.isin(["Polygon", "MultiPolygon"]).all():
        raise ModelError(f"regions= must hold polygons alone, but has {show(regions.geom_type.unique())}.")
    codes, distinct = pd.factorize(labels)
    owners = _owners(distinct, regions, str(labels.name))
    shapes, bounds = regions.geometry.to_numpy(), regions.total_bounds
    degrees = bool(regions.crs and regions.crs.is_geographic)
    paths = _paths(shapes) if len(shapes) <= _MOST_POLYGONS else None

    def paint(ax: Axes, rows: Ints, values: Floats, colours: dict[str, Any]) -> None:
        by_label = np.full(len(distinct) + 1, np.nan)
        by_label[codes[rows]] = values
        fill = by_label[owners]
        if paths is None:
            boxes, known = regions.bounds.to_numpy(), owners >= 0
            _paint_points(ax, (boxes[known, :2] + boxes[known, 2:]) / 2, fill[known], colours)
        else:
            edge = 0.4 if len(paths) < 500 else 0.1
            ax.add_collection(PathCollection(paths, array=fill, edgecolors=NEUTRAL, linewidths=edge, **colours), False)
        _frame(ax, bounds[:2], bounds[2:], degrees)
        ax.set_axis_off()

    return paint


def _owners(labels: pd.Index, regions: Any, column: str) -> Ints:
    """Each polygon's place among the labels, or -1. Its label is in the term's own column, or else in the index."""
    has_column = column in getattr(regions, "columns", ())
    names = pd.Index(regions[column]) if has_column else regions.index
    owners = canonical(labels).get_indexer(canonical(names))
    undrawn = np.bincount(owners + 1, minlength=len(labels) + 1)[1:] == 0
    if undrawn.any() and (owners < 0).any():
        message = (
            f"The regions {show(labels[undrawn])} have no polygon, and the {'column' if has_column else 'index'} of "
            f"regions= has {show(names[owners < 0])}, which the fit lacks. Label the polygons in a column {column!r}."
        )
        if undrawn.all() or isinstance(names, pd.RangeIndex):  # row numbers that match in part do so by chance
            raise ModelError(message)
        warn(message)
    return owners


def _paths(shapes: Sequence[Any]) -> list[Path]:
    """One path for each shape. Normalised holes wind against their shells, and so stay empty."""
    import shapely

    parts, shape_of_part = shapely.get_parts(shapely.normalize(shapes), return_index=True)
    rings, part_of_ring = shapely.get_rings(parts, return_index=True)
    vertices, ring = shapely.get_coordinates(rings, return_index=True)
    codes = np.where(np.diff(ring, prepend=-1) > 0, Path.MOVETO, Path.LINETO)
    ends = np.searchsorted(shape_of_part[part_of_ring[ring]], np.arange(1, len(shapes)))
    return [Path(*pair) for pair in zip(np.split(vertices, ends), np.split(codes, ends), strict=True)]

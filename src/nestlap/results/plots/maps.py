"""Maps of regions and fields, their small multiples, and heat maps of space against time."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize

from nestlap.arrays import Floats, Ints
from nestlap.errors import unknown
from nestlap.results.coarse_to_fine_fit import CoarseToFineFit
from nestlap.results.multiscale_solution import MultiscaleSolution
from nestlap.results.plots.canvas import Drawing, evenly, label, name_ticks, plain
from nestlap.results.plots.shapes import Painter, region_painter, site_painter
from nestlap.results.plots.values import Effect, distinct_rows, facets

_COLUMNS = ("estimate", "std_error")
_MOST_SITES = 60_000  # at which a coarse-to-fine field is evaluated
_MOST_CELLS = 400  # along a side of a heat map


def _colours(values: Floats, column: str) -> dict[str, Any]:
    """Estimates diverge from zero, and a few extreme ones do not wash out the rest."""
    if column == "std_error":
        return {"cmap": "viridis", "norm": Normalize(values.min(), values.max())}
    reach = np.quantile(np.abs(values), 0.999, method="higher") or 1.0
    return {"cmap": "RdBu_r", "norm": Normalize(-reach, reach)}


def _colour_bar(axes: Sequence[Axes], colours: dict[str, Any], name: str) -> None:
    bar = axes[0].figure.colorbar(ScalarMappable(**colours), ax=axes, shrink=0.8, aspect=25)
    bar.set_label(plain(name))


def _checked(column: str) -> str:
    if column not in _COLUMNS:
        raise unknown("column", column, _COLUMNS)
    return column


def _reader(effect: Effect, column: str) -> Callable[[Ints], Floats]:
    return effect.means().take if _checked(column) == "estimate" else lambda rows: effect.marginals(rows).sd


def _maps(paint: Painter, panels: Sequence[tuple[str, Ints, Floats]], column: str, name: str) -> Drawing:
    """Maps on one colour scale, each from its title, rows and values."""
    colours = _colours(np.concatenate([values for _, _, values in panels]), column)

    def draw(axes: Sequence[Axes]) -> None:
        for ax, (title, rows, values) in zip(axes, panels, strict=True):
            label(ax, title or name)
            paint(ax, rows, values, colours)
        _colour_bar(axes, colours, f"{name}, {column}" if panels[0][0] else column)

    return Drawing(len(panels), draw, (4.8, 4.2) if len(panels) == 1 else (3.9, 3.4) if len(panels) < 4 else (3.1, 2.7))


def places_of(effect: Effect) -> pd.DataFrame:
    """The levels of a spatial or space-time term's index that are neither its copy nor its time."""
    spec = effect.solution.model.specs[effect.term]
    first = getattr(spec, "group_var", None) is not None
    return effect.labels.iloc[:, int(first) : effect.labels.shape[1] - (spec.kind == "spatiotemporal")]


def _multiples(effect: Effect, paint: Painter, column: str, groups: Any, times: Any) -> Drawing:
    """A map for each of some copies, and within them for each of some times."""
    read, keys = _reader(effect, column), effect.labels.drop(columns=places_of(effect).columns)
    timed = effect.solution.model.specs[effect.term].kind == "spatiotemporal"
    copies, moments = (keys.iloc[:, :-1], keys.iloc[:, -1:]) if timed else (keys, keys.iloc[:, :0])
    outer = list(facets(copies, groups, max(effect.most_panels // (4 if timed else 1), 1), "groups"))
    panels = [
        (", ".join(filter(None, [group, time])), rows[some], read(rows[some]))
        for group, rows in outer
        for time, some in facets(
            moments.iloc[rows], times, max(effect.most_panels // len(outer), 1), "times", sort=False
        )
    ]
    return _maps(paint, panels, column, effect.name)


def field_maps(effect: Effect, *, column: str = "estimate", groups: Any = None, times: Any = None) -> Drawing:
    """A field at its sites."""
    spec = effect.solution.model.specs[effect.term]
    lonlat = getattr(getattr(spec, "space", spec), "lonlat", None)
    return _multiples(effect, site_painter(places_of(effect), lonlat), column, groups, times)


def region_maps(
    effect: Effect, *, regions: Any, column: str = "estimate", groups: Any = None, times: Any = None
) -> Drawing:
    """A term on the polygons of its regions."""
    return _multiples(effect, region_painter(places_of(effect).iloc[:, 0], regions), column, groups, times)


def heat_map(effect: Effect, *, column: str = "estimate") -> Drawing:
    """A term with a row for each place and a column for each time."""
    keys, times = effect.labels.iloc[:, :-1], effect.labels.iloc[:, -1]
    row, places = distinct_rows(keys, sort=False)
    cell, moments = pd.factorize(times)
    kept = [evenly(len(names), _MOST_CELLS) for names in (places, moments)]
    drawn = np.flatnonzero(np.isin(row, kept[0]) & np.isin(cell, kept[1]))
    values, image = _reader(effect, column)(drawn), np.full((len(kept[0]), len(kept[1])), np.nan)
    image[np.searchsorted(kept[0], row[drawn]), np.searchsorted(kept[1], cell[drawn])] = values
    colours = _colours(values, column)

    def draw(axes: Sequence[Axes]) -> None:
        (ax,) = axes
        ax.imshow(image, aspect="auto", interpolation="nearest", **colours)
        name_ticks(ax.yaxis, places[kept[0]], 20)
        name_ticks(ax.xaxis, moments[kept[1]], 7 if times.dtype.kind in "iu" else 3)
        label(ax, effect.name, times.name, tuple(keys))
        _colour_bar(axes, colours, column)

    return Drawing(1, draw, (4.8, 4.0))


def _some_sites(solution: MultiscaleSolution) -> tuple[pd.DataFrame, Painter]:
    frame, coordinates = solution.model.frame, solution.coordinates
    rows = solution.generator(None).permutation(len(frame))[:_MOST_SITES]
    sites = frame[list(coordinates.columns)].take(rows).drop_duplicates()
    return sites, site_painter(sites, coordinates.lonlat)


def whole_field(solution: MultiscaleSolution, *, column: str = "estimate") -> Drawing:
    """A coarse-to-fine field at its sites."""
    sites, paint = _some_sites(solution)
    field = solution.predictor(sites, [], np.zeros(len(sites)), [0]).marginals()
    values = field.mean if _checked(column) == "estimate" else field.sd
    return _maps(paint, [("", np.arange(len(sites)), values)], column, solution.model.specs[0].label)


def scales(solution: MultiscaleSolution, *, cuts: Sequence[float] | None = None) -> Drawing:
    """A coarse-to-fine field, with a map for each band of bandwidths."""
    sites, paint = _some_sites(solution)
    bands, unit = CoarseToFineFit(solution).scales(sites, cuts), " km" * solution.coordinates.lonlat
    panels = [(f"bandwidths {name}{unit}", np.arange(len(sites)), bands[name].to_numpy()) for name in bands]
    return _maps(paint, panels, "estimate", solution.model.specs[0].label)

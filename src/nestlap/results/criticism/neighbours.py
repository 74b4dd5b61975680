"""Which rows are close in time or in space, by the model's terms or by the look of the data's other columns."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.spatial import KDTree

from nestlap.arrays import Floats, Ints, Mask
from nestlap.data import Levels
from nestlap.data.columns import tidy
from nestlap.data.sites import Coordinates
from nestlap.data.times import TimeAxis
from nestlap.errors import ModelError
from nestlap.model import Model
from nestlap.terms.areal.regions import Regions
from nestlap.terms.areal.specs import Areal
from nestlap.terms.gp.spec import GaussianProcess
from nestlap.terms.grouped import Grouped
from nestlap.terms.interaction import Interaction
from nestlap.terms.modifiers import Structured
from nestlap.terms.protocol import TermSpec

_NEAREST = 4
_TIME = re.compile(
    r"t|time|(time|date)_?(stamp|point|time)|(\w+[_ .])?date|(hour|day|week|month|quarter|year|visit|wave)s?"
)
_CARTESIAN = r"^{0}(?=$|[_ .]?(coord|utm|km|pos))|(?:(?<=^s)|(?<=coord.)|(?<=utm.)|(?<=pos.)){0}$"
_AXES = (
    (r"(?<![a-z])(longitude|long|lng|lon)(?![a-z])", r"(?<![a-z])(latitude|lat)(?![a-z])"),
    (r"(?<![a-z])east(ing)?(?![a-z])", r"(?<![a-z])north(ing)?(?![a-z])"),
    (_CARTESIAN.format("x"), _CARTESIAN.format("y")),
)


class Links(NamedTuple):
    """Rows in cells, of which some are neighbours.

    Attributes
    ----------
    cells : ndarray of int
        Each observed row's cell, or −1.
    adjacency : csr_array
        Symmetric, of ones, with an empty diagonal.
    within : tuple of str
        The columns whose groups no link crosses.
    """

    cells: Ints
    adjacency: sparse.csr_array
    within: tuple[str, ...] = ()


class Axis(NamedTuple):
    """A time or a space, the ways in which rows are close along it, and the model's terms over it."""

    columns: tuple[str, ...]
    links: list[Links]
    terms: list[TermSpec]


class Neighbours:
    """The times and the spaces of a model's data."""

    def __init__(self, model: Model) -> None:
        self.model, self.rows = model, len(model.offset)
        self.specs: list[tuple[TermSpec, TermSpec]] = [
            (part, spec)
            for spec in model.specs
            for part in ((spec.space, spec.time) if isinstance(spec, Interaction) else (spec,))
        ]
        names = model.data.columns
        unique = names[~names.duplicated(keep=False)]
        self.others = [name for name in unique if isinstance(name, str) and name not in model.response.columns]
        stated = [part.index_columns[0] for part, _ in self.specs if part.kind == "temporal"]
        evident = [name for name in self.others if _is_time(name, model.data[name])]
        self.time_columns = list(dict.fromkeys(stated + evident))

    def times(self) -> Iterator[Axis]:
        """Each time: over all rows, closely and broadly, and within each group and each site."""
        panels = dict.fromkeys([*self._groupings(), *self._places()])
        levels = {columns: self._codes(columns) for columns in panels}
        for name in self.time_columns:
            with suppress(ModelError):  # a column that only looked like a time
                frame, known = self._observed((name,))
                times = _filled(np.unique(TimeAxis(frame[name]).values, return_inverse=True)[1], known)
                links = [_consecutive(times, np.zeros_like(times))]
                if times.max() > (bins := int(self.rows**0.4)) * 2:
                    links.append(_consecutive(np.where(known, times * bins // (times.max() + 1), -1), 0 * times))
                links += [_consecutive(times, codes, each) for each, codes in levels.items() if name not in each]
                yield Axis((name,), links, self._terms_over((name,)))

    def spaces(self) -> Iterator[Axis]:
        """Each space: over all rows, closely and broadly, and within each time and each copy of a field."""
        for columns, spec in self._places().items():
            with suppress(ModelError):  # columns that only looked like coordinates
                frame, known = self._observed(columns)
                if isinstance(spec, Areal):
                    unobserved = self.model.recipe.data[spec.region][~self.model.observed]
                    regions = Regions(spec.graph, frame[spec.region], unobserved)
                    links = [Links(regions.codes, _symmetric(regions.later, regions.earlier, regions.size))]
                else:
                    coordinates = Coordinates(frame, columns, spec.lonlat if spec else None)
                    points = coordinates.planar(coordinates.points)
                    links = [_nearest(points, known)]
                    if links[0].adjacency.shape[0] > 4 * (side := int(self.rows**0.25)) ** 2:
                        corner = points.min(axis=0)
                        links.append(_nearest(np.floor((points - corner) * side / (1.0001 * np.ptp(points))), known))
                slices = [*self.time_columns, *([spec.group_var] if spec and spec.group_var else [])]
                links += [_sliced(links[0], self._codes((name,)), (name,)) for name in dict.fromkeys(slices)]
                yield Axis(columns, links, self._terms_over(columns))

    def _groupings(self) -> Iterator[tuple[str, ...]]:
        for part, _ in self.specs:
            if isinstance(part, Grouped):
                yield part.factors
            elif isinstance(part, Structured) and part.group_var:
                yield (part.group_var,)

    def _places(self) -> dict[tuple[str, ...], Areal | GaussianProcess | None]:
        """The columns of the spatial terms or, if there are none, any pair that is named as coordinates are."""
        stated = [part for part, _ in self.specs if isinstance(part, Areal | GaussianProcess)]
        return {part.columns: part for part in stated} or dict.fromkeys(_coordinate_pairs(self.others))

    def _terms_over(self, columns: tuple[str, ...]) -> list[TermSpec]:
        return [spec for part, spec in self.specs if isinstance(part, Structured) and part.columns == columns]

    def _observed(self, columns: tuple[str, ...]) -> tuple[pd.DataFrame, Mask]:
        """The observed rows that have all these columns, and their mask."""
        model = self.model
        source = model.frame if set(columns) <= set(model.columns) else model.data.loc[model.observed, list(columns)]
        frame = pd.DataFrame({name: tidy(source[name]).array for name in columns})
        known = frame.notna().all(axis=1).to_numpy()
        if not known.any():
            raise ModelError(f"{', '.join(columns)} is missing in every row.")
        return frame[known], known

    def _codes(self, columns: tuple[str, ...]) -> Ints:
        with suppress(ModelError):
            frame, known = self._observed(columns)
            return _filled(Levels(frame).codes, known)
        return np.full(self.rows, -1)


def _snake(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.strip()).lower()


def _is_time(name: str, column: pd.Series) -> bool:
    return column.dtype.kind == "M" or isinstance(column.dtype, pd.PeriodDtype) or bool(_TIME.fullmatch(_snake(name)))


def _coordinate_pairs(names: list[str]) -> Iterator[tuple[str, str]]:
    """Names that differ only in their axis, such as `site_lon` and `site_lat`."""
    for first, second in _AXES:
        firsts, seconds = (
            {re.sub(axis, "*", _snake(name)): name for name in names if re.search(axis, _snake(name))}
            for axis in (first, second)
        )
        yield from ((name, seconds[stem]) for stem, name in firsts.items() if stem in seconds)


def _filled(codes: Ints, known: Mask) -> Ints:
    filled = np.full(len(known), -1)
    filled[known] = codes
    return filled


def _symmetric(first: Ints, second: Ints, size: int) -> sparse.csr_array:
    one_way = sparse.csr_array((np.ones(len(first)), (first, second)), shape=(size, size))
    return (one_way + one_way.T).sign()


def _crossed(inner: Ints, outer: Ints, size: int) -> tuple[Ints, Ints]:
    """The sorted keys ``outer * size + inner`` that occur, and each row's place among them."""
    known = (inner >= 0) & (outer >= 0)
    keys, cells = np.unique((outer.astype(np.int64) * size + inner)[known], return_inverse=True)
    return keys, _filled(cells, known)


def _consecutive(times: Ints, panel: Ints, within: tuple[str, ...] = ()) -> Links:
    """Each time of a panel's unit, linked to the next one at which that unit was seen."""
    keys, cells = _crossed(times, panel, size := int(times.max()) + 1)
    earlier = np.flatnonzero(np.diff(keys // size) == 0)
    return Links(cells, _symmetric(earlier, earlier + 1, len(keys)), within)


def _nearest(points: Floats, known: Mask) -> Links:
    """Each distinct site, linked to the nearest few."""
    cells = Levels(pd.DataFrame(points)).codes
    sites = np.empty((cells.max() + 1, points.shape[1]))
    sites[cells] = points
    others = KDTree(sites).query(sites, np.arange(2, _NEAREST + 2))[1]
    first, place = np.nonzero(others < len(sites))
    return Links(_filled(cells, known), _symmetric(first, others[first, place], len(sites)))


def _sliced(links: Links, slices: Ints, within: tuple[str, ...]) -> Links:
    """The same links, between rows of one slice only."""
    keys, cells = _crossed(links.cells, slices, size := links.adjacency.shape[0])
    around = links.adjacency[keys % size].tocoo()
    wanted = keys[around.row] // size * size + around.col
    found = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
    present = keys[found] == wanted
    return Links(cells, _symmetric(around.row[present], found[present], len(keys)), within)

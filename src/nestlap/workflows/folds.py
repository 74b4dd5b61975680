"""Ways of splitting rows into those to fit and those to score."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from nestlap.arrays import Floats, Ints, Mask
from nestlap.control import require_whole
from nestlap.data import Levels
from nestlap.data.frames import select
from nestlap.data.sites import Coordinates, distinct_sites
from nestlap.data.times import TimeAxis
from nestlap.errors import ModelError, show
from nestlap.model.response import require_aligned


class Folds(NamedTuple):
    """The folds' labels, each row's fold or −1 if it is never scored, and the rows that a fold is fitted to."""

    labels: pd.Index
    codes: Ints
    training: Callable[[int], Mask]


class Scheme(ABC):
    """A rule that makes folds from some columns."""

    columns: tuple[str, ...]

    @abstractmethod
    def split(self, frame: pd.DataFrame, rng: np.random.Generator) -> Folds:
        """The folds of rows that are complete in `columns`."""


def _against_the_rest(codes: Ints, labels: pd.Index | None = None) -> Folds:
    return Folds(pd.RangeIndex(codes.max() + 1) if labels is None else labels, codes, lambda fold: codes != fold)


def _require_enough(count: int, needed: int, what: str, remedy: str) -> None:
    if count < needed:
        raise ModelError(f"These folds need at least {needed} {what}, and the data have {count}. {remedy}")


@dataclass(frozen=True)
class _Labelled(Scheme):
    columns: tuple[str, ...]

    def split(self, frame: pd.DataFrame, rng: np.random.Generator) -> Folds:
        levels = Levels(frame)
        _require_enough(levels.size, 2, f"labels in {show(self.columns)}", "Each fold is fitted to the others.")
        return _against_the_rest(levels.codes, levels.index)


@dataclass(frozen=True)
class SpatialBlocks(Scheme):
    """See `spatial_blocks`."""

    columns: tuple[str, ...]
    k: int
    size: float | None
    buffer: float
    lonlat: bool | None

    def split(self, frame: pd.DataFrame, rng: np.random.Generator) -> Folds:
        coordinates = Coordinates(frame, self.columns, self.lonlat)
        sites = distinct_sites(coordinates.points, coordinates.extent)
        points = coordinates.planar(sites.points)
        if self.size is None:
            _require_enough(len(points), self.k, "distinct sites", "Lower k.")
            folds = _halved(points, self.k)
        else:
            squares = Levels(pd.DataFrame((points - points.min(axis=0)) // self.size))
            _require_enough(squares.size, self.k, f"occupied blocks of side {self.size:g}", "Lower size or k.")
            folds = (rng.permutation(squares.size) % self.k)[squares.codes]
        if not self.buffer:
            return _against_the_rest(folds[sites.codes])

        trees = (KDTree(points[folds == fold]) for fold in range(self.k))
        clear = [np.isinf(tree.query(points, distance_upper_bound=self.buffer)[0]) for tree in trees]
        if not all(each.any() for each in clear):
            raise ModelError(f"A buffer of {self.buffer:g} leaves some fold with no site to fit. Lower it, or raise k.")
        return Folds(pd.RangeIndex(self.k), folds[sites.codes], lambda fold: clear[fold][sites.codes])


def _halved(points: Floats, count: int) -> Ints:
    """Compact blocks with equal numbers of points, by cutting the longest side again and again."""
    blocks, lower = np.zeros(len(points), dtype=np.intp), count // 2
    if lower:
        order = np.argsort(points[:, np.ptp(points, axis=0).argmax()], kind="stable")
        below, above = np.split(order, [len(points) * lower // count])
        blocks[below], blocks[above] = _halved(points[below], lower), lower + _halved(points[above], count - lower)
    return blocks


def spatial_blocks(
    columns: Sequence[str], k: int = 5, *, size: float | None = None, buffer: float = 0.0, lonlat: bool | None = None
) -> SpatialBlocks:
    """Folds that hold out whole areas, to score prediction away from the data.

    Parameters
    ----------
    columns : sequence of str
        One to three columns of coordinates. The model need not use them.
    k : int
        The number of folds. By default each is one compact block, with an equal share of the sites.
    size : float, optional
        Cut the region into squares of this side, and deal them to the folds at random.
    buffer : float
        Also leave out of each fit the sites that are nearer than this to a held-out one.
    lonlat : bool, optional
        As for `spatial_gp`. With longitude and latitude, `size` and `buffer` are in kilometres.
    """
    names = tuple(columns) if isinstance(columns, list | tuple | pd.Index) else (columns,)
    if not (1 <= len(names) <= 3 and all(isinstance(name, str) for name in names) and len(set(names)) == len(names)):
        raise ModelError(f"spatial_blocks takes columns of coordinates, such as ['x', 'y'], not {columns!r:.60}.")
    require_whole(k, "k", 2)
    if not (size is None or (isinstance(size, Real) and 0 < float(size) < np.inf)):
        raise ModelError(f"size must be a positive distance, not {size!r:.60}.")
    if not (isinstance(buffer, Real) and 0 <= float(buffer) < np.inf):
        raise ModelError(f"buffer must be a distance of zero or more, not {buffer!r:.60}.")
    if not isinstance(lonlat, bool | np.bool_ | None):
        raise ModelError(f"lonlat must be True or False, not {lonlat!r:.60}.")
    return SpatialBlocks(names, k, size, buffer, lonlat)


@dataclass(frozen=True)
class RollingOrigin(Scheme):
    """See `rolling_origin`."""

    columns: tuple[str, ...]
    k: int
    horizon: int | None

    def split(self, frame: pd.DataFrame, rng: np.random.Generator) -> Folds:
        column = frame[self.columns[0]]
        _, examples, steps = np.unique(TimeAxis(column).values, return_index=True, return_inverse=True)
        horizon = self.horizon or max(len(examples) // (2 * self.k), 1)
        _require_enough(len(examples), self.k * horizon + 1, f"times in {column.name!r}", "Lower k or horizon.")
        first = len(examples) - self.k * horizon
        codes = np.maximum((steps - first) // horizon, -1)
        return Folds(pd.Index(column.take(examples[first::horizon])), codes, lambda fold: codes < fold)


def rolling_origin(column: str, k: int = 5, *, horizon: int | None = None) -> RollingOrigin:
    """Folds that score forecasts. Each is a stretch of time, fitted to all that came before it.

    Parameters
    ----------
    column : str
        The column of times. The model need not use it.
    k : int
        The number of stretches, the last of which ends with the data. Each is labelled by its first time.
    horizon : int, optional
        The number of distinct times in each. By default they cover about the later half of the times.
    """
    if not isinstance(column, str):
        raise ModelError(f"rolling_origin takes the name of the column of times, not {column!r:.60}.")
    require_whole(k, "k", 1)
    if horizon is not None:
        require_whole(horizon, "horizon", 1)
    return RollingOrigin((column,), k, horizon)


def make_folds(folds: Any, frame: pd.DataFrame, rows: Ints, rng: np.random.Generator) -> Folds:
    """The folds that `folds=` asks for, over some rows of a frame."""
    if isinstance(folds, Integral):
        require_whole(folds, "folds", 2)
        _require_enough(len(rows), int(folds), "rows", "Ask for fewer folds.")
        return _against_the_rest(rng.permutation(len(rows)) % int(folds))
    if isinstance(folds, str):
        folds = _Labelled((folds,))
    elif not isinstance(folds, Scheme):
        if not (pd.api.types.is_list_like(folds, allow_sets=False) and np.shape(folds) == (len(frame),)):
            raise ModelError(
                f"folds= takes a number, a column's name, a label for each of the {len(frame)} rows, "
                f"spatial_blocks(...) or rolling_origin(...), not {folds!r:.60}."
            )
        require_aligned(folds, "folds", frame)
        frame, folds = pd.DataFrame({"fold": pd.Series(folds).array}, index=frame.index), _Labelled(("fold",))
    columns = select(select(frame, folds.columns).take(rows), folds.columns)
    for name, gap in columns.isna().items():
        if gap.any():
            raise ModelError(
                f"The folds need {name!r}, which is missing in the rows {show(frame.index[rows[gap]])}. "
                "Fill it in, or drop those rows."
            )
    return folds.split(columns, rng)

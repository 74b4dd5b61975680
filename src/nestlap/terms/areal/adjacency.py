"""Every way of saying which regions are neighbours, read into one plain graph."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
from scipy import sparse

from nestlap.arrays import Ints
from nestlap.data import Levels, as_frame, canonical
from nestlap.errors import ModelError, show, unknown, warn

_FORMS = (
    "Give a two-column DataFrame of neighbouring labels, a dict of neighbour lists, a labelled square DataFrame, "
    "a libpysal W or Graph, a networkx graph, or a square matrix."
)


@dataclass(frozen=True, repr=False)
class Graph:
    """Regions and the pairs of them that are neighbours.

    Attributes
    ----------
    labels : tuple
        The regions, sorted.
    later, earlier : tuple of int
        The two ends of each edge, once, as positions in `labels`.
    naming : {"all", "linked", "none"}
        Which regions the source could name. An edge list names no island, and a bare matrix nothing.
    repairs : tuple of str
        What was tidied in reading it, for the report.
    """

    labels: tuple[Any, ...]
    later: tuple[int, ...]
    earlier: tuple[int, ...]
    naming: Literal["all", "linked", "none"] = "all"
    repairs: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"<graph of {counted(len(self.labels), 'region')} and {counted(len(self.later), 'edge')}>"


def counted(count: int, noun: str, rest: str = "") -> str:
    """A count with its noun, such as ``2 regions without data``."""
    return f"{count:,} {noun}{'s' * (count != 1)} {rest}".rstrip()


def as_graph(adjacency: Any) -> Graph:
    """Read any of the accepted forms of adjacency."""
    if isinstance(adjacency, Graph):
        return adjacency
    if isinstance(adjacency, pd.DataFrame):
        return _from_frame(adjacency)
    if hasattr(adjacency, "schema"):  # polars or Arrow
        return _from_frame(as_frame(adjacency))
    if isinstance(adjacency, Mapping | pd.Series):
        return _from_lists(dict(adjacency.items()))
    if hasattr(adjacency, "adj"):  # networkx
        lists = dict(adjacency.adj)
        return _from_lists(lists, [edge.get("weight", 1) for edges in lists.values() for edge in edges.values()])
    if hasattr(adjacency, "neighbors") and hasattr(adjacency, "weights"):  # libpysal
        lists, weights = adjacency.neighbors, adjacency.weights
        return _from_lists(lists, [weight for region in lists for weight in weights[region]])
    if sparse.issparse(adjacency) or isinstance(adjacency, np.ndarray | list | tuple):
        return _from_matrix(adjacency, None)
    raise ModelError(f"The adjacency cannot be {adjacency!r:.60}. {_FORMS}")


def _from_frame(frame: pd.DataFrame) -> Graph:
    rows, columns = frame.index, frame.columns
    unnamed_rows, unnamed_columns = (axis.equals(pd.RangeIndex(len(axis))) for axis in (rows, columns))
    matching = len(rows) == len(columns) and set(canonical(rows)) == set(canonical(columns))
    if len(columns) == 2 and (unnamed_columns or not matching):
        ends = np.arange(len(rows))
        labels = [*frame.iloc[:, 0].tolist(), *frame.iloc[:, 1].tolist()]
        return _graph(labels, ends, ends + len(rows), "linked")
    if len(rows) != len(columns):
        raise ModelError(f"The adjacency has {len(rows)} rows and the columns {show(columns)}. {_FORMS}")
    if unnamed_rows and unnamed_columns:
        return _from_matrix(frame.to_numpy(), None)
    for axis in (rows, columns):
        _require_distinct(axis, "The adjacency")
    if matching:
        return _from_matrix(frame.to_numpy()[:, canonical(columns).get_indexer(canonical(rows))], rows.tolist())
    if unnamed_rows or unnamed_columns:
        return _from_matrix(frame.to_numpy(), (columns if unnamed_rows else rows).tolist())
    strays = rows[~canonical(rows).isin(canonical(columns))]
    raise ModelError(f"The adjacency's rows {show(strays)} are not among its columns. Label both alike.")


def _from_lists(lists: Mapping[Any, Any], weights: Sequence[float] | None = None) -> Graph:
    listed = [list(own) if isinstance(own, Iterable) and not isinstance(own, str) else [own] for own in lists.values()]
    starts = np.repeat(np.arange(len(listed)), [len(own) for own in listed])
    ends = len(listed) + np.arange(len(starts))
    if weights is None and all(isinstance(own, Mapping) for own in lists.values()):
        weights = [weight for own in lists.values() for weight in own.values()]
    linked = slice(None) if weights is None else _links(starts, weights)
    return _graph([*lists, *(label for own in listed for label in own)], starts[linked], ends[linked], "all")


def _from_matrix(matrix: Any, labels: Sequence[Any] | None) -> Graph:
    try:
        entries = sparse.coo_array(matrix if sparse.issparse(matrix) else np.asarray(matrix, dtype=float))
    except (TypeError, ValueError) as error:
        raise ModelError(f"The adjacency is not a matrix of numbers ({error}). {_FORMS}") from None
    size = entries.shape[0]
    if entries.shape != (size, size):
        raise ModelError(f"The adjacency has the shape {entries.shape}, which is not square. {_FORMS}")
    linked = _links(entries.row, entries.data)
    return _graph(labels or range(size), entries.row[linked], entries.col[linked], "all" if labels else "none")


def _links(rows: Ints, given: Any) -> Ints:
    """Which weights make neighbours. Those that are equal within each row, as after standardising, say no more."""
    weights = pd.to_numeric(pd.Series(given), errors="coerce").to_numpy(dtype=float)
    invalid = ~(np.isfinite(weights) & (weights >= 0))
    if invalid.any():
        values = pd.Series(given)[invalid].astype(str).unique()
        raise ModelError(f"The adjacency holds {show(values)}. Use 1 for neighbours and 0 for other pairs.")
    linked = np.flatnonzero(weights)
    typical = np.zeros(rows.max(initial=0) + 1)
    typical[rows[linked]] = weights[linked]
    if not np.allclose(weights[linked], typical[rows[linked]], atol=0):
        warn(
            "The adjacency has unequal weights, and areal terms use only who neighbours whom: every pair with a "
            "positive weight counts alike. Give weights of 0 and 1 to say which pairs are neighbours."
        )
    return linked


def _graph(labels: Sequence[Any], starts: Ints, ends: Ints, naming: Literal["all", "linked", "none"]) -> Graph:
    """The graph with edges between positions in `labels`, where a label may appear many times."""
    column = pd.Series(labels, name="adjacency")
    if column.isna().any():
        raise ModelError(
            f"The adjacency has {counted(int(column.isna().sum()), 'missing label')}. Leave an island out of "
            "an edge list, or give it an empty list in a dict of neighbours."
        )
    if not len(starts):
        raise ModelError("The adjacency has no pair of neighbours. For independent regions, use (1 | region).")
    levels = Levels(column.to_frame())
    starts, ends, size = levels.codes[starts].astype(np.int64), levels.codes[ends].astype(np.int64), levels.size
    loops = starts == ends
    arcs = np.unique((starts * size + ends)[~loops])
    starts, ends = np.divmod(arcs, size)
    edges, ways = np.unique(np.maximum(starts, ends) * size + np.minimum(starts, ends), return_counts=True)
    # An edge list may give each edge once. Elsewhere, or if some are given both ways, one way is worth a count.
    one_way = 0 if naming == "linked" and (ways == 1).all() else int((ways == 1).sum())
    repairs = (
        (int(loops.sum()), "self-loop", "dropped"),
        (int((~loops).sum()) - len(arcs), "repeated edge", "counted once"),
        (one_way, "one-way edge", "made mutual"),
    )
    later, earlier = (tuple(end.tolist()) for end in np.divmod(edges, size))
    return Graph(tuple(levels.index.tolist()), later, earlier, naming, tuple(counted(*r) for r in repairs if r[0]))


def _require_distinct(labels: pd.Index, owner: str) -> None:
    repeated = labels[canonical(labels).duplicated()]
    if len(repeated):
        raise ModelError(f"{owner} repeats the labels {show(repeated.unique())}. Give each region one row.")


def adjacency_from_polygons(polygons: Any, label: str, contiguity: str = "queen") -> dict[Any, list[Any]]:
    """Find which polygons touch. It needs libpysal, which is in the ``geo`` extra.

    Parameters
    ----------
    polygons : GeoDataFrame
        One row for each region.
    label : str
        The column, or the index, that names the regions.
    contiguity : {"queen", "rook"}
        Whether a shared corner makes neighbours, or only a shared side.

    Returns
    -------
    dict
        Each region's neighbours. An island has an empty list.
    """
    if contiguity not in ("queen", "rook"):
        raise unknown("contiguity", contiguity, ("queen", "rook"))
    if not hasattr(polygons, "set_geometry"):
        raise ModelError(f"adjacency_from_polygons takes a GeoDataFrame, and was given a {type(polygons).__name__}.")
    if label not in polygons.columns and label != polygons.index.name:
        raise unknown("column", label, map(str, polygons.columns))
    labels = pd.Index(polygons[label]) if label in polygons.columns else polygons.index
    _require_distinct(labels, f"The column {label!r}")
    shapes = polygons.geometry.reset_index(drop=True)
    unusable = (~shapes.geom_type.isin(["Polygon", "MultiPolygon"]) | shapes.is_empty).to_numpy()
    if unusable.any():
        raise ModelError(f"The regions {show(labels[unusable])} have no polygon. For points, use spatial_gp.")
    try:
        from libpysal import graph
    except ImportError as error:
        raise ImportError("adjacency_from_polygons needs libpysal: pip install libpysal") from error
    names, touching = labels.tolist(), graph.Graph.build_contiguity(shapes, rook=contiguity == "rook").neighbors
    return {name: [names[other] for other in touching[row]] for row, name in enumerate(names)}
